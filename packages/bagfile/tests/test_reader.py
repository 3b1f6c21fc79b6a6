import copy
import gc
import os
import pickle
import random
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bagfile import BagReader, BagWriter, CorruptBagError, LimitError, limits
from bagfile.read import arena


@pytest.mark.parametrize("version", [None, 1, 2])
@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize(("count", "largest"), [(0, 0), (1, 0), (3, 0), (1500, 99), (9, 300_000)])
def test_reads_what_was_written(
    tmp_path, write, make_records, via, version, checksums, count, largest
):
    records = make_records(count, largest)
    write(via(tmp_path / "x.bag"), records, version=version, checksums=checksums)
    order = random.Random(0).choices(range(count), k=min(count, 200))
    with BagReader(via(tmp_path / "x.bag")) as reader:
        assert len(reader) == count
        assert reader[order] == [records[i] for i in order]
        assert [reader[i] for i in order] == [records[i] for i in order]
        assert list(reader) == records


def test_indices_behave_as_a_lists_do(tmp_path, write, make_records, via):
    records = make_records(7)
    reader = BagReader(via(write(tmp_path / "x.bag", records)))
    ends = [None, -9, -3, 0, 2, 7, 10**30]
    for span in (slice(a, b, c) for a in ends for b in ends for c in (None, 2, -1, -3)):
        assert reader[span] == records[span]
    for index in 0, -1, -7, np.int32(3), np.uint64(6), np.array(2), True:
        assert reader[index] == records[index]
    assert reader[range(5, 99)] == records[5:]
    assert reader[range(9, 2, -2)] == [records[5], records[3]]
    assert reader[np.array([6, -7, 6], np.int8)] == [records[6], records[0], records[6]]
    assert reader[[]] == []


@pytest.mark.parametrize("index", [3, -4, 2**70, [0, 3], [2**70], np.array([2**64 - 1], np.uint64)])
def test_an_index_out_of_range_names_the_length(tmp_path, write, index):
    with pytest.raises(IndexError, match="length 3"):
        BagReader(write(tmp_path / "x.bag", [b"a"] * 3))[index]


@pytest.mark.parametrize("index", [1.0, "a", None, [1.0], [True, False, True], [[0]]])
def test_other_indices_are_refused(tmp_path, write, index):
    with pytest.raises(TypeError, match="integer"):
        BagReader(write(tmp_path / "x.bag", [b"a"] * 3))[index]


def test_the_files_are_granulars_layouts(tmp_path, write):
    records, ends = [b"ab", b"", b"c"], struct.pack("<3Q", 2, 2, 3)
    assert write(tmp_path / "a.bag", records).read_bytes() == b"abc"
    assert (tmp_path / "a.idx").read_bytes() == ends
    assert write(tmp_path / "b.bag", records, version=2).read_bytes() == b"abc" + ends
    assert write(tmp_path / "c.bag", records, version=1).read_bytes() == b"abc" + bytes(8) + ends
    assert [BagReader(tmp_path / f"{name}.bag").size for name in "abc"] == [27, 27, 35]
    assert len(list(tmp_path.iterdir())) == 7


def test_the_caller_can_settle_an_empty_first_record(tmp_path):
    content = b"a" + struct.pack("<2Q", 0, 1)
    assert BagReader(content)[:] == [b"a"]
    assert BagReader(content, layout="tail")[:] == [b"", b"a"]
    with pytest.raises(ValueError, match="layout"):
        BagReader(content, layout="tale")


def test_the_keyword_arguments_of_both_of_granulars_releases(tmp_path):
    with BagWriter(tmp_path / "old.bag", version=2) as writer:
        writer.append(b"old")
    with BagWriter(bag_path=tmp_path / "new.bag", idx_path=tmp_path / "far" / "table") as writer:
        writer.append(b"new")
    assert BagReader(tmp_path / "old.bag", cache_index=False, cache_data=True)[:] == [b"old"]
    assert BagReader(bag_source=str(tmp_path / "old.bag"), single_file=True)[:] == [b"old"]
    assert BagReader(tmp_path / "new.bag", tmp_path / "far" / "table")[:] == [b"new"]
    assert BagReader(b"new", (tmp_path / "far" / "table").read_bytes())[:] == [b"new"]


def test_a_stray_empty_index_does_not_hide_a_sealed_bag(tmp_path, write):
    for checksums in True, False:
        path = write(tmp_path / f"{checksums}.bag", [b"a", b"b"], version=2, checksums=checksums)
        path.with_suffix(".idx").touch()
        assert BagReader(path)[:] == [b"a", b"b"]


def test_cached_data_needs_no_file(tmp_path, write, make_records, via):
    records = make_records(50)
    reader = BagReader(via(write(tmp_path / "x.bag", records)), cache_data=True)
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert reader[:] == records


@pytest.mark.parametrize("cache_index", [True, False])
def test_a_range_is_one_read(tmp_path, write, make_records, own_path, cache_index):
    records = make_records(2000)
    path = own_path(write(tmp_path / "x.bag", records))
    reader = BagReader(path, cache_index=cache_index)
    reader[0]
    path.log.clear()
    assert reader[300:1700] == records[300:1700]
    assert path.log.count("x.bag") == 1
    assert (path.log == ["x.bag"]) == cache_index


def test_a_path_object_over_real_files_is_mapped(tmp_path, write):
    opened = []

    class Logging(type(tmp_path)):
        def open(self, *args):
            opened.append(self.name)
            return super().open(*args)

    reader = BagReader(write(Logging(tmp_path / "x.bag"), [b"a", b"b"]))
    assert "x.idx" in opened
    opened.clear()
    assert (reader[:], opened) == ([b"a", b"b"], [])


def test_copies_are_independent_and_see_the_same_records(tmp_path, write):
    reader = BagReader(write(tmp_path / "x.bag", [b"a", b"b"], version=2), cache_data=True)
    reader.copy().close()
    write(tmp_path / "x.bag", [b"c"], append=True)
    twice = pickle.loads(pickle.dumps(copy.deepcopy(reader)))
    taken = reader.take([1])
    reader.close()
    gc.collect()
    assert (twice[:], taken.tolist(), reader.closed) == ([b"a", b"b"], [b"b"], True)
    with pytest.raises(ValueError, match="closed"):
        reader[1]


def test_a_copy_notices_that_the_bag_was_replaced(tmp_path, write):
    state = pickle.dumps(BagReader(write(tmp_path / "x.bag", [b"a", b"b"], version=2)))
    (tmp_path / "x.bag").unlink()
    write(tmp_path / "x.bag", [b"x", b"y", b"z"], version=2)
    with pytest.raises(CorruptBagError, match="replaced"):
        pickle.loads(state)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forks_share_a_reader(tmp_path, write, make_records, via):
    records = make_records(5000, 200)
    reader = BagReader(via(write(tmp_path / "x.bag", records)))

    def agrees(seed):
        return all(reader[i] == records[i] for i in random.Random(seed).sample(range(5000), 400))

    assert reader[0] == records[0]
    children = []
    for seed in range(4):
        if not (pid := os.fork()):
            try:
                os._exit(not agrees(seed))
            finally:
                os._exit(2)
        children.append(pid)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(4, 8)))
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4


def test_past_the_limit_on_mappings_bags_are_still_read(tmp_path, write, monkeypatch):
    monkeypatch.setattr(arena, "MAX_MAPPINGS", 0)
    reader = BagReader(write(tmp_path / "x.bag", [b"a", b"b"], version=2))
    write(tmp_path / "x.bag", [b"c"], append=True)
    assert (reader[1], reader[:]) == (b"b", [b"a", b"b"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
def test_a_huge_bag_opens_without_reading_its_table(tmp_path):
    count = 100_000_000
    (tmp_path / "x.bag").write_bytes(b"last")
    with (tmp_path / "x.idx").open("wb") as index:
        index.seek(8 * (count - 1))
        index.write(struct.pack("<Q", 4))
    script = """
import re, sys, bagfile
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
reader = bagfile.BagReader(sys.argv[1])
print(len(reader), reader[-1].decode(), len(reader[5]), peak() - before < 20_000)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "x.bag"], text=True)
    assert output.split() == [str(count), "last", "0", "True"]


def test_a_missing_file_and_a_url_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.bag"):
        BagReader(tmp_path / "none.bag")
    with pytest.raises(ValueError, match="own:// is not a local path"):
        BagReader("own://bucket/x.bag")


@pytest.mark.parametrize("version", [None, 2])
@pytest.mark.parametrize("widths", [(8,), (137,), (137, 0), (5, 11)])
def test_large_batches_of_even_and_uneven_records(tmp_path, write, version, widths):
    rng = random.Random(0)
    records = [b"odd"] * (len(widths) - 1) + [rng.randbytes(rng.choice(widths)) for _ in range(999)]
    reader = BagReader(write(tmp_path / "x.bag", records, version=version))
    order = [index for index in rng.choices(range(999), k=2000) if len(records[index]) == widths[0]]
    taken = reader.take(order)
    assert taken.tolist() == [records[index] for index in order]
    assert taken.words().view("u1").reshape(-1, 8)[:, :5].tobytes() == taken.head(5).tobytes()
    assert reader[:] == records


def test_a_bag_does_not_take_anothers_index(tmp_path, write):
    write(tmp_path / "d.train", [b"1234"] * 3, version=2, checksums=False)
    write(tmp_path / "d.test", [b"a", b"bb"])
    with pytest.raises(FileExistsError, match="another bag's"):
        BagWriter(tmp_path / "d.train", append=True)
    assert BagReader(tmp_path / "d.train")[:] == [b"1234"] * 3
    assert BagReader(tmp_path / "d.test")[:] == [b"a", b"bb"]


def test_the_limit_on_a_records_size(tmp_path, write, via, monkeypatch):
    path = write(tmp_path / "x.bag", [b"a", bytes(300_000)])
    monkeypatch.setenv("GRANULAR_MAX_RECORD_BYTES", "299999")
    with pytest.raises(LimitError, match=r"x\.bag: 300,000 .* granular\.limits\.record_bytes"):
        BagReader(via(path))[1]
    with pytest.raises(LimitError):
        write(path, [bytes(300_000)], append=True)
    limits.record_bytes = 300_000
    assert BagReader(via(path))[:] == [b"a", bytes(300_000)]
