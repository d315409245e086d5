"""scikit-build-core, asking for CUDA's tools only where the CUDA back end will be compiled."""

import cuda_toolchain
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]] | None


def _cuda_requirements(settings: Settings) -> list[str]:
    options = {
        name.removeprefix("cmake.define."): str(value) for name, value in (settings or {}).items()
    }
    try:
        return cuda_toolchain.build_requirements(options)
    except cuda_toolchain.ToolchainError as error:
        raise SystemExit(f"The CUDA back end cannot be compiled: {error}") from None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    required = build.get_requires_for_build_wheel(config_settings)
    return required + _cuda_requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    required = build.get_requires_for_build_editable(config_settings)
    return required + _cuda_requirements(config_settings)
