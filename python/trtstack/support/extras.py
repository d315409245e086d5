"""Says what to install when an optional part is missing."""

import importlib.util


def require_extra(extra: str, feature: str, *modules: str) -> None:
    if missing := [name for name in modules if not _exists(name)]:
        raise ValueError(
            f"{feature} needs {', '.join(missing)}: install trtstack with its [{extra}] extra, "
            f"as in `pip install '.[{extra}]'` from its source folder"
        )


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # a package above it
        return False
