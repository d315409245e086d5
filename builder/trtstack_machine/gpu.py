"""Finds this machine's NVIDIA GPUs and the CUDA back end, and so what `--target auto` means."""

import ctypes
import importlib.metadata
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

BACKEND_LIBRARY = "libtrtstack_cuda.so"
OLDEST_SM = 80
_CUDA_OF_COMPILER_WHEELS = 13
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


class TargetError(ValueError):
    """This machine needs something installed before a target can be chosen for it."""


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    memory_bytes: int

    @property
    def usable(self) -> bool:
        return self.sm >= OLDEST_SM


@dataclass(frozen=True)
class Probe:
    gpus: tuple[Gpu, ...] = ()
    driver_problem: str | None = None
    driver_version: int | None = None  # the newest CUDA that it supports: 12040 for 12.4

    @property
    def cuda_major(self) -> int | None:
        return self.driver_version // 1000 if self.driver_version else None

    @property
    def cuda_version(self) -> str | None:
        if not self.driver_version:
            return None
        return f"{self.cuda_major}.{self.driver_version % 1000 // 10}"

    @property
    def usable_gpu(self) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.usable), None)

    @property
    def why_no_gpu(self) -> str:
        if self.gpus:
            return f"{self.gpus[0].name} is sm_{self.gpus[0].sm}, older than sm_{OLDEST_SM}"
        return self.driver_problem or "no NVIDIA GPU is visible"

    @property
    def needs_for_compiling(self) -> str | None:
        """What to do first, where this driver cannot run what NVIDIA's compiler wheels make."""
        if self.cuda_major is None or self.cuda_major >= _CUDA_OF_COMPILER_WHEELS:
            return None
        toolkit = ", or install the CUDA 12.8 or 12.9 toolkit" if self.cuda_major == 12 else ""
        return f"update the driver to release 580 or newer{toolkit}"

    @property
    def how_to_install_backend(self) -> str:
        run = "run `pip install . -C cmake.define.TRTSTACK_CUDA=ON` in trtstack's source folder"
        if self.needs_for_compiling is None:
            return run
        return (
            f"the NVIDIA driver supports CUDA {self.cuda_version}, so {self.needs_for_compiling}; "
            f"then {run}"
        )


def resolve_target(name: str) -> tuple[str, str | None]:
    """Also says why `auto` chose it."""
    return choose_target(probe_gpus(), find_cuda_backend()) if name == "auto" else (name, None)


def choose_target(probe: Probe, backend: Path | None) -> tuple[str, str]:
    """Never falls back from a usable GPU to the CPU."""
    gpu = probe.usable_gpu
    if gpu is None:
        return "cpu", probe.why_no_gpu
    if backend is None:
        raise TargetError(
            f"found {gpu.name}, but the CUDA back end ({BACKEND_LIBRARY}) is not installed: "
            f"{probe.how_to_install_backend}, or choose --target cpu"
        )
    return "cuda", f"found {gpu.name}"


def find_cuda_backend() -> Path | None:
    return find_library(BACKEND_LIBRARY)


def find_library(name: str) -> Path | None:
    """Looks where the C++ executor does: in its package, which an entry point names."""
    if (chosen := os.environ.get("TRTSTACK_BACKEND_PATH")) is not None:
        folders = [chosen]
    else:
        folders = []
        for entry in importlib.metadata.entry_points(group="trtstack_machine.libraries"):
            if package := importlib.util.find_spec(entry.module):
                folders += package.submodule_search_locations or []  # an editable one has two
    return next((path for folder in folders if (path := Path(folder, name)).is_file()), None)


def probe_gpus() -> Probe:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Probe(driver_problem="no NVIDIA driver is installed")
    version, count = ctypes.c_int(), ctypes.c_int()
    try:
        _call(driver, "cuDriverGetVersion", ctypes.byref(version))
        _call(driver, "cuInit", 0)
        _call(driver, "cuDeviceGetCount", ctypes.byref(count))
        gpus = tuple(_describe(driver, index) for index in range(count.value))
    except _DriverError as error:
        return Probe(driver_problem=str(error), driver_version=version.value or None)
    return Probe(gpus, driver_version=version.value)


class _DriverError(Exception):
    pass


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := driver[function](*arguments):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        reason = (text.value or b"unknown error").decode()
        raise _DriverError(f"the NVIDIA driver reports: {reason} (error {status})")


def _describe(driver: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call(driver, "cuDeviceGet", ctypes.byref(device), index)
    _call(driver, "cuDeviceGetName", name, len(name), device)
    _call(driver, "cuDeviceGetAttribute", ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    _call(driver, "cuDeviceGetAttribute", ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    _call(driver, "cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    return Gpu(name.value.decode(), 10 * major.value + minor.value, memory.value)
