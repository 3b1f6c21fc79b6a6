"""A reader's options for decoding, with a codec that repeats an array's rows."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import granular
from granular import codecs, tools


def _decode(record, times=1):
    return np.repeat(np.frombuffer(record, np.uint8), times)


def _decode_part(record, index, times=1):
    return _decode(record, times)[index]


def _with_options(times=1):
    if times < 1:
        raise ValueError("times must be positive.")
    decode, part = partial(_decode, times=times), partial(_decode_part, times=times)
    return replace(ROWS, decode=decode, decode_part=part)


def _encode(value):
    return bytes(value)


ROWS = granular.Codec(
    "rows", encode=_encode, decode=_decode, decode_part=_decode_part, with_options=_with_options
)
TWICE = {"x": {"times": 2}}


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.setitem(codecs.installed_codecs().usable, "rows", ROWS)


def write(path, type_name="rows", values=([1, 2], [3]), **options):
    with granular.DatasetWriter(path, {"x": type_name, "n": "int"}, **options) as writer:
        writer.extend({"x": value, "n": n} for n, value in enumerate(values))
    return path


def test_options_apply_to_every_way_of_reading(tmp_path):
    opened = granular.open(write(tmp_path / "a"), options=TWICE)
    joined = granular.join(tmp_path / "a", opened)
    for reader in (opened, opened.copy(), joined, pickle.loads(pickle.dumps(joined))):
        assert reader.options == TWICE
        assert reader[0]["x"].tolist() == [1, 1, 2, 2]
        assert reader[0, {"x": slice(1, 3)}]["x"].tolist() == [1, 2]
        assert [row.tolist() for row in reader.take([1], ragged=["x"])["x"]] == [[3, 3]]
        assert reader.lengths([0, 1], "x").tolist() == [4, 2]
    assert granular.join(opened, tmp_path / "a").options == {}


@pytest.mark.parametrize("suffix", ["?", "[]", "?[]", "[]?", "+zstd", "+zstd?[]"])
def test_options_pass_through_suffixes(tmp_path, suffix):
    if "zstd" in suffix:
        pytest.importorskip("zstandard")
    write(tmp_path / "a", "rows" + suffix, [[[7]] if "[]" in suffix else [7]])
    assert np.ravel(granular.open(tmp_path / "a", options=TWICE)[0]["x"]).tolist() == [7, 7]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"y": {"times": 2}}, KeyError, "'y'"),
        ({"x": {"time": 2}}, ValueError, "key 'x'.*no option 'time'.*are: times"),
        ({"n": {"times": None}}, ValueError, "key 'n'.*It has none"),
        ({"x": {"times": 0}}, ValueError, "key 'x'.*positive"),
        ({"times": 2}, TypeError, "a dict for each key"),
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        granular.open(write(tmp_path / "a"), options=options)


def test_stored_defaults_yield_to_the_caller(tmp_path):
    path = write(tmp_path / "a", attrs={"decode_options": TWICE})

    def second(*decoders, **options):
        return list(granular.open(path, *decoders, options={"x": options})[1]["x"])

    assert second() == [3, 3]
    assert second(times=3) == [3, 3, 3]
    assert second(times=None) == second(None) == second(granular.decoders | {"rows": list}) == [3]
    assert second(granular.decoders | {"rows": lambda record, n=0: [n]}, n=5) == [5]
    with pytest.raises(ValueError, match="nothing is decoded"):
        second(None, times=2)


@pytest.mark.parametrize("stored", [False, True])
def test_copies_read_as_their_source_does(tmp_path, stored):
    write(tmp_path / "a", attrs={"decode_options": TWICE if stored else {}})
    reader = granular.open(tmp_path / "a", options=None if stored else TWICE)
    tools.save(reader, tmp_path / "saved")
    tools.export(reader, tmp_path / "a.parquet")
    tools.import_data(tmp_path / "a.parquet", tmp_path / "imported", workers=0)
    for name in ("saved", "imported"):
        copy = granular.open(tmp_path / name)
        assert copy.spec["x"] == ("rows" if stored else "array")
        assert [point["x"].tolist() for point in copy] == [[1, 1, 2, 2], [3, 3]]


def test_defaults_do_not_spread_to_other_records(tmp_path):
    reader = granular.open(write(tmp_path / "a", attrs={"decode_options": TWICE}))
    other = granular.open(write(tmp_path / "b"))
    tools.save(granular.sources.Concat([reader, other]), tmp_path / "both")
    assert granular.open(tmp_path / "both")[3]["x"].tolist() == [3]
    tools.save(reader, tmp_path / "retyped", spec={"x": "rows?"})
    assert granular.open(tmp_path / "retyped")[1]["x"].tolist() == [3, 3]


def test_an_arrow_stream_refuses_a_key_with_options(tmp_path):
    reader = granular.open(write(tmp_path / "a"), options=TWICE)
    assert reader.arrow(["n"]).schema.names == ["n"]
    with pytest.raises(TypeError, match="options"):
        reader.arrow()


def test_a_plan_does_not_resume_under_other_options(tmp_path):
    def loader(options):
        reader = granular.open(tmp_path / "a", options=options)
        return granular.Loader(reader, 1, ragged=["x"], plan=granular.Bucket("x"))

    write(tmp_path / "a")
    state = loader(TWICE).save()
    loader(TWICE).load(state)
    with pytest.raises(ValueError, match="different order"):
        loader(None).load(state)
