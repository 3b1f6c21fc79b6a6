"""Permissions, locks and syncs on systems that differ from a local disk under Linux, imitated."""

import errno
import os
import pathlib
import stat
import subprocess
import sys

import pytest

from bagfile import BagLockedError, BagReader, BagWriter
from bagfile.storage import storage_of, write_file

fcntl = pytest.importorskip("fcntl")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def get_ahead(path):
    """Leave a record that a killed writer committed, and that a repair has to cut off."""
    with path.with_suffix(".idx").open("ab") as index:
        index.write((1 << 40).to_bytes(8, "little"))


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.usefixtures("umask")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
@pytest.mark.parametrize("version", [None, 2])
def test_replaced_and_added_files_have_the_bags_permissions(tmp_path, write, mode, version):
    path = write(tmp_path / "x.bag", [b"a"], version=version, checksums=False)
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getgroups()[-1])
    for each in tmp_path.iterdir():
        os.chown(each, *owner)
        each.chmod(mode)
    if not version:
        get_ahead(path)
    before = path.open("rb")
    with before, BagWriter(path, append=True, repair=True):
        assert not os.path.samestat(os.fstat(before.fileno()), path.stat())
        for name in "x.bag", "x.idx", "x.bag.sum":
            found = (tmp_path / name).stat()
            assert (stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid) == (mode, *owner)


@pytest.mark.usefixtures("umask")
def test_a_draft_is_never_more_readable_than_its_file(tmp_path):
    def modes():
        return {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}

    def chunks():
        assert modes() == {0o600}
        yield b"secret"

    write_file(tmp_path / "a", [b"public"])
    assert modes() == {0o644}
    (tmp_path / "a").chmod(0o600)
    write_file(tmp_path / "a", chunks())
    write_file(tmp_path / "b", chunks(), like=tmp_path / "a")
    assert modes() == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to set any group")
def test_a_group_that_cannot_be_kept_does_not_pass_on_its_rights(tmp_path, monkeypatch):
    (path := tmp_path / "a").touch()
    os.chown(path, -1, 4321)
    path.chmod(0o664)
    monkeypatch.setattr(os, "chown", failing(errno.EPERM))
    write_file(path, [b"a"])
    assert stat.S_IMODE(path.stat().st_mode) == 0o644


@pytest.mark.parametrize("code", [524, errno.ENOSYS, errno.ENOLCK])
def test_without_locks_one_writer_at_a_time_still_works(tmp_path, write, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    script = f"""
import fcntl, os, sys, bagfile
def flock(*_):
    raise OSError({code}, "No locks")
fcntl.flock = flock
writer = bagfile.BagWriter(sys.argv[1])
print(writer.append(b"a"), flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", script, tmp_path / "x.bag"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"0\n"
        with pytest.raises(BagLockedError, match=r"x\.idx\.lock\.holder"):
            BagWriter(tmp_path / "x.bag", append=True)
        assert storage_of(tmp_path).is_locked(tmp_path / "x.idx.lock")
        other.kill()
    assert not storage_of(tmp_path).is_locked(tmp_path / "x.idx.lock")
    assert BagReader(write(tmp_path / "x.bag", [b"b"], append=True))[:] == [b"a", b"b"]
    assert not list(tmp_path.glob("*.lock*"))
    (tmp_path / "x.idx.lock.holder").write_text(f"{other.pid} another-machine")
    with pytest.raises(BagLockedError, match="delete that file"):
        BagWriter(tmp_path / "x.bag", append=True)


@linux
@pytest.mark.parametrize("code", [errno.EINVAL, errno.EBADF, errno.EIO])
def test_a_folder_that_cannot_be_synced(tmp_path, write, monkeypatch, code):
    real = os.fsync
    monkeypatch.setattr(os, "fsync", lambda at: (failing(code) if os.path.isdir(at) else real)(at))
    if code == errno.EIO:
        with pytest.raises(OSError, match=tmp_path.name):
            write(tmp_path / "x.bag", [b"a"])
    else:
        assert BagReader(write(tmp_path / "x.bag", [b"a"]))[:] == [b"a"]


@pytest.mark.parametrize("supported", [True, False])
def test_macos_syncs_past_the_disks_cache(tmp_path, monkeypatch, supported):
    synced = set()

    def note(descriptor, command=51):
        assert command == 51
        synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", note if supported else failing(errno.ENOTSUP))
    if not supported:
        monkeypatch.setattr(os, "fsync", note)
    with BagWriter(tmp_path / "x.bag") as writer:
        writer.append(b"a")
        writer.flush(sync=True)
        assert synced == {path.stat().st_ino for path in [tmp_path, *tmp_path.iterdir()]}


@linux
@pytest.mark.parametrize("state", ["sealed", "stray index", "ahead", "half unsealed"])
def test_windows_neither_replaces_nor_removes_an_open_file(tmp_path, write, monkeypatch, state):
    path = write(tmp_path / "x.bag", [b"a"], version=None if state == "ahead" else 2)
    if state == "ahead":
        get_ahead(path)
    elif state != "sealed":
        (tmp_path / "x.idx").write_bytes(path.read_bytes()[1:] * (state == "half unsealed"))

    def unless_open(real):
        def call(*paths):
            held = {os.path.realpath(link) for link in pathlib.Path("/proc/self/fd").iterdir()}
            if any(os.path.realpath(p) in held and not str(p).endswith(".lock") for p in paths):
                raise PermissionError(errno.EACCES, "Access is denied")
            real(*paths)

        return call

    for name in "replace", "unlink":
        monkeypatch.setattr(os, name, unless_open(getattr(os, name)))
    write(path, [b"b"], append=True, repair=True, version=2)
    assert BagReader(path)[:] == [b"a", b"b"]
