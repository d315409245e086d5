"""scikit-build-core, asking for CUTLASS and NCCL only where the CUDA back end may be compiled."""

import shutil

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]] | None

_CUDA_HEADERS = ["nvidia-cutlass==4.2.0.0", "nvidia-nccl-cu13>=2.27"]


def _cuda_requirements(settings: Settings) -> list[str]:
    choice = str((settings or {}).get("cmake.define.TRTSTACK_CUDA", "AUTO")).upper()
    if choice == "AUTO":
        return _CUDA_HEADERS if shutil.which("nvidia-smi") else []
    return [] if choice in ("OFF", "FALSE", "NO", "0") else _CUDA_HEADERS


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    required = build.get_requires_for_build_wheel(config_settings)
    return required + _cuda_requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    required = build.get_requires_for_build_editable(config_settings)
    return required + _cuda_requirements(config_settings)
