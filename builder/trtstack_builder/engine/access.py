"""Who may read a new engine: nobody who cannot read its checkpoint, or whom its owner has let."""

import stat
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trtstack_builder.errors import Notify
from trtstack_machine.safe_writes import keep_access

_AUDIENCES = ("owner", "group", "all")


def audience_of(sources: Collection[Path]) -> str:
    """Who can read every one of them."""
    modes = [path.stat().st_mode for path in sources]
    if all(mode & stat.S_IROTH for mode in modes):
        return "all"
    return "group" if all(mode & (stat.S_IRGRP | stat.S_IROTH) for mode in modes) else "owner"


def inherit_access(staging: Path, old_config: Path, notify: Notify) -> None:
    """Each file takes that of the one it replaces, and a new one that of the old config.json."""
    kept = [
        keep_access(path, old if (old := old_config.with_name(path.name)).exists() else old_config)
        for path in staging.iterdir()
    ]
    if not all(kept):
        notify("the files keep their modes, but only root could give them their former owner")


def is_more_private(new: dict[str, Any], old: object) -> bool:
    """Compares the `source` entries of two engines.

    Otherwise the old engine's modes were chosen for a checkpoint that was as private, and stand.
    """
    match old:
        case {"readable_by": audience} if audience in _AUDIENCES:
            return _AUDIENCES.index(new["readable_by"]) < _AUDIENCES.index(audience)
        case {"model": model} if model == new["model"]:
            return False
    return bool(new["readable_by"] != "all")
