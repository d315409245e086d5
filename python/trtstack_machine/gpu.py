"""Finds this machine's NVIDIA GPUs and the CUDA back end, and so what `--target auto` means."""

import ctypes
import importlib
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BACKEND_LIBRARY = "libtrtstack_cuda.so"
INSTALL_BACKEND = (
    "with the CUDA toolkit installed, run `pip install '.[cuda]' -C cmake.define.TRTSTACK_CUDA=ON` "
    "in trtstack's source folder"
)
_OLDEST_SM = 80
_NCCL_LIBRARY = "libnccl.so.2"


class TargetError(ValueError):
    """This machine needs something installed before a target can be chosen for it."""


@dataclass(frozen=True)
class Gpu:
    """Only cuda-bindings, of the `cuda` extra, tells the details."""

    name: str
    sm: int | None = None
    memory_bytes: int | None = None

    @property
    def usable(self) -> bool:
        return self.sm is None or self.sm >= _OLDEST_SM


@dataclass(frozen=True)
class Probe:
    gpus: tuple[Gpu, ...] = ()
    driver_problem: str | None = None

    @property
    def usable_gpu(self) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.usable), None)

    @property
    def why_no_gpu(self) -> str:
        if self.gpus:
            return f"{self.gpus[0].name} is sm_{self.gpus[0].sm}, older than sm_{_OLDEST_SM}"
        return self.driver_problem or "no NVIDIA GPU is visible"


@dataclass(frozen=True)
class ResolvedTarget:
    name: str
    reason: str | None = None  # why `auto` chose it


def resolve_target(name: str) -> ResolvedTarget:
    if name != "auto":
        return ResolvedTarget(name)
    return choose_target(probe_gpus(), find_cuda_backend())


def choose_target(probe: Probe, backend: Path | None) -> ResolvedTarget:
    """Never falls back from a usable GPU to the CPU."""
    gpu = probe.usable_gpu
    if gpu is None:
        return ResolvedTarget("cpu", probe.why_no_gpu)
    if backend is None:
        raise TargetError(
            f"found {gpu.name}, but the CUDA back end ({BACKEND_LIBRARY}) is not installed: "
            f"{INSTALL_BACKEND}, or choose --target cpu"
        )
    return ResolvedTarget("cuda", f"found {gpu.name}")


def find_cuda_backend() -> Path | None:
    return find_library(BACKEND_LIBRARY)


def find_library(name: str) -> Path | None:
    """Looks where the C++ executor does: beside its Python module, unless told otherwise."""
    if (chosen := os.environ.get("TRTSTACK_BACKEND_PATH")) is not None:
        folders = [chosen]
    else:  # an editable install has two
        package = importlib.util.find_spec("trtstack")
        folders = (package.submodule_search_locations if package else None) or []
    return next((path for folder in folders if (path := Path(folder, name)).is_file()), None)


def nccl_version() -> str | None:
    """Of the NCCL that a GPU back end would load, or None if none loads."""
    file = os.environ.get("TRTSTACK_NCCL_LIBRARY")
    if not file and (backend := find_cuda_backend()):
        in_wheel = backend.absolute().parent.parent / "nvidia" / "nccl" / "lib" / _NCCL_LIBRARY
        file = str(in_wheel) if in_wheel.exists() else None
    code = ctypes.c_int()
    try:
        if ctypes.CDLL(file or _NCCL_LIBRARY).ncclGetVersion(ctypes.byref(code)):
            return None
    except (OSError, AttributeError):
        return None
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def probe_gpus() -> Probe:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Probe(driver_problem="no NVIDIA driver is installed")
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status:
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        reason = (text.value or b"unknown error").decode()
        return Probe(driver_problem=f"the NVIDIA driver reports: {reason} (error {status})")
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
        return Probe(tuple(_describe(bindings, index) for index in range(count.value)))
    except (ImportError, RuntimeError):
        return Probe(tuple(Gpu(f"NVIDIA GPU {index}") for index in range(count.value)))


def _describe(bindings: Any, index: int) -> Gpu:
    def call(function: str, *arguments: Any) -> Any:
        status, result = getattr(bindings, function)(*arguments)
        if status != bindings.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function}: {status}")
        return result

    device, kinds = call("cuDeviceGet", index), bindings.CUdevice_attribute
    major = call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    name = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    return Gpu(name, 10 * major + minor, call("cuDeviceTotalMem", device))
