"""Whose folder a disk tier trusts, what it shows to others, and how much room it takes."""

import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from api.executor_helpers import complete
from cluster.prompts import BLOCK, FRAME_BYTES
from cluster.restoring import open_with_tiers
from cluster.services import wait_until

STRANGER = 12345
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def fill(engine, folder, blocks=2, first_token=0, **options):
    """Computes blocks that the folder lacks. Returns the tier's stats, once it has tried each."""
    seen = []

    def has_tried_all():
        seen.extend(step.kv_tier_stats[0] for step in executor.get_latest_iteration_stats())
        return seen and seen[-1].written_blocks + seen[-1].errors == blocks

    with open_with_tiers(engine, disk_cache_path=folder, **options) as executor:
        complete(executor, [first_token] * (blocks * BLOCK + 1), 1)
        wait_until(has_tried_all)
    return seen[-1]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def folder_with_mode(path, bits):
    path.mkdir()
    path.chmod(bits)
    return path


def test_a_folder_shrinks_only_when_asked(engine, tmp_path, capfd):
    limit = fill(engine, tmp_path, 20, disk_cache_size=40 * FRAME_BYTES).max_bytes
    held = set(tmp_path.glob("*.kv"))
    assert fill(engine, tmp_path, first_token=1).max_bytes == limit == 40 * FRAME_BYTES
    assert capfd.readouterr().err == ""
    assert fill(engine, tmp_path, first_token=2, disk_cache_size=limit // 8).max_bytes == limit
    assert capfd.readouterr().err.count("--shrink-disk-cache") == 1
    assert len(held) == 20 and held < set(tmp_path.glob("*.kv"))

    fill(engine, tmp_path, first_token=3, disk_cache_size=limit // 8, shrink_disk_cache=True)
    assert 0 < fill(engine, tmp_path, 20, first_token=4).used_bytes <= limit // 8


def test_a_new_folder_is_private_and_its_names_are_its_own(engine, tmp_path):
    folders = [tmp_path / "new" / name for name in ("one", "other")]
    umask = os.umask(0)
    try:
        for folder in folders:
            fill(engine, folder)
    finally:
        os.umask(umask)
    assert {mode(folder) for folder in [tmp_path / "new", *folders]} == {0o700}
    assert {mode(file) for file in tmp_path.glob("new/*/*")} == {0o600}
    blocks = list(tmp_path.glob("new/*/*.kv"))
    assert len({file.name for file in blocks}) == 4
    assert len({file.read_bytes() for file in blocks}) == 2


def test_a_readable_folder_is_closed_unless_it_has_other_uses(engine, tmp_path):
    dedicated, mixed = (folder_with_mode(tmp_path / name, 0o755) for name in ("kv", "mixed"))
    (dedicated / "trtstack-kv.ledger").write_bytes((4096).to_bytes(8, "little"))
    (dedicated / f"{'0' * 64}.kv").write_bytes(b"TSKV")
    (mixed / "notes.txt").touch()
    assert [fill(engine, folder).written_blocks for folder in (dedicated, mixed)] == [2, 2]
    assert (mode(dedicated), mode(mixed)) == (0o700, 0o755)
    assert mode(dedicated / "trtstack-kv.ledger") == 0o600


@pytest.mark.parametrize("bits", [0o777, 0o2777, 0o1777])
@pytest.mark.parametrize("way", ["volume/kv", "volume/deep/../kv/", "link"])
def test_a_private_folder_is_trusted_whoever_can_write_its_parent(engine, tmp_path, bits, way):
    volume = folder_with_mode(tmp_path / "volume", bits)
    (tmp_path / "link").symlink_to("volume/kv")
    assert fill(engine, f"{tmp_path}/{way}").written_blocks == 2
    assert len(list(volume.glob("kv/*.kv"))) == 2
    assert (mode(volume), mode(volume / "kv") & 0o777) == (bits, 0o700)


@pytest.mark.parametrize("bits", [0o770, 0o707, 0o1777])
@pytest.mark.parametrize("way", ["open", "link"])
def test_a_folder_that_others_can_write_is_refused(engine, tmp_path, bits, way):
    folder = folder_with_mode(tmp_path / "open", bits)
    (tmp_path / "link").symlink_to(folder)
    with pytest.raises(ValueError, match=re.escape(f'others can write to "{folder}"')):
        open_with_tiers(engine, disk_cache_path=tmp_path / way)
    assert (list(folder.iterdir()), mode(folder)) == ([], bits)


@as_root
@pytest.mark.parametrize(
    "given_away", ["link", "parent", "parent/kv", "parent/kv/trtstack-kv.ledger"]
)
def test_what_another_user_owns_is_refused(engine, tmp_path, given_away):
    (tmp_path / "link").symlink_to("parent/kv")
    fill(engine, tmp_path / "link")
    os.lchown(tmp_path / given_away, STRANGER, -1)
    with pytest.raises(ValueError, match=f"belongs to another user .uid {STRANGER}"):
        open_with_tiers(engine, disk_cache_path=tmp_path / "link")


def test_a_loop_of_links_is_refused(engine, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ValueError, match="Too many levels of symbolic links"):
        open_with_tiers(engine, disk_cache_path=tmp_path / "loop")


def test_a_tenth_of_a_small_disk_stays_free(engine, tmp_path):
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mounted += ['mount -t tmpfs -o size=1m,mode=700 none "$0" && exec "$@"', tmp_path]
    if subprocess.run([*mounted, "true"], check=False).returncode != 0:
        pytest.skip("this user cannot mount a file system in a namespace")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(
        [*mounted, sys.executable, __file__, engine, tmp_path], env=environment, check=True
    )


def keep_the_floor(engine, disk):
    stats = fill(engine, disk / "kv", 25)
    total, _, free = shutil.disk_usage(disk)
    assert (stats.written_blocks, stats.errors) == (25, 0)
    assert total // 10 <= free < total // 4

    held = set(disk.glob("kv/*.kv"))
    (disk / "another program's").write_bytes(bytes(free))
    stats = fill(engine, disk / "kv", first_token=1)
    assert (stats.written_blocks, stats.errors) == (0, 2)
    assert set(disk.glob("kv/*.kv")) == held


if __name__ == "__main__":
    keep_the_floor(sys.argv[1], Path(sys.argv[2]))
