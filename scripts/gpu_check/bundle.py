"""Packs what `make gpu-check` needs and a machine with no network may lack."""

import re
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from gpu_check import BUNDLE
from gpu_check.machine import bundle_commit
from support.real_models import MODELS, save_cut_checkpoint


def _copy_headers(folder: Path) -> None:
    packages = Path(sysconfig.get_path("purelib"))
    for name in ("cute", "cutlass"):
        shutil.copytree(packages / "cutlass_library/source/include" / name, folder / name)
    shutil.copytree(packages / "nlohmann_json/include/nlohmann", folder / "nlohmann")
    shutil.copy(packages / "nvidia/nccl/include/nccl.h", folder)
    included = subprocess.check_output(
        ["c++", "-M", "-x", "c++", "-"], input="#include <doctest/doctest.h>", text=True
    )
    (folder / "doctest").mkdir()
    shutil.copy(re.findall(r"\S*/doctest/doctest\.h", included)[0], folder / "doctest")


def main() -> None:
    BUNDLE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _copy_headers(folder / "include")
        for name in MODELS:
            save_cut_checkpoint(name, folder / "models" / name)
        with tarfile.open(BUNDLE, "w:xz", preset=1) as bundle:
            bundle.add(folder, arcname=".")
    bundle_commit()
    size = BUNDLE.stat().st_size / 2**20
    print(f"{BUNDLE.parent} has {size:.0f} MiB. Copy it with the source tree.")


if __name__ == "__main__":
    main()
