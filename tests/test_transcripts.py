"""The commands in the manual print what it shows."""

import re
import shlex
from pathlib import Path

import pytest

from granular_cli import main


@pytest.mark.parametrize("page", ["docs/guides/importing.md", "docs/reference/command-line.md"])
def test_the_commands_on_a_page_print_what_it_shows(page, blocks, tmp_path, monkeypatch, capsys):
    transcript = "".join(blocks(page, "console"))
    monkeypatch.chdir(tmp_path)
    Path("reviews.jsonl").write_text("".join(blocks(page, "jsonl")))
    commands = re.findall(r"^\$ (.*)\n((?:[^$\n].*\n|\n)*)", transcript, re.MULTILINE)
    assert len(commands) > 5
    for line, shown in commands:
        program, *words = shlex.split(line)
        if program == "cat":
            Path(*words).write_text(shown)
        elif program == "rm":
            Path(*words).unlink()
        else:
            status = main(words)
            printed = "".join(capsys.readouterr()).replace(str(Path.cwd()), "/data")
            assert status == ("granular: " in shown), printed
            assert not shown or printed == shown
