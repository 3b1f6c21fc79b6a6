"""Tables that pandas wrote come back with their values."""

import json
import re

import numpy as np
import pytest

import granular
from granular.tools import export, import_data
from granular_cli import main

pd = pytest.importorskip("pandas")

COLUMNS = {
    "Label": [1, None, 2**62 + 1],
    "Sepal Length": [0.25, None, 1e-7],
    "größe": ['a "b"\r\nc', "x;y,z\t", None],
    "zip": ["007", "10115", "1e5"],
    "ok": [True, False, True],
}


@pytest.mark.parametrize(
    ("name", "written", "read"),
    [
        ("a.csv", {}, {}),
        ("a.csv.gz", {"encoding": "utf-8-sig", "lineterminator": "\r\n"}, {}),
        ("a.csv", {"sep": ";", "decimal": ","}, {"decimal_comma": True}),
        ("a.csv", {"na_rep": "NA", "float_format": "%.18e"}, {"missing": ["NA"]}),
        ("a.tsv", {"sep": "\t", "encoding": "utf-16"}, {"encoding": "utf-16"}),
        ("a.jsonl.gz", {}, {}),
    ],
)
def test_pandas(tmp_path, name, written, read):
    frame = pd.DataFrame(COLUMNS | {"Label": pd.array(COLUMNS["Label"], "Int64")})
    if "jsonl" in name:
        frame = frame.astype({"Label": object}).assign(tokens=[np.arange(n) for n in range(3)])
        frame.to_json(tmp_path / name, orient="records", lines=True)
    else:
        frame.to_csv(tmp_path / name, index=False, **written)
    import_data(tmp_path / name, tmp_path / "out", **read)
    reader = granular.open(tmp_path / "out")
    assert reader[:, tuple(COLUMNS)] == COLUMNS
    if "jsonl" in name:
        [batch] = granular.Loader(reader, 3, ragged=["tokens"])
        assert batch["tokens"].values.tolist() == [0, 0, 1]


def test_export_gives_json_lines_back(tmp_path):
    rows = [
        {"id": 2**70, "zip": "007", "tokens": [1, 2], "tags": ["a"], "meta": {"x": [0.1]}},
        {"id": None, "zip": "", "tokens": [], "tags": None, "meta": "größe"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    import_data(tmp_path / "a.jsonl", tmp_path / "out")
    export(tmp_path / "out", tmp_path / "b.jsonl")
    assert list(map(json.loads, (tmp_path / "b.jsonl").read_bytes().splitlines())) == rows


def test_the_manual_shows_what_the_command_prints(blocks, tmp_path, monkeypatch, capsys):
    (transcript,) = blocks("docs/importing.md", "console")
    parts = re.fullmatch(r"\$ cat (\S+)\n(.*?)\$ granular (.*?)\n(.*)", transcript, re.DOTALL)
    name, table, command, printed = parts.groups()
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(table)
    assert main(command.split()) == 0
    assert capsys.readouterr().out == printed
