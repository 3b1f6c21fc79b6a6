import importlib
import json
import os
import shutil
import tracemalloc
import warnings

import numpy as np
import pytest

import granular
from granular import tools
from granular_cli import main

FORMS = [(sharded, layout) for sharded in (False, True) for layout in ("columns", "refs")]


def make(path, sharded, layout, length=5, size=3, **options):
    spec = {"a": "int", "c": "utf8" + "[]" * (layout == "refs")}
    rows = [{"a": 200 * i, "c": f"{i}".zfill(size)} for i in range(length)]
    if layout == "refs":
        rows = [{**row, "c": [row["c"]] * (i % 3)} for i, row in enumerate(rows)]
    if sharded:
        writer = granular.ShardedDatasetWriter(path, spec, shardlen=-(-length // 2), **options)
    else:
        writer = granular.DatasetWriter(path, spec, **options)
    with writer:
        writer.extend(rows)
    return rows


def damage(path, places, masks):
    """Damage each file in turn: flip a byte or cut it at some places, and delete it."""
    for file in sorted(file for file in path.rglob("*") if file.is_file()):
        data = file.read_bytes()
        for at in places(len(data)):
            for mask in masks:
                file.write_bytes(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :])
                yield file, f"flip {at} {mask}"
            file.write_bytes(data[:at])
            yield file, f"cut {at}"
        file.unlink()
        yield file, "delete"
        file.write_bytes(data)


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x40
    file.write_bytes(data)


def spoiled(report):
    return sorted({index for each in report.damage for index in each.indices})


def sweep(tmp_path, sharded, layout, places, masks, copy_every):
    rows, copy = make(tmp_path / "d", sharded, layout), tmp_path / "copy"
    for number, case in enumerate(damage(tmp_path / "d", places, masks)):
        copying = number % copy_every == 0
        report = tools.verify(tmp_path / "d", copy_to=copy if copying else None)
        if report.ok:
            with warnings.catch_warnings(action="error"), granular.open(tmp_path / "d") as reader:
                assert list(reader) == rows, case
        assert report.damaged == len(spoiled(report)), case
        if report.copied and not report.undecoded and case[0].name != "spec.json":
            with granular.open(copy) as reader:
                kept = [row for i, row in enumerate(rows) if i not in spoiled(report)]
                assert list(reader) == kept, case
        shutil.rmtree(copy, ignore_errors=True)


@pytest.mark.parametrize(("sharded", "layout"), FORMS)
def test_any_damage_is_reported_or_harmless(tmp_path, sharded, layout):
    # A shard's bags are as a plain dataset's, so one place in each of its files will do.
    parts = 1 if sharded else 3
    sweep(tmp_path, sharded, layout, lambda n: range(n // 2 * sharded, n, n // parts + 1), [2], 8)


@pytest.mark.parametrize(("sharded", "layout"), FORMS)
def test_without_checksums_cuts_and_deletions_still_show(tmp_path, sharded, layout):
    make(tmp_path, sharded, layout, checksums=False)
    report = tools.verify(tmp_path)
    assert report.ok and any("has no checksums" in note for note in report.notes)
    for case in damage(tmp_path, lambda size: range(0, size, 16), []):
        assert tools.verify(tmp_path).damage, case


@pytest.mark.parametrize(("sharded", "layout"), FORMS)
def test_it_lists_exactly_the_datapoints_that_a_reader_refuses(tmp_path, sharded, layout):
    rows = make(tmp_path / "d", sharded, layout, length=1400, size=40)
    folder = tmp_path / "d" / ("000001" if sharded else "")
    flip(folder / "c.bag", 5000)
    flip(folder / "c.bag", 20000)
    flip(folder / ("refs.bag" if layout == "refs" else "a.idx"), 4500)
    refused = []
    with granular.open(tmp_path / "d") as reader:
        for index in range(len(reader)):
            try:
                reader[index]
            except granular.CorruptBagError:
                refused.append(index)
    report = tools.verify(tmp_path / "d", copy_to=tmp_path / "copy")
    assert spoiled(report) == refused and 0 < len(refused) < len(rows)
    found = {(each.key, each.shard, each.file) for each in report.damage}
    assert ("c", 1 if sharded else None, str(folder / "c.bag")) in found
    assert list(granular.open(tmp_path / "copy")) == [
        row for index, row in enumerate(rows) if index not in refused
    ]
    assert tools.verify(tmp_path / "copy").ok


def test_a_lost_shard_keeps_the_indices_of_later_ones(tmp_path):
    with granular.ShardedDatasetWriter(tmp_path / "d", {"n": "int"}, shardlen=2) as writer:
        writer.extend({"n": n} for n in range(10))
    shutil.rmtree(tmp_path / "d/000001")
    shutil.rmtree(tmp_path / "d/000004")
    (tmp_path / "d/000002/spec.json").unlink()
    (tmp_path / "d/000003/n.idx").unlink()
    report = tools.verify(tmp_path / "d", copy_to=tmp_path / "copy")
    assert spoiled(report) == [2, 3, 6, 7, 8, 9]
    assert [each.shard for each in report.damage] == [1, 2, 3, 4]
    assert granular.open(tmp_path / "copy")[:]["n"] == [0, 1, 4, 5]
    shutil.rmtree(tmp_path / "d/000000")
    assert [each.shard for each in tools.verify(tmp_path / "d").damage][:2] == [0, 1]


def test_shards_that_were_swapped_or_have_another_spec(tmp_path):
    with granular.ShardedDatasetWriter(tmp_path / "d", {"n": "i64"}, shardlen=1) as writer:
        writer.extend({"n": n} for n in range(4))
    for old, new in ("000001", "x"), ("000002", "000001"), ("x", "000002"):
        (tmp_path / "d" / old).rename(tmp_path / "d" / new)
    (tmp_path / "d/000000/spec.json").write_text('{"n": "float"}')
    report = tools.verify(tmp_path / "d")
    assert [each.shard for each in report.damage] == [0, 1, 2] and spoiled(report) == [1, 2]


def test_a_key_that_the_spec_has_lost(tmp_path):
    make(tmp_path, False, "columns")
    (tmp_path / "spec.json").write_text('{"c": "int", "c": "utf8"}')
    assert "was written with" in tools.verify(tmp_path).damage[0].reason
    (tmp_path / "manifest.json").unlink()
    assert "no key for the file a.bag" in tools.verify(tmp_path).damage[0].reason


def test_values_that_do_not_decode(tmp_path, capsys):
    with granular.DatasetWriter(tmp_path / "d", {"t": "utf8"}, None) as writer:
        writer.extend({"t": text} for text in [b"a", b"\xff", b"b", b"\xff", b"\xfe"])
    assert main(["verify", str(tmp_path / "d"), "--copy-to", str(tmp_path / "copy")]) == 1
    out, err = capsys.readouterr()
    assert "index 1, key 't': Record 1 of" in out and "indices 3 to 4, key 't'" in out
    assert "3 of its 5" in err and err.count("\n") == 1
    assert granular.open(tmp_path / "copy")[:]["t"] == ["a", "b"]
    assert main(["verify", str(tmp_path / "d"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["damage"][1]["indices"] == {"start": 3, "stop": 5}
    assert main(["verify", str(tmp_path / "d"), "--no-decode"]) == 0


def test_a_type_with_no_codec_is_not_called_sound(tmp_path, capsys):
    with granular.DatasetWriter(tmp_path, {"x": "mine"}, None) as writer:
        writer.append({"x": b"1"})
    assert main(["verify", str(tmp_path)]) == 1
    assert "--no-decode" in capsys.readouterr().err
    assert tools.verify(tmp_path, decoders={"mine": int}).ok


@pytest.mark.parametrize("layout", ["columns", "refs"])
def test_an_open_writer_is_no_damage(tmp_path, layout):
    with granular.DatasetWriter(tmp_path, {"a": "int", "b": "int"}, layout=layout) as writer:
        writer.append({"a": 1, "b": 2})
        report = tools.verify(tmp_path)
    assert report.ok and report.length == 1 and "A writer is at work" in report.notes[0]


def test_the_copy_needs_a_new_folder_and_appears_whole(tmp_path):
    make(tmp_path / "d", True, "refs")
    make(tmp_path / "taken", False, "columns")
    with pytest.raises(FileExistsError):
        tools.verify(tmp_path / "d", copy_to=tmp_path / "taken")
    with pytest.raises(ValueError, match="inside the dataset"):
        tools.verify(tmp_path / "d", copy_to=tmp_path / "d/copy")

    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tools.verify(tmp_path / "d", copy_to=tmp_path / "copy", progress=stop)
    assert sorted(os.listdir(tmp_path)) == ["d", "taken"]


def test_early_integers_keep_their_values_in_the_copy(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/spec.json").write_text('{"n": "int(1)"}')
    for name, record in ("n", bytes([200])), ("refs", b"\x91\x00"):
        table = np.array([0, len(record)], "<u8").tobytes()
        (tmp_path / f"d/{name}.bag").write_bytes(record + table)
    assert tools.verify(tmp_path / "d", copy_to=tmp_path / "copy").ok
    assert list(granular.open(tmp_path / "copy")) == [{"n": 200}]


@pytest.mark.parametrize("work", ["verify", "x.jsonl", "x.parquet"])
def test_memory_does_not_follow_the_dataset(tmp_path, monkeypatch, work):
    if work == "x.parquet":
        pytest.importorskip("pyarrow.parquet")
        importlib.import_module("pyarrow").array([b""])  # It imports pandas, if that is there.
        monkeypatch.setattr("granular.tools.exporting.parquet.GROUP_BYTES", 1 << 18)
    monkeypatch.setattr("granular.datasets.records.in_order.BUDGET", 1 << 18)
    monkeypatch.setattr("granular.interchange.batches.BATCH_BYTES", 1 << 18)
    with granular.DatasetWriter(tmp_path / "d", {"x": "bytes"}) as writer:
        writer.extend({"x": bytes(1 << 16)} for _ in range(256))
    tracemalloc.start()
    try:
        if work == "verify":
            assert tools.verify(tmp_path / "d").length == 256
        else:
            assert tools.export(tmp_path / "d", tmp_path / work) == 256
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_path_object(anywhere):
    rows = make(anywhere / "d", True, "refs")
    assert tools.verify(anywhere / "d", copy_to=anywhere / "copy").ok
    assert list(granular.open(anywhere / "copy")) == rows
