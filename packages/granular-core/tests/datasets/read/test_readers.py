"""Readers agree with a list of dicts, and take their options."""

import pickle
import random
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import granular
from granular import CorruptBagError, DatasetReader

COLUMNS = {"n": "int", "text": "utf8", "meta": "msgpack", "x": "array"}
SEQUENCES = {**COLUMNS, "words": "utf8[]", "ids": "int[]", "steps": "array[]"}
SPEC = {"n": "int"}


def numbers(*span):
    return [{"n": n} for n in range(*span)]


@pytest.mark.parametrize("spec", [COLUMNS, SEQUENCES], ids=["columns", "refs"])
@pytest.mark.parametrize("options", [{}, {"shardlen": 7}, {"shardsize": 900}], ids=str)
@pytest.mark.parametrize("count", [0, 1, 40])
def test_agrees_with_a_list_of_dicts(anywhere, write, make_datapoints, plain, spec, options, count):
    data = make_datapoints(spec, count)
    with granular.open(write(anywhere, spec, data, **options)) as reader:
        assert (len(reader), reader.spec) == (count, spec)
        assert plain(list(reader)) == plain(data)
        order = random.Random(0).choices(range(-count, count), k=count)
        lists = {key: [data[i][key] for i in order] for key in spec}
        assert plain(reader[order]) == plain(lists)
        assert plain(reader[3:99:2]) == plain({k: [d[k] for d in data[3:99:2]] for k in spec})
        columns = reader.take(order, ragged=["x"])
        columns.update(n=np.array(columns["n"]).tolist(), x=list(columns["x"]))
        assert plain(columns) == plain(lists)


def test_cached_keys_need_no_file(tmp_path, write):
    write(tmp_path, {"a": "int[]", "none": "int[]"}, [{"a": [1, 2], "none": []}])
    with pytest.raises(KeyError, match="no key 'b'"):
        DatasetReader(tmp_path, cache_keys=["b"])
    reader = DatasetReader(tmp_path, cache_keys=["a", "none", "refs"])
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert reader[0] == {"a": [1, 2], "none": []}


def test_parallel_decodes_keys_at_the_same_time(tmp_path, write):
    write(tmp_path, {"a": "bytes", "b": "bytes"}, [{"a": b"", "b": b""}])
    barrier = threading.Barrier(2, timeout=30)

    def decode(_):
        barrier.wait()
        return threading.current_thread().name[:4]

    with DatasetReader(tmp_path, {"bytes": decode}, parallel=True, pool_name="mine") as reader:
        assert reader[0] == {"a": "mine", "b": "mine"}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mine")]


def test_readers_pickle_and_copies_are_independent(anywhere, write, make_datapoints, plain):
    data = make_datapoints(SEQUENCES, 5)
    reader = granular.open(write(anywhere, SEQUENCES, data, shardlen=2), cache_keys=["text"])
    reader.copy().close()
    again = pickle.loads(pickle.dumps(reader.copy()))
    reader.close()
    assert plain(list(again)) == plain(data)
    with pytest.raises(ValueError, match="closed"):
        reader[0]


def test_a_reader_does_not_mix_old_data_with_a_rewrite(tmp_path, write):
    spec = {"x": "i64", "y": "i64"}
    reader = granular.open(write(tmp_path / "data", spec, [{"x": 0, "y": 0}]))
    assert reader[0, "x"] == {"x": 0}
    shutil.rmtree(tmp_path / "data")
    write(tmp_path / "data", spec, [{"x": 1, "y": 1}])
    with pytest.raises(CorruptBagError, match=r"y\.bag no longer starts with"):
        reader[0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_two_thousand_shards_with_few_open_files(tmp_path, write):
    source = write(tmp_path / "one", SPEC, numbers(2))
    for number in range(2000):
        shutil.copytree(source, tmp_path / "many" / f"{number:06}")
    script = """
import resource, sys, bagfile.read.arena, granular
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
for bagfile.read.arena.MAX_MAPPINGS in bagfile.read.arena.MAX_MAPPINGS, 0:
    reader = granular.open(sys.argv[1])
    print(reader.take(range(4000))["n"].tolist() == [0, 1] * 2000, reader[-1]["n"])
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "many"], text=True)
    assert output.split() == ["True", "1"] * 2
