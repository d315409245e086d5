"""What `build`, `inspect` and `doctor` say and do about the tensorrt target."""

import importlib
import json
import subprocess
import sys

import pytest

from support.plans import read_plan
from trtstack.engine import Engine
from trtstack.quality import QualityOptions
from trtstack_builder import BuildOptions, build_engine
from trtstack_builder.options import flags_of
from trtstack_builder.pipeline.build import Tuning
from trtstack_machine import gpu, tensorrt_install

TARGET = ("--target", "tensorrt")


@pytest.fixture
def trtstack(trtstack, monkeypatch, tmp_path, contracts_library):
    """The command, with no GPU and no C++ shells."""
    (tmp_path / contracts_library.name).symlink_to(contracts_library)
    monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(tmp_path))
    monkeypatch.setattr(gpu, "probe_gpus", gpu.Probe)
    return trtstack


def test_build_and_inspect(trtstack, tiny_llama, tmp_path):
    engine = tmp_path / "engine"
    flags = (*TARGET, "--gpu-arch", "120", "--keep-onnx")
    status, _, err = trtstack("build", tiny_llama, "-o", engine, *flags)
    assert status == 0
    assert "Compiling with TensorRT: " in err  # a percentage, from TensorRT's monitor
    assert "note: this machine cannot run the engine" in err and "TensorRT_ROOT=FOLDER" in err
    out = trtstack("inspect", engine)[1]
    assert "Compiled by tensorrt_rtx 1.7.1 for sm_120" in out and "1, 2048, 8192" in out

    (engine / "rank0.onnx.data").unlink()
    assert Engine.open(engine).target == "tensorrt"
    build_engine(tiny_llama, engine, BuildOptions())
    assert not list(engine.glob("*onnx*")) and read_plan(engine)["target"] == "cpu"


@pytest.mark.usefixtures("trtstack")
def test_the_builder_needs_none_of_the_runtime(tiny_llama, tmp_path):
    program = (
        "import sys; from trtstack_builder import *\n"
        "build_engine(*sys.argv[1:], BuildOptions(target='tensorrt', gpu_arch='sm_89'))\n"
        "assert 'trtstack' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tiny_llama, tmp_path / "engine"], check=True)
    assert Engine.open(tmp_path / "engine").target == "tensorrt"


@pytest.mark.usefixtures("trtstack")
def test_the_rebuild_command_repeats_the_tuning(tiny_llama, tmp_path):
    flags = flags_of(QualityOptions(calib_text="my text.txt", evaluate=True))
    options = BuildOptions(target="tensorrt", gpu_arch="sm_89")
    engine = build_engine(tiny_llama, tmp_path / "engine", options, tuning=Tuning(flags=flags)).path
    command = read_plan(engine)["tensorrt"]["rebuild_command"]
    assert command.endswith("--target tensorrt --calib-text 'my text.txt' --eval")


@pytest.mark.parametrize(
    ("flavours", "flags", "cause"),
    [
        ([], TARGET, "pip install tensorrt-rtx-cu13"),
        (["tensorrt_rtx"], TARGET, "no NVIDIA GPU is visible: with tensorrt-rtx installed, name"),
        (["tensorrt"], (*TARGET, "--gpu-arch", "sm_89"), "--gpu-arch needs `pip install tensorrt-"),
        (["tensorrt_rtx"], (*TARGET, "--gpu-arch", "sm_90"), "sm_90 is not supported (supported:"),
        (["tensorrt_rtx"], (*TARGET, "--dtype", "float32"), "not supported on the tensorrt target"),
        ([], ("--target", "cuda", "--gpu-arch", "89"), "--gpu-arch is for --target tensorrt"),
        ([], ("--target", "cpu", "--keep-onnx"), "--keep-onnx is for --target tensorrt"),
    ],
)
def test_refusals(flavours, flags, cause, trtstack, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorrt_install, "installed_flavours", lambda: flavours)
    status, _, err = trtstack("build", tiny_llama, "-o", tmp_path / "engine", *flags)
    assert status == 1 and cause in err.splitlines()[-1]
    assert not (tmp_path / "engine").exists()


def test_a_crash_in_tensorrt_is_an_error(trtstack, tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "tensorrt_rtx.py").write_text("import os\nprint('no luck', flush=True)\nos.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    flags = (*TARGET, "--gpu-arch", "sm_89")
    status, _, err = trtstack("build", tiny_llama, "-o", tmp_path / "out" / "engine", *flags)
    assert status == 1 and err.endswith("could not build the engine: no luck (Aborted)\n")
    assert not list((tmp_path / "out").iterdir())


def test_doctor_says_what_to_install(trtstack, monkeypatch):
    target = json.loads(trtstack("doctor", "--json")[1])["targets"]["tensorrt"]
    assert target["can_build"] and not target["can_run"] and "tensorrt_rtx" in target["found"]
    assert "TensorRT_ROOT=FOLDER pip install" in target["missing"][-1]
    assert "release/11.1 branch of github.com/NVIDIA/TensorRT" in target["missing"][-1]
    monkeypatch.setattr(tensorrt_install, "installed_flavours", list)
    out = trtstack("doctor")[1]
    assert "cannot build" in out and "pip install '.[tensorrt]'" in out


@pytest.fixture
def install(shells_library, trtstack, tmp_path, monkeypatch):
    """Adds the back end. Then install(name, version) adds a TensorRT that is never imported."""
    (tmp_path / shells_library.name).symlink_to(shells_library)
    monkeypatch.syspath_prepend(tmp_path)

    def add(name, version):
        (tmp_path / f"{name.rpartition('_')[0]}.py").touch()
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        importlib.invalidate_caches()

    return add


def tensorrt_problems(trtstack):
    missing = json.loads(trtstack("doctor", "--json")[1])["targets"]["tensorrt"]["missing"]
    return [problem for problem in missing if problem != gpu.Probe().why_no_gpu]


def test_doctor_names_headers_of_another_major_version(install, trtstack):
    headers = tensorrt_install.compiled_headers()
    install("tensorrt_cu13", "12.0.1")
    install("tensorrt_rtx_cu13", "2.0.1")
    (problem,) = tensorrt_problems(trtstack)
    assert f"the headers of {headers}, and tensorrt 12.0.1 builds the engines" in problem
    assert f"headers of {headers}" in trtstack("doctor")[1]


def test_the_flavour_that_suits_the_headers_is_preferred(install, trtstack):
    flavour, version = tensorrt_install.compiled_headers().split()
    install("tensorrt_cu13", f"{version}.0")
    install("tensorrt_rtx_cu13", f"{version}.0")
    assert tensorrt_install.installed_flavours()[0] == flavour
    assert tensorrt_problems(trtstack) == []
    (other,) = {tensorrt_install.FULL, tensorrt_install.RTX} - {flavour}
    assert f"{other} {version}.0 builds" in tensorrt_install.headers_mismatch(other)


def test_build_says_whether_the_back_end_suits_its_engine(install, trtstack, tiny_llama, tmp_path):
    flags = (*TARGET, "--gpu-arch", "sm_89")
    status, _, err = trtstack("build", tiny_llama, "-o", tmp_path / "engine", *flags)
    suits = tensorrt_install.compiled_headers().startswith("tensorrt_rtx 1.")
    assert status == 0 and ("cannot run the engine, because the TensorRT back" in err) != suits


def test_doctor_names_a_tensorrt_for_a_newer_driver(trtstack, monkeypatch):
    monkeypatch.setattr(tensorrt_install, "installed_flavours", lambda: ["tensorrt_rtx"])
    monkeypatch.setattr(gpu, "probe_gpus", lambda: gpu.Probe(driver_version=12040))
    assert "is for CUDA 13 and the NVIDIA driver supports 12.4" in tensorrt_problems(trtstack)[-1]
