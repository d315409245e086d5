"""Finds the NCCL that an engine of several ranks would load."""

import ctypes
import importlib.metadata
import os
from pathlib import Path

from trtstack_machine.gpu import Probe, find_cuda_backend

_LIBRARY = "libnccl.so.2"
_CUDA_MAJORS = (12, 13)


def version() -> str | None:
    """None if none loads."""
    packages = _packages_with_wheel()
    file = os.environ.get("TRTSTACK_NCCL_LIBRARY") or (packages and _in_wheel(packages))
    code = ctypes.c_int()
    try:
        if ctypes.CDLL(str(file or _LIBRARY)).ncclGetVersion(ctypes.byref(code)):
            return None
    except (OSError, AttributeError):
        return None
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def problem(probe: Probe) -> str | None:
    """What stands in the way of several ranks, with the fix."""
    suited = max(min(probe.cuda_major or _CUDA_MAJORS[-1], _CUDA_MAJORS[-1]), _CUDA_MAJORS[0])
    installed = _installed_cuda_majors()
    if len(installed) > 1:
        return (
            "nvidia-nccl-cu12 and nvidia-nccl-cu13 have overwritten each other: run `pip uninstall "
            "nvidia-nccl-cu12 nvidia-nccl-cu13`, then install the one that PyTorch asks for, or "
            f"else nvidia-nccl-cu{suited}"
        )
    if installed and installed[0] > suited:
        return (
            f"it is for CUDA {installed[0]} and the NVIDIA driver supports {probe.cuda_version}: "
            f"run `pip uninstall nvidia-nccl-cu{installed[0]}`, then `pip install "
            f"nvidia-nccl-cu{suited}`"
        )
    return None if version() else f"--tp-size needs `pip install nvidia-nccl-cu{suited}`"


def _in_wheel(packages: Path) -> Path:
    return packages / "nvidia" / "nccl" / "lib" / _LIBRARY


def _packages_with_wheel() -> Path | None:
    """The folder that holds trtstack's package, if the back end will take NCCL from there."""
    backend = find_cuda_backend()
    if backend is None or os.environ.get("TRTSTACK_NCCL_LIBRARY"):
        return None
    packages = backend.absolute().parent.parent
    return packages if _in_wheel(packages).exists() else None


def _installed_cuda_majors() -> list[int]:
    path = [str(packages)] if (packages := _packages_with_wheel()) else []
    return [
        major
        for major in _CUDA_MAJORS
        if any(importlib.metadata.distributions(name=f"nvidia-nccl-cu{major}", path=path))
    ]
