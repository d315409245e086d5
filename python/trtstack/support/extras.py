"""Says what to install when an optional part is missing."""

import importlib.util


def require_extra(extra: str, feature: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ValueError(
            f"{feature} needs {', '.join(missing)}: install trtstack with its [{extra}] extra, "
            f"as in `pip install '.[{extra}]'` from its source folder"
        )
