"""What an engine records of its checkpoint, so that a later one is not taken for it."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trtstack_builder.checkpoint.config import read_json
from trtstack_builder.checkpoint.source import Source
from trtstack_machine.file_hashes import sha256_of


def hashes_of(source: Source) -> dict[str, Any]:
    """Of a checkpoint in a folder. One on the hub is named by its commit."""
    files = source.all_weight_files()
    with ThreadPoolExecutor() as pool:  # hashing releases the GIL
        digests = list(pool.map(sha256_of, files))
    folder = source.folder  # which does not hold an adapter's base
    names = (
        str(f.relative_to(folder) if f.is_relative_to(folder) else f.absolute()) for f in files
    )
    settings = json.dumps(read_json(source.config_path), sort_keys=True)
    return {
        "settings": hashlib.sha256(settings.encode()).hexdigest(),
        "weights": dict(zip(names, digests, strict=True)),
    }
