"""File systems and systems that differ from a local disk under Linux, imitated."""

import ctypes
import errno
import mmap
import os
import pathlib
import random
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bagfile import BagLockedError, BagReader, BagWriter, CorruptBagError
from bagfile.lowlevel import Bag, BagFiles, open_bags
from bagfile.read import arena, paged
from bagfile.storage import filesystem, storage_of, write_file

fcntl = pytest.importorskip("fcntl")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def mapped(folder):
    return pathlib.Path("/proc/self/maps").read_text().count(str(folder))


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


@pytest.fixture
def shards(tmp_path, write, make_records):
    """Bags of many sizes and both layouts, with their records."""
    records = [make_records(count, 60, count) for count in (0, 1, 40, 700, 9000, 9001, 5000, 3)]
    paths = [
        write(tmp_path / f"{number}.bag", each, version=[None, 2][number % 2])
        for number, each in enumerate(records)
    ]
    return [Bag.measure(BagFiles.beside(path)) for path in paths], records


def agree(opened, records, seed=0):
    rng = random.Random(seed)
    places = [(bag, row) for bag, each in enumerate(records) for row in range(len(each))]
    batches = [rng.sample(places, size) for size in (1, 5, 300, 40)]
    taken = [opened.take(*np.array(batch).T.copy()) for batch in batches]
    return all(
        found.tolist() == [records[bag][row] for bag, row in batch]
        and opened.read(*batch[0]) == records[batch[0][0]][batch[0][1]]
        for found, batch in zip(taken, batches, strict=True)
    )


@linux
@pytest.mark.parametrize("refused", [mmap.MAP_SHARED, mmap.MAP_SHARED | mmap.MAP_PRIVATE])
def test_a_file_system_that_refuses_mappings(tmp_path, shards, monkeypatch, refused):
    real = arena._libc.mmap

    def refusing(address, size, access, flags, descriptor, offset):
        if descriptor >= 0 and flags & refused:
            ctypes.set_errno(errno.ENODEV)
            return -1
        return real(address, size, access, flags, descriptor, offset)

    monkeypatch.setattr(arena._libc, "mmap", refusing)
    bags, records = shards
    assert agree(open_bags(bags, True, False), records)
    assert list(BagReader(tmp_path / "4.bag")) == records[4]


@pytest.fixture
def nfs(tmp_path, tmp_path_factory, monkeypatch):
    device, mounts = tmp_path.stat().st_dev, tmp_path_factory.mktemp("proc") / "mountinfo"
    mounts.write_text(
        f"30 1 {os.major(device)}:{os.minor(device)} / /data rw shared:1 - nfs4 server:/data rw\n"
    )
    monkeypatch.setattr(filesystem, "MOUNTS", mounts)
    filesystem._is_nfs.cache_clear()
    yield
    filesystem._is_nfs.cache_clear()


@linux
@pytest.mark.usefixtures("nfs")
def test_on_nfs_a_reader_outlives_a_replaced_file(tmp_path, write, make_records, monkeypatch):
    records = make_records(20_000)
    path = write(tmp_path / "x.bag", records, version=2)
    reader = BagReader(path)
    assert reader[5] == records[5] and not mapped(tmp_path)
    write(path, [b"new"], append=True)
    real = os.pread
    monkeypatch.setattr(
        os, "pread", lambda at, *rest: (real if os.fstat(at).st_nlink else failing(116))(at, *rest)
    )
    assert reader[:] == records
    path.chmod(0o444)
    reader = BagReader(path)
    assert reader[-1] == b"new" and mapped(tmp_path)


@linux
@pytest.mark.parametrize("copied", [1 << 30, 100_000])
@pytest.mark.parametrize("idle", [2, 24])
@pytest.mark.parametrize("spare", [2, 8])
def test_more_bags_than_mappings(tmp_path, shards, monkeypatch, copied, spare, idle):
    monkeypatch.setattr(paged, "MAX_IDLE_BAGS", idle)
    monkeypatch.setattr(arena, "_budget", arena._Budget())
    monkeypatch.setattr(arena, "MAX_MAPPINGS", spare)
    monkeypatch.setattr(arena, "_HUGE_PAGE", 1 << 30)
    monkeypatch.setattr(paged, "MAX_COPIED", copied)
    bags, records = shards
    opened = open_bags(bags, True, False)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda seed: agree(opened, records, seed), range(3)))
    assert mapped(tmp_path) <= spare // 2
    assert opened.take(5, np.arange(9001).repeat(2)).tolist()[::2] == records[5]
    if copied == 1 << 30:  # What has been read needs no file any more, and so is as fast as ever.
        monkeypatch.setattr(os, "pread", failing(errno.EIO))
        assert agree(opened, records, 0)
    else:
        assert opened._copied.own < 2 * copied


@linux
@pytest.mark.usefixtures("nfs")
@pytest.mark.parametrize("copied", [1 << 30, 0])
def test_parts_that_are_not_mapped_are_checked(tmp_path, write, monkeypatch, copied):
    monkeypatch.setattr(paged, "MAX_COPIED", copied)
    path = write(tmp_path / "x.bag", [b"a" * 4096] * 40)
    with path.open("r+b") as file:
        file.seek(20 * 4096)
        file.write(b"b")
    reader = BagReader(path)
    with pytest.raises(CorruptBagError, match="record 20"):
        reader[20]
    assert reader[[19, 21, 39]] == [b"a" * 4096] * 3


@linux
@pytest.mark.usefixtures("nfs")
def test_a_bag_that_is_not_mapped_may_grow_but_not_change(tmp_path, write, monkeypatch):
    monkeypatch.setattr(paged, "MAX_COPIED", 0)
    monkeypatch.setattr(paged, "MAX_IDLE_BAGS", 0)
    options = {"version": 2, "checksums": False}
    path = write(tmp_path / "x.bag", [b"a" * 9] * 9000, **options)
    grown, changed = BagReader(path), BagReader(path)
    write(path, [b"b"], append=True, **options)
    assert grown[:] == [b"a" * 9] * 9000
    path.unlink()
    write(path, [b"c" * 9] * 9000, **options)
    with pytest.raises(CorruptBagError, match="no longer"):
        changed[:]


def test_more_bags_than_mappings_can_be_cached(shards, monkeypatch):
    monkeypatch.setattr(arena, "_budget", arena._Budget())
    monkeypatch.setattr(arena, "MAX_MAPPINGS", 4)
    bags, records = shards
    assert agree(open_bags(bags, True, True), records)
