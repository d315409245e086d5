"""What a command writes never costs the user a file, nor opens one to others."""

import os
import stat

import pytest

from trtstack_machine.safe_writes import check_apart, check_writable, replacing


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old").write_text("old")
    return path


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_known_under_any_name(link, old, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    link(old, alias := elsewhere / "alias")
    for output, given in [(old, old), (alias, old), (old, alias), (alias, old.parent)]:
        with pytest.raises(ValueError, match="is an input"):
            check_apart(output, [given])
    (other := elsewhere / "other").write_text("old")
    check_apart(other, [old, old.parent])
    check_apart(old.parent / "new", [old.parent])


def test_a_place_that_takes_no_file_is_refused(tmp_path):
    (dangling := tmp_path / "dangling").symlink_to("missing/file")
    (loop := tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path / "missing" / "file", dangling, loop, tmp_path / "/proc/file"):
        with pytest.raises(ValueError, match=str(path)):
            check_writable(path)


def test_a_failure_leaves_the_old_file_and_no_draft(old):
    with pytest.raises(KeyboardInterrupt), replacing(old) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert old.read_text() == "old" and list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_what_is_replaced_keeps_its_owner_mode_and_links(link, old):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(old, *owner)
    old.chmod(0o660)
    path = old.with_name("alias") if link else old
    if link:
        link(old, path)
    with replacing(path) as draft:
        draft.write_text("new")
    assert old.read_text() == "new" and path.samefile(old)
    assert (old.stat().st_uid, old.stat().st_gid, mode_of(old)) == (*owner, 0o660)


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with replacing(pipe) as draft:
            draft.write_text("new")
        assert reader.read() == "new" and pipe.is_fifo()


@pytest.mark.parametrize(("source", "allowed"), [(0o600, 0o700), (0o640, 0o770), (0o444, 0o777)])
def test_a_new_file_is_no_wider_than_its_source(source, allowed, old):
    usual = mode_of(old)
    old.chmod(source)
    with replacing(new := old.with_name("new"), [old]) as draft:
        draft.write_text("new")
    assert mode_of(new) == usual & allowed
