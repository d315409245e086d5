"""The stored engines, which have a tokenizer of bytes and need no torch, and ways to alter one."""

import hashlib
import json
import os
import struct
from pathlib import Path

from support.checkpoints import edit_json

STORED = Path(__file__).parents[1] / "compatibility" / "version-1"
ONE_RANK = STORED / "experts-int4"
TWO_RANKS = STORED / "windows-int8-tp2"
HYBRID = STORED.with_name("version-2") / "mamba2"


def edit_plan(engine, name, change):
    """Has `change` alter a rank's plan, and keeps the header and config.json true."""
    content = bytearray((engine / name).read_bytes())
    [offset] = struct.unpack_from("<Q", content, 32)
    change(plan := json.loads(content[offset:]))
    content[offset:] = json.dumps(plan).encode()
    struct.pack_into("<Q", content, 40, len(content) - offset)
    (engine / name).write_bytes(content)
    files = json.loads((engine / "config.json").read_text())["files"]
    files[name] = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit_json(engine / "config.json", files=files)


def flip_a_bit(path):
    """In place, and with the file's times put back."""
    before = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, before.st_size // 3)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), before.st_size // 3)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
