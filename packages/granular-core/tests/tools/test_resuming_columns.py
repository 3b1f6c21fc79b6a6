"""A stopped `add_columns` goes on only if the column would be that of one whole run."""

import os
import subprocess
import sys

import pytest

import granular
from granular import tools
from granular.workers import fingerprint

# Whatever is changed below alters only row 5, which no comparison of batches would look at.
FILES = {
    "main.py": """
import sys
import job
from granular import tools

job.SETTING = 1
tools.add_columns("data", job.Job(), batch_size=2, workers=0)
""",
    "job.py": """
import dataclasses, functools, logging, os, pathlib, threading
import helper

LOCK, LOG, STOP_WORDS = threading.Lock(), logging.getLogger(), {"a", "of", "the", "and"}

@dataclasses.dataclass
class Job:
    factor: int = 1

    @functools.cached_property
    def table(self):
        return int(pathlib.Path("table.txt").read_text())

    def __call__(self, batch):
        import late

        with LOCK:
            LOG.debug("Computing")
            print(batch["n"][0], flush=True)
        if batch["n"][0] == 8 and os.environ["KILL"]:
            os._exit(9)
        value = SETTING * self.factor * self.table * helper.one() * late.ONE * len(STOP_WORDS) // 4
        return {"m": [value if n == 5 else 0 for n in batch["n"]]}
""",
    "helper.py": "import functools\n@functools.cache\ndef one(): return 1",
    "late.py": "ONE = 1",
    "table.txt": "1",
}


def write(path):
    with granular.DatasetWriter(path, {"n": "int"}) as writer:
        writer.append_batch({"n": list(range(12))})
    return path


@pytest.mark.parametrize("changed", [None, *FILES])
def test_a_change_to_what_the_function_uses_starts_it_over(tmp_path, changed):
    write(tmp_path / "data")

    def run(kill, changed):
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace("1", "2") if name == changed else text)
        command, env = [sys.executable, "-B", "main.py"], os.environ | {"KILL": kill}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, check=False)

    assert run("yes", None).returncode == 9
    result = run("", changed)
    computed = [0, 2, 4, 6, 8, 10] if changed else [0, 2, 6, 8, 10]
    assert [*map(int, result.stdout.split())] == computed, result.stderr
    assert granular.open(tmp_path / "data")[5]["m"] == (2 if changed else 1)


def scaled(batch):
    if str(batch["n"][0]) == os.environ["STOP_AT"]:
        raise InterruptedError
    return {"m": [[str(n // 4 * int(os.environ["FACTOR"]))] for n in batch["n"]]}


@pytest.mark.parametrize(("given", "factors"), [(None, [3, 3, 3]), ("mine", [2, 2, 3])])
def test_stored_batches_are_compared_unless_the_user_vouches(tmp_path, monkeypatch, given, factors):
    path = write(tmp_path / "data")
    monkeypatch.setenv("STOP_AT", "8")
    monkeypatch.setenv("FACTOR", "2")
    with pytest.raises(InterruptedError):
        tools.add_columns(path, scaled, batch_size=2, fingerprint=given)
    monkeypatch.setenv("STOP_AT", "")
    monkeypatch.setenv("FACTOR", "3")
    tools.add_columns(path, scaled, batch_size=2, fingerprint=given)
    assert granular.open(path)[:]["m"] == [[str(n // 4 * factors[n // 4])] for n in range(12)]


def test_a_function_that_counts_never_skips_rows(tmp_path, monkeypatch):
    path = write(tmp_path / "data")

    def run():
        total = 0

        def count(batch):
            nonlocal total
            if str(batch["n"][0]) == os.environ["STOP_AT"]:
                raise InterruptedError
            total += len(batch["n"])
            return {"total": [total] * len(batch["n"])}

        tools.add_columns(path, count, batch_size=2, workers=0)

    monkeypatch.setenv("STOP_AT", "8")
    with pytest.raises(InterruptedError):
        run()
    monkeypatch.setenv("STOP_AT", "")
    with pytest.raises(ValueError, match="keeps state"):
        run()
    run()
    assert granular.open(path)[:]["total"] == [n // 2 * 2 + 2 for n in range(12)]


def test_a_function_that_finds_duplicates_sees_every_row(tmp_path, monkeypatch):
    path = write(tmp_path / "data")

    def run():
        seen = set()

        def is_repeat(text):
            return text in seen or bool(seen.add(text))

        def function(batch):
            if str(batch["n"][0]) == os.environ["STOP_AT"]:
                raise InterruptedError
            return {"repeat": [is_repeat(f"{4 if n == 11 else n:40}") for n in batch["n"]]}

        tools.add_columns(path, function, batch_size=2, workers=0)

    monkeypatch.setenv("STOP_AT", "8")
    with pytest.raises(InterruptedError):
        run()
    monkeypatch.setenv("STOP_AT", "")
    run()
    assert granular.open(path)[:]["repeat"] == [False] * 11 + [True]


def test_a_function_that_sets_itself_up_goes_on_in_the_same_process(tmp_path, monkeypatch, capsys):
    path, settings = write(tmp_path / "data"), {}

    def function(batch):
        settings["truncation"] = True
        print(batch["n"][0])
        return scaled(batch)

    monkeypatch.setenv("FACTOR", "2")
    monkeypatch.setenv("STOP_AT", "8")
    with pytest.raises(InterruptedError):
        tools.add_columns(path, function, batch_size=2)
    monkeypatch.setenv("STOP_AT", "")
    capsys.readouterr()
    tools.add_columns(path, function, batch_size=2)
    assert capsys.readouterr().out.split() == ["0", "2", "6", "8", "10"]


def test_a_model_is_known_by_its_weights():
    torch = pytest.importorskip("torch")

    def known_as(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(2, 2).bfloat16()
        return fingerprint(lambda batch: model(batch)), model

    (first, _alive), (second, _), (third, _) = map(known_as, [0, 0, 1])
    assert first and first == second != third
