"""A pytest plugin with which `run.py check` runs each test once.

Each package is first tested in an environment of its own. The tests of all packages together then
leave out those that have passed there.
"""

import os
from pathlib import Path

FILE = Path(os.environ["PASSED_TESTS"])


def pytest_collection_modifyitems(config, items):
    passed = set(FILE.read_text("utf-8").splitlines())
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter):
    with FILE.open("a", encoding="utf-8") as file:
        file.writelines(f"{each.nodeid}\n" for each in terminalreporter.stats.get("passed", []))
