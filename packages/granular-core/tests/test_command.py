"""What all commands share: help, errors, progress, and what reaches the terminal."""

import ast
import contextlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import granular
from granular.cli import COMMANDS, main

GRANULAR = [sys.executable, "-m", "granular"]
HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e\x7f é日本"
posix = pytest.mark.skipif(os.name != "posix", reason="needs a pty and signals")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("command") / "d"
    with granular.DatasetWriter(path, {"t\x7f": "utf8", "u": "x\x1b[2J"}, None) as writer:
        writer.extend({"t\x7f": HOSTILE.encode() * 9, "u": b"\x1b"} for _ in range(3000))
    return str(path)


def python(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True)


def test_help_imports_no_library():
    script = (
        "import sys; before = set(sys.modules)\n"
        "from granular.cli import main\n"
        "for words in [], ['info'], ['show'], ['verify'], ['export']: main([*words, '--help'])\n"
        "print({m.partition('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert python(script).splitlines()[-1] == "{'granular'}"


@pytest.mark.parametrize("package", [granular, granular.tools])
def test_programs_get_the_names_that_type_checkers_see(package):
    tree = ast.parse(Path(package.__file__).read_text("utf-8"))
    block = next(node for node in tree.body if isinstance(node, ast.If))
    declared = {}
    exec(compile(ast.Module(block.body, []), "declared", "exec"), {}, declared)
    assert declared.keys() >= set(package.__all__)
    for name, value in declared.items():
        assert getattr(package, name) is value and name in dir(package)
    assert not hasattr(package, "nothing")


def test_a_fresh_process_has_the_submodules_and_loads_pickles(dataset):
    data = pickle.dumps(granular.open(dataset, None))
    script = (
        f"import pickle, granular; print(len(pickle.loads({data!r})))\n"
        "granular.loader.Loader, granular.utils.Closing, granular.bag.BagReader, granular.formats"
    )
    assert python(script) == "3000\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_and_fails_in_one_line(name, tmp_path, capsys):
    assert main([name, "--help"]) == 0
    assert f"  granular {name}" in capsys.readouterr().out.partition("example:")[2]
    assert main([name, "--no-such\noption"]) == 2
    rest = {"show": ["0"], "export": ["-"], "import": [str(tmp_path / "new")]}.get(name, [])
    assert main([name, str(tmp_path / "absent"), *rest]) in (1, 2)
    out, err = capsys.readouterr()
    assert not out and [line[:10] for line in err.splitlines()] == ["granular: "] * 2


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
@pytest.mark.parametrize("at_terminal", [True, False])
def test_progress_is_drawn_only_at_a_terminal(dataset, at_terminal):
    ours, theirs = os.openpty() if at_terminal else os.pipe()
    command = [*GRANULAR, "export", dataset, "-", "--raw", "u"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        process.stdout.readline()
        # The export waits for us to read on, which makes it long work.
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        process.stdout.read()
    drawn = b""
    with contextlib.suppress(OSError):  # How a pty ends.
        while more := os.read(ours, 4096):
            drawn += more
    os.close(ours)
    if at_terminal:
        assert b"\rExporting [" in drawn and b"of 3,000" in drawn and drawn.endswith(b" \r")
    else:
        assert drawn == b""
