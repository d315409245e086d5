"""The hash that keys stored KV follows the sources and flags, and not the place of the tree."""

import shutil
import subprocess
from pathlib import Path

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(hashed LANGUAGES NONE)
include(cmake/code_hash.cmake)
function(add_library)  # the generated source is all that is wanted, so no compiler is
  add_custom_target(generated ALL DEPENDS ${ARGV2})
endfunction()
function(target_link_libraries)
endfunction()
trtstack_add_code_hash(host_code_hash FOLDERS kernels)
"""


def hash_of(tree, flags="-O3"):
    configure = ["-S", tree, "-B", tree / "build", f"-DCMAKE_CXX_FLAGS={flags}"]
    for arguments in (configure, ["--build", tree / "build"]):
        subprocess.run(["cmake", *arguments], check=True, capture_output=True)
    return (tree / "build" / "host_code_hash.cpp").read_text()


def test_the_code_hash(tmp_path):
    tree = tmp_path / "one"
    shutil.copytree(Path(__file__).parents[2] / "cmake", tree / "cmake")
    (tree / "CMakeLists.txt").write_text(PROJECT)
    (tree / "kernels").mkdir()
    (tree / "kernels" / "round.h").write_text("nearest")
    elsewhere = shutil.copytree(tree, tmp_path / "another place")
    (elsewhere / "kernels" / "README.md").write_text("decides no bit")
    first = hash_of(tree)
    assert hash_of(elsewhere) == first != hash_of(elsewhere, "-O3 -ffast-math")
    (tree / "kernels" / "round.h").write_text("truncated")
    assert hash_of(tree) != first
