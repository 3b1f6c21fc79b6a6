"""What `granular import` takes and prints."""

import granular
from granular_cli import main


def test_the_command_prints_the_spec_and_the_rule(tmp_path, capsys):
    source, out = tmp_path / "a.csv", tmp_path / "out"
    source.write_text("Prices\n\nid;€/kg;rest\n1;2,5;x\n2;-;y\n", "cp1252")
    line = f"import {source} {out} --encoding cp1252 --decimal-comma --missing - --keys id,€/kg"
    line += " --type id=utf8 --shard-size 0.01k"
    assert main(line.split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [row.split() for row in lines[1:3]] == [
        ["id", "utf8"],
        ["€_kg", "float?", "from", "'€/kg'"],
    ]
    assert lines[3].startswith("Keys name files")
    assert "split at ';'" in lines[4]
    assert "a title, 'Prices'" in lines[5]
    reader = granular.open(out)
    assert (reader[:], reader.shards) == ({"id": ["1", "2"], "€_kg": [2.5, None]}, 2)
    assert main(line.split()) == 0
    assert "already has them all" in capsys.readouterr().out
