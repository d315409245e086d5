"""Finds what the tensorrt target needs, without importing TensorRT."""

import importlib.metadata
import importlib.util

from trtstack_machine import compiled_backend, gpu

BACKEND_LIBRARY = "libtrtstack_tensorrt.so"  # the plugin shells and the runner
CONTRACTS_LIBRARY = "libtrtstack_plugin_contracts.so"  # enough of the plugins to build an engine
FULL, RTX = "tensorrt", "tensorrt_rtx"

NO_TENSORRT = (
    "TensorRT is not installed: run `pip install '.[tensorrt]'` in trtstack's source folder, or "
    "`pip install tensorrt-rtx-cu13`, which can build with no GPU (for a CUDA 12 driver, "
    "'.[tensorrt-cuda12]' and tensorrt-rtx-cu12)"
)
_REINSTALL = (
    "run `TensorRT_ROOT=FOLDER pip install . -C cmake.define.TRTSTACK_CUDA=ON` in trtstack's "
    "source folder"
)
NO_BACKEND = (
    "the TensorRT back end is not installed. It needs the headers of your TensorRT's flavour and "
    "major version, which its wheels lack: unpack NVIDIA's archive from developer.nvidia.com/"
    "tensorrt, or for TensorRT 11 clone the release/11.1 branch of github.com/NVIDIA/TensorRT; "
    f"then {_REINSTALL}"
)


def installed_flavours() -> list[str]:
    """The modules that can build an engine: first one whose engines the back end runs."""
    specs = {name: importlib.util.find_spec(name) for name in (FULL, RTX)}
    # A mere folder of that name, on the module path, has no origin.
    found = [name for name, spec in specs.items() if spec is not None and spec.origin]
    return sorted(found, key=lambda flavour: headers_mismatch(flavour) is not None)


def compiled_headers() -> str | None:
    """Those of the back end, such as "tensorrt 11.1", if there is one that loads."""
    return compiled_backend.describe(gpu.find_library(BACKEND_LIBRARY), "tensorrt_headers")


def headers_mismatch(flavour: str) -> str | None:
    """Why the back end cannot run the engines that this installed flavour builds, with the fix."""
    if (headers := compiled_headers()) is None:
        return None
    compiled_flavour, compiled_version = headers.split()
    wheel = _distribution(flavour)
    major = compiled_version.partition(".")[0]
    if flavour == compiled_flavour and (wheel is None or wheel.version.startswith(f"{major}.")):
        return None
    installed = f"{flavour} {wheel.version}" if wheel else flavour
    return (
        f"the TensorRT back end was compiled against the headers of {headers}, and {installed} "
        f"builds the engines: install {compiled_flavour} {major}, or with the headers of "
        f"{installed} in FOLDER/include {_REINSTALL}"
    )


def driver_mismatch(flavour: str, probe: gpu.Probe) -> str | None:
    wheel = _distribution(flavour)
    if wheel is None or not wheel.name.endswith("cu13") or probe.cuda_major != 12:
        return None
    return (
        f"{wheel.name} is for CUDA 13 and the NVIDIA driver supports {probe.cuda_version}: update "
        f"the driver, or replace it with {wheel.name.removesuffix('13')}12"
    )


def _distribution(flavour: str) -> importlib.metadata.Distribution | None:
    """The wheels in NVIDIA's archives have the bare name."""
    names = (f"{flavour}-cu13", f"{flavour}-cu12", flavour)
    return next((w for name in names for w in importlib.metadata.distributions(name=name)), None)
