"""Filtering, and saving views, against the views themselves."""

import io

import numpy as np
import pytest

import granular
from granular import sources, tools
from granular.sources import scanning

SPEC = {"n": "i64", "words": "utf8[]", "signal": "array", "note": "utf8?"}
ROWS = [
    {
        "n": n,
        "words": [*"abcde"[: n % 6]],
        "signal": np.arange(n % 6),
        "note": "x" * (n % 2) or None,
    }
    for n in range(20)
]


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "BATCH_BYTES", 800)
    with granular.ShardedDatasetWriter(tmp_path / "in", SPEC, shardlen=7, attrs={"a": 1}) as writer:
        writer.extend(ROWS)
    return granular.open(tmp_path / "in")


def change_in_place(row):
    row["signal"] += 1
    return row | {"n": row["n"] / 2, "new": "y"}


VIEWS = {
    "reader": lambda r: r,
    "join": lambda r: granular.join(r, r),
    "empty": lambda r: sources.Filter(r, lambda row: False),
    "shuffled": lambda r: sources.Epochs(sources.Concat([r, ROWS]), epochs=1),
    "select": lambda r: sources.Select(sources.Subset(r, [5, 0, 5]), ["words"]),
    "window": lambda r: sources.Window(r, ["words", "signal"], 2),
    "transform": lambda r: sources.Transform(r, change_in_place),
    "list": lambda r: ROWS,
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_saved_view_reads_as_the_view(tmp_path, reader, name):
    view = VIEWS[name](reader)
    assert tools.save(view, tmp_path / "out", shardlen=9) == len(view)
    saved = granular.open(tmp_path / "out")
    np.testing.assert_equal(list(saved), [view[index] for index in range(len(view))])
    assert saved.attrs == ({} if name == "list" else {"a": 1})
    if name in ("reader", "join", "empty", "window"):
        assert saved.spec == SPEC


@pytest.mark.parametrize("name", VIEWS)
def test_a_filter_is_a_list_comprehension(reader, name):
    view = VIEWS[name](reader)
    wanted = [view[i] for i in range(len(view)) if len(view[i]["words"]) > 1]
    for keys in None, "words":
        kept = sources.Filter(view, lambda row: len(row["words"]) > 1, keys)
        np.testing.assert_equal(list(kept), wanted)


def test_a_filter_reads_only_its_keys_and_names_a_failure(tmp_path, reader):
    blind = granular.open(tmp_path / "in", granular.decoders | {"array": lambda _: 1 / 0})
    assert len(sources.Filter(blind, lambda row: row["n"] < 3, keys="n")) == 3
    with pytest.raises(ZeroDivisionError, match="datapoint 13"):
        sources.Filter(reader, lambda row: 1 / (row["n"] - 13))
    with pytest.raises(TypeError, match="never ends"):
        sources.Filter(sources.Epochs(reader), bool)


def test_records_are_copied_without_decoding(tmp_path):
    with granular.DatasetWriter(tmp_path / "in", {"a": "mine"}, None) as writer:
        writer.append_batch({"a": [b"1", b"2"]})
    reader = granular.open(tmp_path / "in", {"mine": lambda _: 1 / 0})
    tools.save(sources.Subset(reader, [1]), tmp_path / "out")
    assert granular.open(tmp_path / "out", None)[:] == {"a": [b"2"]}
    with pytest.raises(FileExistsError, match="choose another path"):
        tools.save(reader, tmp_path / "in")


def test_a_jpeg_is_not_compressed_twice(tmp_path, monkeypatch):
    pytest.importorskip("granular_codecs")
    image, file = pytest.importorskip("PIL.Image"), io.BytesIO()
    image.fromarray(np.arange(192, dtype=np.uint8).reshape(8, 8, 3)).save(file, "JPEG", quality=30)
    with granular.DatasetWriter(tmp_path / "in", {"photo": "jpg", "n": "i64"}, None) as writer:
        writer.append_batch({"photo": [file.getvalue()] * 2, "n": [bytes(8), b"\1" * 8]})
    reader = granular.open(tmp_path / "in")
    tools.save(sources.Transform(reader, lambda row: row | {"n": 5}), tmp_path / "kept")
    assert granular.open(tmp_path / "kept", None)[1]["photo"] == file.getvalue()
    cut = sources.Transform(reader, lambda r: r | {"photo": r["photo"][: 4 if r["n"] else 8]})
    tools.save(cut, tmp_path / "cut")
    np.testing.assert_equal(list(granular.open(tmp_path / "cut")), list(cut))
    monkeypatch.setattr(scanning, "BATCH_BYTES", 1)
    with pytest.raises(ValueError, match="may lose detail"):
        tools.save(cut, tmp_path / "later")
    with pytest.raises(granular.UnfinishedError):
        granular.open(tmp_path / "later")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([1], "must be a dict"),
        ([{"a": 1}, {"b": 1}], "same keys"),
        ([{"a": 1}] * 1024 + [{"a": 1, "b": 1}], "same keys"),
        ([{"a": 1}] * 1024 + [{"a": 0.5}], "key 'a' as 'int'"),
        ([], "Pass spec="),
    ],
)
def test_what_cannot_be_saved(tmp_path, rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tools.save(rows, tmp_path / "out")
