"""Tracebacks, debuggers and tracers see the user's own lines, and the source is the right one."""

import doctest
import io
import pdb
import py_compile
import runpy
import sys
import traceback
import warnings

import pytest
import torch

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop

SET_TRACE = runpy.run_path(pdb.__file__)["set_trace"]  # pytest replaces the one in `pdb`.
PROGRAM = """\
import matchbox
@matchbox.batch
def f(x):
    y = x * 2
    if y.sum() > 0:
        y = y + 1
    else:
        y = y - 1
    for step in range(2):
        if step == 0:
            break
        y = y * 100
    return y
"""


@pytest.fixture
def signs():
    return MaskedBatch.fromlist([torch.ones(1, 2), -torch.ones(1, 3)])


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "model.py").write_text(text)
        return runpy.run_path(str(tmp_path / "model.py"))["f"]

    return load


def frames(function, x):
    with pytest.raises(Exception) as caught:
        function(x)
    found = traceback.extract_tb(caught.tb)[1:]
    return [(f.filename, f.name, f.lineno, f.colno, f.end_colno) for f in found]


@pytest.mark.parametrize(
    "line", ["raise KeyError(1)", "y = 1 + x.view(7).sum()", "y = [1][2] + 3", "y = 2 * (x @ x)"]
)
def test_a_traceback_is_the_one_that_an_example_gives(load, signs, line, monkeypatch):
    f = load(f"def g(x):\n    if x.sum() > 0:\n        {line}\ndef f(x):\n    return 1 + g(x)\n")
    expected = frames(f, signs.examples()[0])
    assert frames(matchbox.batch(f), signs) == expected
    assert frames(matchbox.batch(f), signs.examples()[0]) == expected
    monkeypatch.setenv("MATCHBOX_FULL_TRACEBACK", "1")
    assert len(frames(matchbox.batch(f), signs)) > len(expected)


@pytest.fixture
def debug(monkeypatch, capsys):
    """Type commands into a real pdb, and return what it printed."""

    def debug(run, *commands):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join([*commands, ""])))
        tracer = sys.gettrace()
        try:
            run()
        finally:
            sys.settrace(tracer)
        return capsys.readouterr().out

    return debug


def test_pdb_breaks_steps_and_prints(load, signs, debug, tmp_path):
    f = load(PROGRAM)
    f(signs)
    commands = f"tbreak {tmp_path / 'model.py'}:4", "c", "n", "n", "p y.examples()", "c"
    text = debug(lambda: pdb.Pdb(nosigint=True, readrc=False).runcall(f, signs), *commands)
    shown = [line for line in text.splitlines() if line.startswith("-> ")]
    assert shown[-3:] == ["-> y = x * 2", "-> if y.sum() > 0:", "-> y = y + 1"]
    assert "[tensor([[2., 2.]])]" in text  # Only the example that took the branch.


def test_set_trace_stops_in_the_users_frame(load, signs, debug, monkeypatch):
    monkeypatch.setattr(pdb, "set_trace", SET_TRACE)
    monkeypatch.setattr("signal.signal", lambda *args: None)
    f = load("import pdb\ndef f(x):\n    y = 41\n    pdb.set_trace()\n    return x\n")
    text = debug(lambda: matchbox.batch(f)(signs), "p y + 1", "c")
    assert "model.py" in text.splitlines()[0] and "(Pdb) 42" in text


def test_a_tracer_sees_the_lines_that_some_example_runs(load, signs):
    f, lines, before = load(PROGRAM), [], sys.gettrace()
    f(signs)

    def trace(frame, event, arg):
        if frame.f_code.co_name == "f":
            lines.append(frame.f_lineno)
            return trace

    sys.settrace(trace)
    try:
        f(signs)
    finally:
        sys.settrace(before)
    assert list(dict.fromkeys(filter(None, lines))) == [3, 4, 5, 6, 8, 9, 10, 11, 13]


def test_coverage_reports_the_lines_that_no_example_ran(load, signs, tmp_path):
    coverage = pytest.importorskip("coverage")
    path = str(tmp_path / "model.py")
    measure = coverage.Coverage(data_file=None, config_file=False, include=[path])
    with measure.collect():
        load(PROGRAM)(signs.abs())
    assert measure.analysis(path)[2] == [8, 12]


def test_log_records_name_the_users_line(load, signs, caplog):
    text = "def f(x):\n    log.warning('a')\n    g()\ndef g():\n    log.error('b', stacklevel=2)\n"
    matchbox.batch(load(f"import logging; log = logging.getLogger()\n{text}"))(signs)
    assert [(r.filename, r.lineno) for r in caplog.records] == [("model.py", 3), ("model.py", 4)]


def test_warnings_name_the_users_line(load, signs):
    text = "def f(x):\n    warn('a')\n    g()\ndef g():\n    warn('b', UserWarning, 2)\n"
    with pytest.warns(UserWarning) as caught:
        matchbox.batch(load(f"from warnings import warn\n{text}"))(signs)
    assert [(w.filename[-8:], w.lineno) for w in caught] == [("model.py", 3), ("model.py", 4)]


def test_rewriting_repeats_no_warning(load, signs):
    with pytest.warns((SyntaxWarning, DeprecationWarning)):
        f = load("def f(x):\n    return x if x.sum() > 0 else ('\\d', len is 1)\n")
    with warnings.catch_warnings(action="error"):
        assert_matches_loop(matchbox.batch(f), signs)
        assert "len" in matchbox.source(f)


@pytest.mark.parametrize(
    ("old", "new"), [("+", "-"), (">", "<"), ("'a'", "'b'"), ("x, y)", "y, x)"), ("2", "3")]
)
def test_an_edited_file_is_not_run_in_place_of_the_imported_one(load, signs, old, new):
    text = "def f(x, y=1):\n    return (x + 1 > 0, 'a', lambda: 2, x,y)\n".replace("x,y", "x, y")
    f = load(text)
    load(text.replace(old, new))
    with pytest.raises(BatchError, match="has changed"):
        matchbox.batch(f)(signs)


def test_a_file_may_change_once_its_function_is_decorated(load, signs):
    old, new = load(PROGRAM), load(PROGRAM.replace("y + 1", "y + 100"))
    assert_matches_loop(old, signs)
    assert_matches_loop(new, signs)


def test_without_source_the_decorator_names_the_remedy(tmp_path):
    with pytest.raises(BatchError, match=r"no source for f.*in a \.py file"):
        exec(PROGRAM, {})
    path = tmp_path / "gone.py"
    path.write_text(PROGRAM)
    compiled = py_compile.compile(path, tmp_path / "gone.pyc")
    path.unlink()
    with pytest.raises(BatchError, match="no source for f"):
        runpy.run_path(compiled)


def test_doctest(signs):
    text = """
    >>> @matchbox.batch
    ... def sign(x):
    ...     return 1 if x.sum() > 0 else -1
    >>> sign(signs).examples()
    [1, -1]
    """
    test = doctest.DocTestParser().get_doctest(text, {**globals(), "signs": signs}, "t", None, 0)
    assert tuple(doctest.DocTestRunner().run(test)) == (0, 2)
