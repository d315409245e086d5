"""What a report says of the machine and the source that it was made with."""

import datetime
import re
import subprocess
from typing import Any

from gpu_check import BUNDLED_COMMIT, ROOT


def nvcc_version() -> str:
    text = subprocess.check_output(["nvcc", "--version"], text=True)
    return re.findall(r"V([\d.]+)", text)[0]


def describe_commit() -> str:
    """Ends in -dirty where the tree has changes."""
    describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.check_output(describe, cwd=ROOT, text=True).strip()


def describe_machine() -> dict[str, Any]:
    fields = "name,compute_cap,driver_version,memory.total"
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    cards = subprocess.check_output(query, text=True).splitlines()
    name, capability, driver, mebibytes = cards[0].split(", ")
    if (ROOT / ".git").exists():
        commit = describe_commit()
    else:
        commit = BUNDLED_COMMIT.read_text() if BUNDLED_COMMIT.exists() else None
    return {
        "card": name,
        "cards": len(cards),
        "sm": int(capability.replace(".", "")),
        "memory_mib": int(mebibytes) if mebibytes.isdigit() else None,  # none if it is shared
        "driver": driver,
        "nvcc": nvcc_version(),
        "commit": commit,
        "date": datetime.date.today().isoformat(),
    }
