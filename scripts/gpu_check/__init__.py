"""`make gpu-check`, what it needs on a machine with no network, and the record that it feeds."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build" / "gpu-check"
BUNDLE = ROOT / ".gpu-bundle" / "bundle.tar.xz"
BUNDLED_COMMIT = BUNDLE.with_name("commit")  # for a copy of the source that has no .git
UNPACKED = WORK / "bundle"
