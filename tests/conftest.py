import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture
def run_page(tmp_path):
    """Run a page's Python blocks as one script in an empty folder, and return what it printed."""

    def run(page, python=sys.executable):
        text = page.read_text(encoding="utf-8")
        script = ""
        for block in re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
            # Keep the page's line numbers for tracebacks.
            script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
        assert script, f"{page} has no Python block"
        (tmp_path / "page.py").write_text(script, encoding="utf-8")
        (tmp_path / "work").mkdir()
        command = [python, tmp_path / "page.py"]
        return subprocess.check_output(command, cwd=tmp_path / "work", text=True)

    return run


@pytest.fixture(scope="session")
def blocks():
    """Return the text of a page's code blocks in one language."""

    def find(page, language):
        text = (ROOT / page).read_text(encoding="utf-8")
        return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)

    return find


@pytest.fixture(scope="session")
def commands(blocks):
    """Return the words of each line of a page's shell blocks."""

    def find(page):
        lines = "".join(blocks(page, "sh")).splitlines()
        return [shlex.split(line, comments=True) for line in lines]

    return find
