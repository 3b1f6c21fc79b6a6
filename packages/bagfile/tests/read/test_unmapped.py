"""Bags that cannot be mapped, or not safely, on imitated file systems."""

import ctypes
import errno
import mmap
import os
import pathlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bagfile import BagReader, CorruptBagError
from bagfile.lowlevel import Bag, BagFiles, open_bags
from bagfile.read import arena, paged
from bagfile.storage import filesystem

pytest.importorskip("fcntl")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def mapped(folder):
    return pathlib.Path("/proc/self/maps").read_text().count(str(folder))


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
