"""Where engines built on demand, and TensorRT's timings, are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("TRTSTACK_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "trtstack"
