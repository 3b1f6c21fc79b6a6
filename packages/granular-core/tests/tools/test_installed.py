"""`codecs` lists what can be used here."""

import json
import sys

import pytest

import granular
from granular import tools
from granular_cli import main


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_codecs(capsys):
    assert main(["codecs", "--json"]) == 0
    found = strict(capsys.readouterr().out)
    types = {row["name"]: row for row in found["types"]}
    assert types.keys() >= {*granular.decoders, "+zstd"}
    assert (types["int"]["package"], types["int"]["installed"]) == ("granular-core", True)
    assert types["jpg"]["package"] == "granular-codecs"
    assert types["jpg"]["installed"] == ("jpg" in granular.decoders)
    assert "csv" in [row["name"] for row in found["importers"]]


def test_a_missing_library_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    problems = {row["name"]: row["problem"] for row in tools.codecs()["importers"]}
    assert problems["zarr"].endswith("Run: pip install zarr") and problems["csv"] is None
