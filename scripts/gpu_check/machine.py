"""What a report says of the machine and the source that it was made with."""

import datetime
import hashlib
import json
import re
import subprocess
from typing import Any

from gpu_check import BUNDLED_COMMIT, ROOT


def nvcc_version() -> str:
    text = subprocess.check_output(["nvcc", "--version"], text=True)
    return re.findall(r"V([\d.]+)", text)[0]


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def _hash_of(file: str) -> str | None:
    path = ROOT / file
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def describe_commit() -> str | None:
    """Ends in -dirty where the tree has changes."""
    if (ROOT / ".git").exists():
        return _git("describe", "--always", "--dirty", "--exclude=*")
    if not BUNDLED_COMMIT.exists():
        return None
    commit, hashes = json.loads(BUNDLED_COMMIT.read_text())
    is_unchanged = all(_hash_of(file) == digest for file, digest in hashes.items())
    return commit if is_unchanged else f"{commit}-dirty"


def bundle_commit() -> None:
    hashes = {file: _hash_of(file) for file in _git("ls-files").splitlines()}
    BUNDLED_COMMIT.write_text(json.dumps([describe_commit(), hashes]))


def describe_machine() -> dict[str, Any]:
    fields = "name,compute_cap,driver_version,memory.total"
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    cards = subprocess.check_output(query, text=True).splitlines()
    name, capability, driver, mebibytes = cards[0].split(", ")
    return {
        "card": name,
        "cards": len(cards),
        "sm": int(capability.replace(".", "")),
        "memory_mib": int(mebibytes) if mebibytes.isdigit() else None,  # none if it is shared
        "driver": driver,
        "nvcc": nvcc_version(),
        "commit": describe_commit(),
        "date": datetime.date.today().isoformat(),
    }
