"""Real engines from TensorRT-RTX, which needs no GPU to build them."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from trtstack_builder import BuildOptions, build_engine
from trtstack_machine.tensorrt_install import BACKEND_LIBRARY, CONTRACTS_LIBRARY

BUILD = Path(os.environ.get("TRTSTACK_BUILD_DIR", Path(__file__).parents[2] / "build" / "dev"))
TINY = {"max_batch_size": 8, "max_num_tokens": 128, "keep_onnx": True}


def built(folder, name):
    library = BUILD / folder / name
    assert library.is_file(), f"{library} is not built"
    return library


@pytest.fixture(scope="session")
def contracts_library():
    return built("backends", CONTRACTS_LIBRARY)


@pytest.fixture(scope="session")
def headers():
    if not os.environ.get("TensorRT_ROOT"):  # noqa: SIM112
        pytest.skip("needs TensorRT's headers: set TensorRT_ROOT")


@pytest.fixture(scope="session")
def shells_library(headers):
    return built("backends", BACKEND_LIBRARY)


@pytest.fixture(scope="session")
def emulated_library(headers):
    return built("emulated-backends", BACKEND_LIBRARY)


@pytest.fixture(scope="session")
def tensorrt_libraries():
    names = {"lean": "libnvinfer_lean.so.11", "rtx": "libtensorrt_rtx.so.1"}
    return {
        wheel: Path(importlib.util.find_spec(f"tensorrt_{wheel}_libs").origin).with_name(name)
        for wheel, name in names.items()
    }


@pytest.fixture(scope="session")
def build_with(tmp_path_factory):
    """build_with(plugin library, model, **BuildOptions' fields) -> BuildResult, never cached."""
    root = tmp_path_factory.mktemp("tensorrt")

    def build(library, model, **options):
        (folder := root / str(len(list(root.iterdir())))).mkdir()
        (folder / library.name).symlink_to(library)
        options = {"target": "tensorrt", "gpu_arch": "sm_89"} | options
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRTSTACK_BACKEND_PATH", str(folder))
            return build_engine(model, folder / "engine", BuildOptions(**options))

    yield build
    shutil.rmtree(root)


@pytest.fixture(params=["python", "c++"])
def plugin_library(request):
    """Runs the test with each kind of shell."""
    name = "contracts_library" if request.param == "python" else "shells_library"
    return request.getfixturevalue(name)


@pytest.fixture(scope="session")
def build_tiny(build_with, contracts_library):
    """build_tiny(checkpoint, **options) -> an engine directory that has kept its ONNX."""
    return lambda model, **options: build_with(contracts_library, model, **TINY | options).path


@pytest.fixture(scope="session")
def tiny_engine(tiny_checkpoint, build_tiny):
    """tiny_engine(family, **options) -> build_tiny's engine of a tiny model, made once."""
    engines = {}

    def get(family, **options):
        key = (family, *sorted(options.items()))
        if key not in engines:
            engines[key] = build_tiny(tiny_checkpoint(family), **options)
        return engines[key]

    return get
