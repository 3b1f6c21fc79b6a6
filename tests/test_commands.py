"""The command's page, and exports as other tools read them."""

import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import granular
from granular import tools
from granular_cli import main


def test_the_commands_on_the_page_print_what_it_shows(blocks, tmp_path, monkeypatch, capsys):
    (rows,) = blocks("docs/command-line.md", "jsonl")
    transcript = "".join(blocks("docs/command-line.md", "console"))
    monkeypatch.chdir(tmp_path)
    Path("reviews.jsonl").write_text(rows)
    commands = re.findall(r"^\$ (.*)\n((?:[^$\n].*\n|\n)*)", transcript, re.MULTILINE)
    assert len(commands) > 8
    for line, shown in commands:
        program, *words = shlex.split(line)
        if program == "rm":
            Path(*words).unlink()
            continue
        status = main(words)
        printed = "".join(capsys.readouterr()).replace(str(Path.cwd()), "/data")
        assert status == ("granular: " in shown), printed
        assert not shown or printed == shown


ROWS = [
    {
        "id": "007",
        "big": 2**70 * i,
        "score": [0.1, None, -2.5][i],
        "tokens": [[1, 2], [], [3]][i],
        "grid": [[[1.5, 2.5]], None, [[0.5, 1.5], [2.5, 3.5]]][i],
        "holes": [[1, None], [2], []][i],
        "words": [["é", "\n"], None, []][i],
        "Sepal Length": {"a": [i], "b": {"c": None if i else "x"}},
        "turns": [{"role": "user", "ok": True}] * i,
    }
    for i in range(3)
]


def test_json_lines_come_back_from_both_formats(tmp_path):
    pq = pytest.importorskip("pyarrow.parquet")
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    tools.import_data(tmp_path / "in.jsonl", tmp_path / "d", workers=0)
    for name in "out.jsonl", "out.parquet":
        tools.export(tmp_path / "d", tmp_path / name, keys=ROWS[0])
    lines = (tmp_path / "out.jsonl").read_text("utf-8").splitlines()
    assert repr(list(map(json.loads, lines))) == repr(ROWS)
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == ROWS


def test_parquet_comes_back(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {key: [row[key] for row in ROWS] for key in ROWS[0] if key != "big"}
    columns["small"] = pa.array([[1], None, [2, 3]], pa.list_(pa.uint8()))
    columns["pairs"] = pa.array([[[1, 2]], [], [[3, 4]]], pa.list_(pa.list_(pa.float32(), 2)))
    columns["blob"] = [b"\xff", None, b""]
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=1)
    tools.import_data(tmp_path / "in.parquet", tmp_path / "d", workers=0)
    tools.export(tmp_path / "d", tmp_path / "out.parquet")
    back = pq.read_table(tmp_path / "out.parquet")
    assert back.to_pylist() == table.to_pylist()
    assert all(back[key].type == table[key].type for key in ("small", "pairs"))


def test_hugging_face_loads_media_with_its_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    png = granular.encoders["png"](pixels)
    wav = granular.encoders["wav"]({"samples": np.arange(80, dtype=np.int16), "rate": 8000})
    clip = granular.encoders["mp4"](np.zeros((2, 16, 16, 3), np.uint8))
    spec = {"photo": "image?", "frames": "png[]", "sound": "wav", "clip": "mp4", "n": "int"}
    with granular.DatasetWriter(tmp_path / "d", spec) as writer:
        writer.append({"photo": png, "frames": [png, png], "sound": wav, "clip": clip, "n": 0})
        writer.append({"photo": None, "frames": [], "sound": wav, "clip": clip, "n": 1})
    tools.export(tmp_path / "d", tmp_path / "x.parquet")
    loaded = datasets.Dataset.from_parquet(str(tmp_path / "x.parquet"), cache_dir=tmp_path / "hf")
    assert isinstance(loaded.features["sound"], datasets.Audio)
    assert loaded.data["sound"][0].as_py() == {"bytes": wav, "path": None}
    assert isinstance(loaded.features["clip"], datasets.Video)
    assert loaded.data["clip"][1].as_py() == {"bytes": clip, "path": None}
    first, second = loaded.remove_columns(["sound", "clip"])
    assert (np.asarray(first["photo"]) == pixels).all()
    assert (np.asarray(first["frames"][1]) == pixels).all()
    assert second == {"photo": None, "frames": [], "n": 1}
    tools.import_data(tmp_path / "x.parquet", tmp_path / "again", workers=0)
    assert tools.show(tmp_path / "again", 0) == tools.show(tmp_path / "d", 0)


def test_verify_decodes_media_and_copies_its_bytes(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    jpg = granular.encoders["jpg"](pixels)
    with granular.DatasetWriter(tmp_path / "d", {"frames": "jpg[]"}, None) as writer:
        writer.extend({"frames": [jpg, jpg[:700] if i == 7 else jpg]} for i in range(20))
    report = tools.verify(tmp_path / "d", copy_to=tmp_path / "copy")
    assert [(each.indices, each.key) for each in report.damage] == [(range(7, 8), "frames")]
    assert list(granular.open(tmp_path / "copy", None)) == [{"frames": [jpg, jpg]}] * 19


def test_a_plugins_own_objects(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(granular.decoders, "path", lambda record: Path(record.decode()))
    with granular.DatasetWriter(tmp_path, {"p": "path"}, None) as writer:
        writer.append({"p": b"a"})
    assert main(["show", str(tmp_path), "0", "--json"]) == 0
    assert capsys.readouterr().out == '{"p": "a"}\n'
    with pytest.raises(ValueError, match=r"datapoint 0, key 'p'.*--raw"):
        tools.export(tmp_path, io.BytesIO(), format="jsonl")
