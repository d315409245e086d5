"""Fixtures that choose what a cuda engine runs on."""

import functools
import os
import shutil
from pathlib import Path

import pytest

from support.planted_faults import build_with_fault
from trtstack_machine.gpu import BACKEND_LIBRARY, find_cuda_backend, probe_gpus

BUILD = Path(os.environ.get("TRTSTACK_BUILD_DIR", Path(__file__).parents[2] / "build" / "dev"))


@pytest.fixture(scope="session")
def build_folder():
    return BUILD.resolve()


@pytest.fixture(scope="session")
def real_backend():
    library = BUILD / "backends" / BACKEND_LIBRARY
    assert library.is_file(), f"{library} is not built: run `make test-cuda`"
    return library


@pytest.fixture(scope="session")
def emulated_backends(tmp_path_factory):
    """emulated_backends(settings) -> a folder with a copy of the emulated back end.

    A library reads the emulator's settings once, so each set of them needs a copy of its own.
    """
    library = BUILD / "emulated-backends" / BACKEND_LIBRARY
    assert library.is_file(), f"{library} is not built: run `make test-cuda`"
    copies = {}

    def get(settings):
        key = tuple(sorted(settings.items()))
        if key not in copies:
            copies[key] = Path(shutil.copy(library, tmp_path_factory.mktemp("backend"))).parent
        return copies[key]

    return get


@pytest.fixture(scope="session")
def faulty_backend(build_folder, tmp_path_factory):
    """faulty_backend(name) -> a folder with an emulated back end that has that planted fault."""

    @functools.cache
    def get(name):
        library = tmp_path_factory.mktemp(name) / BACKEND_LIBRARY
        return build_with_fault(name, build_folder, "trtstack_cuda_emulated", library).parent

    return get


@pytest.fixture
def emulate(emulated_backends, monkeypatch):
    """emulate(sm=80, memory_mb=...) runs this test's executors on that emulated machine."""

    def choose(**settings):
        monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(emulated_backends(settings)))
        for name, value in settings.items():
            monkeypatch.setenv(f"TRTSTACK_EMULATOR_{name.upper()}", str(value))

    return choose


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    """Runs the test on an emulated sm_90, and on the real GPU. Gives the card's sm."""
    if request.param == "emulated":
        request.getfixturevalue("emulate")(sm=90)
        return 90
    probe = probe_gpus()
    if probe.usable_gpu is None:
        pytest.skip(f"needs a GPU: {probe.why_no_gpu}")
    assert find_cuda_backend(), "the CUDA back end is not installed"
    return probe.usable_gpu.sm


@pytest.fixture(
    params=["emulated", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.two_gpus])]
)
def ranks(request):
    """Runs the test on three emulated cards, and on two real ones. Gives their number."""
    if request.param == "emulated":
        request.getfixturevalue("emulate")(devices=3)
        return 3
    if (found := len(probe_gpus().gpus)) < 2:
        pytest.skip(f"needs two GPUs, and found {found}")
    return 2
