"""Types that end in `?` keep None, wherever values are read."""

import numpy as np
import pytest

import granular
from granular import sources
from granular.codecs import find_decoder, find_encoder
from granular.testing import check_codec

COLUMNS = {
    "int?": [3, 0, None, -(2**70)],
    "float?": [None, 0.5, 1.0, None],
    "bool?": [True, False, None, True],
    "utf8?": ["", None, "a", "\0"],
    "utf8+zstd?": ["", None, "a", "b"],
    "utf8?+zstd": ["", None, "a", "b"],
    "msgpack?": [{"a": 1}, None, {"b": 2}, []],
    "int?[]": [[1, 2], [None], [], [None, 3]],
    "utf8[]?": [["a", ""], None, [], ["b"]],
    "int?[]?": [[1, None], None, [], [2]],
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_none_stays_none(tmp_path, kind):
    if "zstd" in kind:
        pytest.importorskip("zstandard")
    values = COLUMNS[kind]
    with granular.DatasetWriter(tmp_path, {"x": kind}) as writer:
        writer.extend({"x": value} for value in values)
    reader = granular.open(tmp_path)
    assert [row["x"] for row in reader] == reader[:]["x"] == values
    assert reader.take([0, 1, 2, 3])["x"] == values
    assert reader.take([0])["x"] == values[:1]
    for source in reader, sources.Transform(reader, lambda row: row):
        batches = [batch["x"] for batch in granular.Loader(source, 2, executor="inline")]
        assert batches == [values[:2], values[2:]]


def test_optional_arrays_can_be_sliced(tmp_path):
    with granular.DatasetWriter(tmp_path, {"x": "array?"}) as writer:
        writer.extend([{"x": np.arange(5)}, {"x": None}])
    reader = granular.open(tmp_path)
    assert reader[0, {"x": slice(1, 3)}]["x"].tolist() == [1, 2]
    assert reader[1, {"x": slice(1, 3)}]["x"] is None
    [batch] = granular.Loader(reader, 2, executor="inline")
    assert batch["x"][0].tolist() == [0, 1, 2, 3, 4]
    assert batch["x"][1] is None


def test_records():
    codec = find_encoder("utf8?", granular.encoders)
    assert [codec.encode(value) for value in (None, "", "a")] == [b"\0", b"\1", b"\1a"]
    check_codec(codec, [None, "", "a"])
    for record in b"", b"\2", b"\0a":
        with pytest.raises(ValueError, match="optional type"):
            find_decoder("utf8?", granular.decoders).decode(record)


@pytest.mark.parametrize("value", ["ab", {"a": "b"}, 1])
def test_an_optional_sequence_refuses_what_is_no_sequence(value):
    with pytest.raises(TypeError, match="Expected a sequence"):
        find_encoder("utf8[]?", granular.encoders).encode(value)
