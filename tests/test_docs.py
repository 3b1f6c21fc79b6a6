import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("packages/*/README.md")]
# The code on these needs a server or Ray, so the tests in tests/cloud/ run it.
CLOUD = [*ROOT.glob("docs/cloud*.md"), ROOT / "docs" / "ray.md"]
RUN = [page for page in PAGES if page not in CLOUD and b"```python" in page.read_bytes()]


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", RUN, ids=name)
def test_the_code_on_a_page_runs(page, run_page):
    run_page(page)  # Raises if the page, or one of its asserts, does.


def test_the_table_of_rules_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "operators.py"))["page"]()
    assert page == (ROOT / "docs" / "operators.md").read_text("utf-8"), "Run docs/operators.py."


def test_links_lead_somewhere():
    links = [
        (page, target)
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([\w./-]+\.md|LICENSE)[#)]", page.read_text("utf-8"))
    ]
    assert links
    assert [(name(page), to) for page, to in links if not (page.parent / to).exists()] == []


def test_the_examples_in_docstrings_run():
    results = []
    for package in map(
        importlib.import_module, ["bagfile", "granular", "granular_codecs", "matchbox"]
    ):
        found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        modules = [package, *(importlib.import_module(module.name) for module in found)]
        results += map(doctest.testmod, modules)
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
