"""A loss of power keeps what was synced, and gives nothing that was not written."""

import os
import pathlib
import pickle
import random

import pytest

from bagfile import BagReader, BagWriter, CorruptBagError
from bagfile.write import group


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".tmp"}


def restore(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder / "x.bag"


def after_power_loss(versions, rng):
    """Give a file the size of any version since its sync, and each sector the bytes of any."""
    size, usual = len(rng.choice(versions)), rng.choice([versions[0], versions[-1]])
    share = rng.choice([0, 0.05, 0.5])
    sectors = (
        (rng.choice(versions) if rng.random() < share else usual)[at : at + 512].ljust(512, b"\0")
        for at in range(0, size, 512)
    )
    return b"".join(sectors)[:size]


class Disk:
    """Keeps each file's versions since it was last synced, and tries losses before each change."""

    def __init__(self, folder, monkeypatch, rng):
        self.versions, self.losses, self.synced = {}, [], 0
        write, sync = os.pwrite, os.fsync

        def look():
            files = {}
            for name, content in contents(folder).items():
                versions = self.versions.setdefault((folder / name).stat().st_ino, [b""])
                versions.append(content)
                files[name] = after_power_loss(versions, rng)
                if name.endswith(
                    ".lock"
                ):  # Its size was set by truncating, which is not reordered.
                    files[name] = bytes(len(content))
            if rng.random() < 0.15 and "x.bag" in files:
                self.losses.append((files, self.synced))

        def pwrite(*args):
            look()
            return write(*args)

        def fsync(descriptor):
            look()
            sync(descriptor)
            if (path := pathlib.Path(f"/proc/self/fd/{descriptor}")).is_file():
                self.versions[path.stat().st_ino] = [path.read_bytes()]

        monkeypatch.setattr(os, "pwrite", pwrite)
        monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")
@pytest.mark.parametrize("version", [None, 2])
@pytest.mark.parametrize("largest", [9, 300, 6000])
def test_a_loss_at_any_moment(tmp_path, write, version, largest):
    rng = random.Random(largest)
    count = 4000 if largest < 10 else 150
    records = [rng.randbytes(rng.randint(1, largest)).replace(b"\0", b"1") for _ in range(count)]
    (tmp_path / "live").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        disk = Disk(tmp_path / "live", patch, rng)
        for stop in count // 2, count:
            with BagWriter(tmp_path / "live" / "x.bag", version=version, append=True) as writer:
                for record in records[len(writer) : stop]:
                    writer.append(record, flush=rng.random() < 100 / count)
                    if rng.random() < 6 / count:
                        writer.flush(sync=True)
                        disk.synced = len(writer)
            disk.synced = stop
    assert len(disk.losses) > 30
    for number, (files, synced) in enumerate(disk.losses):
        path = restore(tmp_path / str(number), files)
        left = pickle.loads(pickle.dumps(BagReader(path, strict=False)))[:]
        assert len(left) >= synced and left == records[: len(left)]
        write(path, [b"new"], append=True, repair=True)
        assert BagReader(path)[:] == [*left, b"new"]


def crashed(tmp_path, synced, later):
    """Return a bag's files at a sync, and after some more flushes."""
    with BagWriter(tmp_path / "live" / "x.bag") as writer:
        for record in synced:
            writer.append(record)
        writer.flush(sync=True)
        before = contents(tmp_path / "live")
        for record in later:
            writer.append(record)
        return before, contents(tmp_path / "live")


@pytest.mark.parametrize("name", ["x.bag", "x.idx", "x.bag.sum"])
def test_only_repair_drops_records_that_were_flushed(tmp_path, write, via, name):
    before, files = crashed(tmp_path, [b"synced"] * 3, [b"later" * 500] * 9)
    files[name] = files[name][: len(before[name])].ljust(len(files[name]), b"\0")
    path = restore(tmp_path / "after", files)
    assert BagReader(via(path), strict=False)[:] == [b"synced"] * 3
    with pytest.raises(CorruptBagError, match="repair=True"):
        BagWriter(path, append=True)
    assert contents(path.parent) == files
    assert BagReader(write(path, [], append=True, repair=True))[:] == [b"synced"] * 3


def test_zeros_that_no_slot_covers_are_not_taken_for_records(tmp_path, write):
    before, files = crashed(tmp_path, [b"synced"], [b"later"] * 2)
    files |= {"x.bag": b"synced" + bytes(10), "x.bag.sum": before["x.bag.sum"]}
    path = restore(tmp_path / "after", files)
    assert BagReader(path)[:] == [b"synced"]
    assert BagReader(write(path, [b"new"], append=True))[:] == [b"synced", b"new"]


def test_flushed_zeros_are_records(tmp_path, write):
    later = [bytes(5000), bytes(8)]
    path = restore(tmp_path / "after", crashed(tmp_path, [], later)[1])
    assert BagReader(path, strict=False)[:] == later
    assert BagReader(write(path, [], append=True))[:] == later


def test_a_flipped_bit_does_not_cost_the_records_after_it(tmp_path, write):
    files = crashed(tmp_path, [], [b"a" * 4096] * 9)[1]
    files["x.bag"] = b"a" * 9000 + b"c" + files["x.bag"][9001:]
    reader = BagReader(write(restore(tmp_path / "after", files), [], append=True, repair=True))
    assert reader[3:] == [b"a" * 4096] * 6
    with pytest.raises(CorruptBagError, match="record 2"):
        reader[2]


def test_a_long_write_syncs_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(group, "SYNC_BYTES", 1000)
    files = crashed(tmp_path, [], [b"a" * 100] * 15)[1]
    files["x.bag"] = b"a" * 1400 + bytes(100)
    assert BagReader(restore(tmp_path / "after", files), strict=False)[:] == [b"a" * 100] * 10
