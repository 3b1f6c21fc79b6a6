import doctest
import importlib
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import granular

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    *ROOT.glob("packages/*/README.md"),
]
# The code on these needs a server or Ray, so the tests in tests/cloud/ run it.
CLOUD = [
    *ROOT.glob("docs/reference/cloud*.md"),
    ROOT / "docs/reference/ray.md",
    ROOT / "docs/guides/clusters.md",
]
RUN = [page for page in PAGES if page not in CLOUD and b"```python" in page.read_bytes()]


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", RUN, ids=name)
def test_the_code_on_a_page_runs(page, run_page):
    run_page(page)  # Raises if the page, or one of its asserts, does.


def test_each_page_with_other_code_has_a_test_that_reads_it():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    other = re.compile(r"^```(?!python|pycon)\w", re.MULTILINE)  # Doctests are run below.
    pages = [page for page in PAGES if other.search(page.read_text("utf-8"))]
    assert pages
    assert [name(page) for page in pages if f'"{name(page)}"' not in tests] == []


def test_the_table_of_rules_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "operators.py"))["page"]()
    assert page == (ROOT / "docs/reference/operators.md").read_text("utf-8"), (
        "Run docs/operators.py."
    )


def test_the_public_names_and_their_reference_are_current():
    for file, text in runpy.run_path(str(ROOT / "docs" / "reference.py"))["files"]().items():
        advice = "Run docs/reference.py, and check that public.txt loses nothing."
        assert text == (ROOT / "docs" / file).read_text("utf-8"), advice


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page, page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose(page))
    ]
    assert links
    assert [
        (name(page), to.name, anchor)
        for page, to, anchor in links
        if not to.exists() or (anchor and anchor not in anchors(to))
    ] == []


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


def test_the_viewers_command_opens_its_page(commands, tmp_path):
    with granular.DatasetWriter(tmp_path / "data" / "shapes", {"n": "int"}) as writer:
        writer.append({"n": 1})
    (command,) = commands("docs/guides/viewer.md")
    fetch = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).status)"
    env = os.environ | {"BROWSER": shlex.join([sys.executable, "-c", fetch, "%s"])}
    options = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", *command], **options) as viewer:
        try:
            assert viewer.stdout.readline().startswith("Viewing at http://127.0.0.1:")
            assert viewer.stdout.readline() == "200\n"
        finally:
            viewer.terminate()
