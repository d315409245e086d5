"""Decides whether the CUDA back end is compiled, by which nvcc, and for which GPUs.

trtstack_build.py asks it what to download. Then cuda.cmake runs it, and reads the JSON it prints.
"""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "builder"))  # trtstack is not installed yet

from trtstack_machine import gpu

# The release whose machine code has been tested on cards. CUDA 12's wheels hold no nvcc.
_HEADER_WHEELS = [
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-nvtx==13.0.85",
]
COMPILER_WHEELS = ["nvidia-cuda-nvcc==13.0.88", "nvidia-nvvm==13.0.88", *_HEADER_WHEELS]
_CUTLASS_WHEEL = "nvidia-cutlass==4.2.0.0"
_OLDEST_NVCC = (12, 8)
_TEGRA_SMS = (87, 101)  # they run no other card's machine code, and no other card runs theirs
_ANY_LATER_SM = 9999

Options = Mapping[str, str]  # CMake's variables, by name


class ToolchainError(Exception):
    """One line, with the fix."""


@dataclass(frozen=True)
class Nvcc:
    path: str
    version: tuple[int, int]
    sms: tuple[int, ...]  # that it compiles for

    def __str__(self) -> str:
        return f"{self.path} is CUDA {self.version[0]}.{self.version[1]}"


def read_nvcc(path: str) -> Nvcc | None:
    def ask(flag: str) -> str:
        return subprocess.run([path, flag], capture_output=True, text=True).stdout

    try:
        release = re.search(r"release (\d+)\.(\d+)", ask("--version"))
    except OSError:
        return None
    if release is None:
        return None
    sms = tuple(int(sm) for sm in re.findall(r"sm_(\d+)\b", ask("--list-gpu-code")))
    return Nvcc(path, (int(release[1]), int(release[2])), sms)


def named_nvcc(options: Options) -> Nvcc | None:
    """The user's own choice, in any of the ways that CMake offers."""
    root = options.get("CUDAToolkit_ROOT") or os.environ.get("CUDAToolkit_ROOT")  # noqa: SIM112
    name = options.get("CMAKE_CUDA_COMPILER") or os.environ.get("CUDACXX")
    if not (name := name or (root and f"{root}/bin/nvcc")):
        return None
    if (nvcc := read_nvcc(shutil.which(name) or name)) is None:
        raise ToolchainError(f"{name} was named as the CUDA compiler, but is not an nvcc that runs")
    if nvcc.version < _OLDEST_NVCC:
        raise ToolchainError(
            f"{nvcc}, and trtstack needs 12.8 or newer: name another, or leave CUDACXX, "
            "CUDAToolkit_ROOT and CMAKE_CUDA_COMPILER unset to have one found or downloaded"
        )
    return nvcc


def installed_nvccs() -> list[Nvcc]:
    """The preferred one first."""
    roots = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME")]
    folders = [
        *(f"{root}/bin" for root in roots if root),
        *os.get_exec_path(),
        *sorted(map(str, Path("/usr/local").glob("cuda*/bin"))),
    ]
    paths = dict.fromkeys(shutil.which("nvcc", path=folder) for folder in folders)
    return [nvcc for path in paths if path and (nvcc := read_nvcc(path))]


def choose_nvcc(installed: Sequence[Nvcc], probe: gpu.Probe) -> Nvcc | None:
    """None stands for the one in COMPILER_WHEELS. With no driver, any version of CUDA will do."""
    driver = probe.cuda_major
    for nvcc in installed:
        if nvcc.version >= _OLDEST_NVCC and (driver is None or nvcc.version[0] <= driver):
            return nvcc
    if probe.needs_for_compiling is None:
        return None
    found = installed[0] if installed else "there is no nvcc"
    raise ToolchainError(
        f"the NVIDIA driver supports CUDA {probe.cuda_version} and {found}: "
        f"{probe.needs_for_compiling}"
    )


def nvcc_in_wheel() -> Nvcc:
    for wheel in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        for file in wheel.files or ():
            if file.name == "nvcc" and (nvcc := read_nvcc(str(wheel.locate_file(file)))):
                return nvcc
    raise ToolchainError(
        f"there is no nvcc of CUDA 12.8 or newer: run `pip install {' '.join(COMPILER_WHEELS)}`"
    )


def every_architecture(machine: str) -> list[str]:
    """Cards that are not listed run their family's code, or else compile sm_100's PTX."""
    jetson_orin = ["87-real"] if machine == "aarch64" else []
    return ["80-real", *jetson_orin, "89-real", "90a-real", "100", "120-real"]


def architecture_for(sm: int, nvcc: Nvcc) -> str:
    """Where every_architecture() has machine code for the card, this is the same code."""
    for architecture in every_architecture("aarch64"):
        if sm in sms_served_by(real := f"{architecture.removesuffix('-real')}-real"):
            return real
    if sm in nvcc.sms:
        return f"{sm}-real"
    return f"{max(known for known in nvcc.sms if known < sm)}-virtual"


def sms_served_by(architecture: str) -> set[int] | range:
    """The cards on which code for this entry of CMAKE_CUDA_ARCHITECTURES is right."""
    parts = re.fullmatch(r"(\d+)([af]?)(-real|-virtual)?", architecture)
    if parts is None or (sm := int(parts[1])) < gpu.OLDEST_SM:
        raise ToolchainError(
            f"TRTSTACK_CUDA_ARCHITECTURES has '{architecture}': give `native`, or a list of "
            f"sm_{gpu.OLDEST_SM} and newer, such as `89-real;90a-real`"
        )
    # Older code would load on sm_89 without its FP8 instructions, and on sm_90 without the waits
    # that overlapped launches rely on.
    end = 89 if sm < 89 else 90 if sm == 89 else _ANY_LATER_SM
    if parts[2] == "a" or (sm in _TEGRA_SMS and parts[3] == "-real"):
        return {sm}
    if parts[2] == "f" or parts[3] == "-real":
        return set(range(sm, min(end, sm // 10 * 10 + 10))) - set(_TEGRA_SMS)
    return range(sm, end)  # the driver compiles the PTX


def choose_architectures(asked: str, probe: gpu.Probe, nvcc: Nvcc) -> list[str]:
    if asked != "native":
        return asked.split(";") if asked else every_architecture(platform.machine())
    if probe.usable_gpu is None:
        raise ToolchainError(
            f"TRTSTACK_CUDA_ARCHITECTURES is `native`, but {probe.why_no_gpu}: leave it out"
        )
    return sorted({architecture_for(found.sm, nvcc) for found in probe.gpus if found.usable})


def is_automatic(options: Options) -> bool:
    return options.get("TRTSTACK_CUDA", "AUTO").upper() == "AUTO"


def probe_whole_machine() -> gpu.Probe:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # an install outlives this shell's choice
    return gpu.probe_gpus()


def is_off(setting: str) -> bool:
    return setting.upper() in ("OFF", "FALSE", "NO", "N", "0")


def build_requirements(options: Options) -> list[str]:
    """What pip has to fetch."""
    if required := backend_requirements(options):
        return required
    if is_off(options.get("TRTSTACK_CUDA_EMULATED", "OFF")):
        return []
    return [_CUTLASS_WHEEL, *_HEADER_WHEELS]


def backend_requirements(options: Options) -> list[str]:
    """Under AUTO, a machine that cannot have the back end goes without."""
    if is_off(options.get("TRTSTACK_CUDA", "AUTO")):
        return []
    probe = probe_whole_machine()
    if is_automatic(options) and probe.usable_gpu is None:
        return []
    try:
        nvcc = named_nvcc(options) or choose_nvcc(installed_nvccs(), probe)
    except ToolchainError:
        if is_automatic(options):
            return []
        raise
    return [
        "cmake>=3.25.2",  # the first that knows nvcc's C++20
        _CUTLASS_WHEEL,
        "nvidia-nccl-cu13>=2.27",  # only for nccl.h, which serves either version of CUDA
        *([] if nvcc else COMPILER_WHEELS),
    ]


def configuration(options: Options) -> dict[str, str]:
    """Has `nvcc` if the back end is to be compiled, and otherwise `why_not`."""
    probe = probe_whole_machine()
    if is_automatic(options) and probe.usable_gpu is None:
        return {"why_not": probe.why_no_gpu}
    try:
        nvcc = named_nvcc(options) or choose_nvcc(installed_nvccs(), probe) or nvcc_in_wheel()
    except ToolchainError as error:
        if is_automatic(options):
            return {"why_not": str(error)}
        raise
    asked = options.get("TRTSTACK_CUDA_ARCHITECTURES") or ("native" * is_automatic(options))
    architectures = choose_architectures(asked, probe, nvcc)
    return {
        "nvcc": nvcc.path,
        "architectures": ";".join(architectures),
        "served_sms": _as_ranges({sm for entry in architectures for sm in sms_served_by(entry)}),
    }


def _as_ranges(sms: set[int]) -> str:
    """C++ initializers of each run's first and last, such as {80,86},{89,90}."""
    firsts = sorted(sm for sm in sms if sm - 1 not in sms)
    lasts = sorted(sm for sm in sms if sm + 1 not in sms)
    return ",".join(f"{{{first},{last}}}" for first, last in zip(firsts, lasts, strict=True))


if __name__ == "__main__":
    try:
        print(json.dumps(configuration(dict(option.split("=", 1) for option in sys.argv[1:]))))
    except ToolchainError as error:
        sys.exit(str(error))
