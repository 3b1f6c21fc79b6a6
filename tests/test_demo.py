import re
import runpy
import subprocess
import sys

import pytest


@pytest.fixture
def demo(root):
    def run(*args):
        command = [sys.executable, root / "examples" / "demo.py", *args]
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.mark.timeout(300)
def test_the_loss_falls_and_the_results_agree(demo, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "a.txt").write_text("".join(f"{n} is {n:b}\n" for n in range(300)))
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8\xff")
    result = demo(tmp_path, "--steps=10", "--rounds=1")
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.search(r"went from (\S+) to (\S+)", result.stdout).groups())
    assert last < first - 2
    for phrase in "270 lines", "photo.jpg", "gradients agree", "hand padding":
        assert phrase in result.stdout
    assert "gradients agree" in result.stdout.partition("syntax trees")[2]


def test_a_folder_without_text_is_refused(demo, tmp_path):
    result = demo(tmp_path)
    assert result.returncode == 1 and "0 distinct lines" in result.stderr


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_text_reads_the_same_however_it_was_saved(root, tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text("één\n\n  two \none\ntwo", encoding, newline=newline)
    read_lines = runpy.run_path(root / "examples" / "demo.py")["read_lines"]
    assert read_lines([tmp_path / "a.txt"]) == ["één".encode(), b"two", b"one"]
