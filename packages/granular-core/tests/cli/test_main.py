"""What all commands share: help, errors, progress, and what reaches the terminal."""

import ast
import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import granular
from granular_cli import main, terminal
from granular_cli.commands import COMMANDS

GRANULAR = [sys.executable, "-m", "granular"]
HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e\x7f é日本"
posix = pytest.mark.skipif(os.name != "posix", reason="needs a pty and signals")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("command") / "d"
    with granular.DatasetWriter(path, {"t\x7f": "utf8", "u": "x\x1b[2J"}, None) as writer:
        writer.extend({"t\x7f": HOSTILE.encode() * 9, "u": b"\x1b"} for _ in range(3000))
    return str(path)


def test_help_imports_no_library():
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="granular")
    code = f"import {script.module}; {script.module}.{script.attr}()"
    command = [sys.executable, "-Ximporttime", "-c", code, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "export" in done.stdout and "terminal" in done.stderr and "numpy" not in done.stderr


def test_a_program_gets_everything_on_import():
    script = (
        "import granular; assert vars(granular).keys() >= {*granular.__all__, 'open', 'bag'}\n"
        "granular.dataset, granular.sharded, granular.loader, granular.utils, granular.tools.info"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_programs_get_the_tools_that_type_checkers_see():
    tree = ast.parse(Path(granular.tools.__file__).read_text("utf-8"))
    block = next(node for node in tree.body if isinstance(node, ast.If))
    declared = {}
    exec(compile(ast.Module(block.body, []), "declared", "exec"), {}, declared)
    assert declared == {name: getattr(granular.tools, name) for name in granular.tools.__all__}
    assert not hasattr(granular, "nothing") and not hasattr(granular.tools, "nothing")


@pytest.mark.parametrize(
    "url", ["s3://id:hush@b/d", "s3://id:a/hush@b/d", "http://hush@127.0.0.1:1/d?key=hush\\"]
)
def test_a_wrong_command_line_is_not_quoted_with_its_credentials(url, capsys):
    for words in [url], ["info", "d", url], ["show", "d", url], ["info", "d", f"--json={url}"]:
        assert main(words) == 2
        err = capsys.readouterr().err
        assert "hush" not in err and url[:5] in err


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_and_fails_in_one_line(name, tmp_path, capsys):
    assert main([name, "--help"]) == 0
    assert f"  granular {name}" in capsys.readouterr().out.partition("example:")[2]
    assert main([name, "--no-such\noption"]) == 2
    rest = {"show": ["0"], "export": ["-"], "import": [str(tmp_path / "new")]}.get(name, [])
    assert main([name, str(tmp_path / "absent"), *rest]) in (1, 2)
    out, err = capsys.readouterr()
    assert not out and [line[:10] for line in err.splitlines()] == ["granular: "] * 2


def test_a_file_is_not_taken_for_a_dataset(capsys):
    for name, *rest in ["info"], ["show", "0"], ["verify"], ["export", "-"], ["index"], ["view"]:
        assert main([name, __file__, *rest]) == 1
        assert "'granular import'" in capsys.readouterr().err


def test_stored_text_cannot_command_the_terminal(dataset, capsys):
    for words in ["info"], ["show", "0"], ["verify"], ["show", "0", "--keys", "x"]:
        for flags in [], ["--json"]:
            main([words[0], dataset, *words[1:], *flags])
            text = "".join(capsys.readouterr())
            assert text and text.replace("\n", "").isprintable()


def test_an_ascii_locale(dataset):
    env = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    out = subprocess.run([*GRANULAR, "show", dataset, "0"], env=env, capture_output=True)
    assert out.returncode == 0 and (b"\\u65e5" in out.stdout or "日".encode() in out.stdout)


@posix
@pytest.mark.parametrize(
    ("number", "status", "message"),
    [(None, 141, "closed"), (signal.SIGINT, 130, "Interrupted"), (signal.SIGTERM, 143, "Term")],
)
def test_a_closed_pipe_or_a_signal_is_one_line(dataset, number, status, message):
    # The dataset's unknown type also makes a warning, which a failure drops.
    with subprocess.Popen(
        [*GRANULAR, "export", dataset, "-"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        if number:
            process.send_signal(number)
        else:
            process.stdout.close()
        (line,) = process.stderr.read().decode().splitlines()
    assert process.returncode == status and message in line


@posix
def test_a_full_disk_is_one_line_and_leaves_no_file(dataset, tmp_path):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    with (tmp_path / "help").open("wb") as out:
        for words in ["--help"], ["export", dataset, tmp_path / "x.jsonl"]:
            done = subprocess.run(
                [sys.executable, "-Bu", "-m", "granular", *words],
                stdout=out,
                stderr=subprocess.PIPE,
                preexec_fn=limit,
            )
            (line,) = done.stderr.decode().splitlines()
            assert done.returncode == 1 and "File too large" in line
    assert "x.jsonl" in line and os.listdir(tmp_path) == ["help"]


@posix
@pytest.mark.parametrize("size", [(24, 100), (0, 0)])
def test_progress_is_drawn_at_a_terminal_and_wiped(dataset, monkeypatch, size):
    ours, theirs = os.openpty()
    pytest.importorskip("termios").tcsetwinsize(theirs, size)
    with open(theirs, "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", screen)
        patch.setattr(terminal, "_PAUSE", 0)
        assert main(["info", dataset]) == 0
    drawn = b""
    with contextlib.suppress(OSError):  # How a pty ends.
        while more := os.read(ours, 4096):
            drawn += more
    os.close(ours)
    assert b"\rMeasuring:  50%" in drawn and b"1/2" in drawn and drawn.endswith(b" \r")


def test_progress_is_not_drawn_into_a_pipe(dataset, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_PAUSE", 0)
    assert main(["info", dataset]) == 0 and not capsys.readouterr().err
