"""docs/internals/adding-an-operation.md, applied to a copy of the tree."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from docs import pages
from docs.pages import ROOT

PAGE = "docs/internals/adding-an-operation.md"
BUILD = Path(os.environ.get("TRTSTACK_BUILD_DIR", ROOT / "build" / "dev")).resolve()
SETTINGS = (
    r"CMAKE_(BUILD_TYPE|CXX_COMPILER|MAKE_PROGRAM|PREFIX_PATH)|Python_EXECUTABLE|SKBUILD"
    r"|TRTSTACK_(WERROR|CUDA|CUDA_EMULATED|CUDA_ARCHITECTURES)"
)
# The last is the example's kernel, by nvcc.
TARGETS = "_executor trtstack_cuda_emulated trtstack_plugin_contracts trtstack_operation_kernels"
MUST_PASS = (
    "tests/accuracy/test_families.py",
    "tests/cuda/test_engine_families.py",
    "tests/quality",
    "tests/tensorrt_target/test_onnx.py",
)
SELF_TEST = """
from trtstack import _executor
test = _executor.SelfTest()
print([case["fault"] for case in map(test.run, range(len(test))) if "xIELU" in case["name"]])
"""


def files_of_the_example():
    """The text that each path has once the page has been followed."""
    files, page = {}, (ROOT / PAGE).read_text()
    for path, language, text in re.findall(r"^`(\S+)`:\n\n```(\w+)\n(.*?)^```", page, re.M | re.S):
        assert (ROOT / path).parent.is_dir() and (ROOT / path).exists() == (language == "diff")
        files[path] = patched((ROOT / path).read_text(), text) if language == "diff" else text
    return files


def patched(text, diff):
    for hunk in diff.split("@@\n"):
        old, new = (
            "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] != other)
            for other in "+-"
        )
        assert text.count(old) == 1
        text = text.replace(old, new)
    return text


def test_it_touches_at_most_eight_files():
    code = [block for block in pages.blocks(PAGE) if block.info not in ("sh", "text")]
    assert len(code) == len(files_of_the_example()) <= 8


REFUSED_BY_TENSORRT = {
    *("clamped_gate", "grouped_linear", "indexer", "latent_attention", "pick_experts", "streams"),
    *("convolution", "gate", "scan", "encoder_attention", "pool", "spread_logits"),
    *("clip", "image_input", "merge_rows"),
}


@pytest.mark.parametrize(
    "folder",
    [
        "builder/trtstack_builder/operations",
        "builder/trtstack_builder/targets/tensorrt/operations",
        "cpp/backends/cpu/operations",
        "cpp/backends/cuda/operations",
        "cpp/backends/self_test/operations",
    ],
)
def test_every_operation_has_a_file_of_its_name(folder):
    headers = (ROOT / "cpp/runtime/engine/operations").iterdir()
    declared = {path.stem for path in headers if "kName" in path.read_text()}
    if "tensorrt" in folder:
        declared -= REFUSED_BY_TENSORRT
    assert declared and declared <= {path.stem for path in (ROOT / folder).iterdir()}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{done.stdout[-6000:]}{done.stderr[-6000:]}"
    return done.stdout


def copy_the_tree(copy):
    """Its build folder stays, and it is laid out like this one, so that ccache knows the work."""
    for old in copy.glob("*"):
        if old.is_dir() and not old.is_symlink() and old.name != "build":
            shutil.rmtree(old)
    for path in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / path, copy / path)
    if not (copy / ".venv").is_symlink():
        (copy / ".venv").symlink_to(ROOT / ".venv")


def compile_in(copy):
    build, cache = copy / "build" / "dev", (BUILD / "CMakeCache.txt").read_text()
    found = re.finditer(rf"^(?:{SETTINGS}):\w+=.*$", cache, re.M)
    settings = [f"-D{line[0]}".replace(str(ROOT), str(copy)) for line in found]
    run("cmake", "-S", copy, "-B", build, "-G", "Ninja", *settings)
    run("cmake", "--build", build, "-j", str(os.cpu_count()), "--target", *TARGETS.split())
    for module in (build / "cpp" / "bindings").glob("_executor*.so"):
        shutil.copy(module, copy / "python" / "trtstack")
    return build


@pytest.mark.slow
@pytest.mark.timeout(1800)  # with a cold cache, it compiles all host code again
def test_it_matches_transformers_on_every_target():
    copy = BUILD / "example-operation"
    copy_the_tree(copy)
    for path, text in files_of_the_example().items():
        (copy / path).write_text(text)
    [line] = [span for span in pages.code_spans(PAGE) if span.startswith('"apertus"')]
    with (copy / "tests/support/checkpoints.py").open("a") as configs:
        configs.write(f"TINY_CONFIGS |= {{{line}}}\n")
    build = compile_in(copy)

    def python(*arguments, **variables):
        """With -S, the editable install does not lead back to this tree."""
        path = os.pathsep.join([f"{copy}/python", f"{copy}/builder", *site.getsitepackages()])
        variables |= {"PYTHONPATH": path, "TRTSTACK_BUILD_DIR": str(build)}
        return run(sys.executable, "-S", *arguments, cwd=copy, env=os.environ | variables)

    [command] = pages.commands(PAGE, "pytest")
    report = python("-m", *command.words, "-rp")
    assert [path for path in MUST_PASS if f"PASSED {path}" not in report] == []
    faults = python("-c", SELF_TEST, TRTSTACK_BACKEND_PATH=str(build / "emulated-backends"))
    assert faults == "[None, None]\n"  # in float16 and in bfloat16
