"""The commands in the manual print what it shows."""

import re
import shlex
from pathlib import Path

from granular_cli import main


def test_the_commands_on_the_page_print_what_it_shows(blocks, tmp_path, monkeypatch, capsys):
    (rows,) = blocks("docs/reference/command-line.md", "jsonl")
    transcript = "".join(blocks("docs/reference/command-line.md", "console"))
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


def test_the_manual_shows_what_the_command_prints(blocks, tmp_path, monkeypatch, capsys):
    (transcript,) = blocks("docs/reference/importing.md", "console")
    parts = re.fullmatch(r"\$ cat (\S+)\n(.*?)\$ granular (.*?)\n(.*)", transcript, re.DOTALL)
    name, table, command, printed = parts.groups()
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(table)
    assert main(command.split()) == 0
    assert capsys.readouterr().out == printed
