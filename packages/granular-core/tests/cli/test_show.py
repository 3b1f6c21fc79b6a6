"""What `granular show` prints."""

import io
from pathlib import Path

import pytest

import granular
from granular import tools
from granular_cli import main


def test_a_plugins_own_objects(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(granular.decoders, "path", lambda record: Path(record.decode()))
    with granular.DatasetWriter(tmp_path, {"p": "path"}, None) as writer:
        writer.append({"p": b"a"})
    assert main(["show", str(tmp_path), "0", "--json"]) == 0
    assert capsys.readouterr().out == '{"p": "a"}\n'
    with pytest.raises(ValueError, match=r"datapoint 0, key 'p'.*--raw"):
        tools.export(tmp_path, io.BytesIO(), format="jsonl")
