import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.parse
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# Other tests have the other cores, and torch's threads crawl while they wait for one.
os.environ.setdefault("OMP_NUM_THREADS", "1")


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


# Neither browser may call home. Playwright switches off more, such as Firefox's telemetry.
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.auto": False,
    "browser.region.update.enabled": False,
    "media.autoplay.default": 0,
    "network.captive-portal-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
}


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.exhaustive)]
)
def browser(request):
    """Each browser, headless: the one on PATH, or the one that CHROMIUM or FIREFOX names."""
    name = request.param
    path = os.environ.get(name.upper()) or shutil.which(name)
    required = os.environ.get("REQUIRE_BROWSER" if name == "chromium" else "REQUIRE_FIREFOX")
    stop = pytest.fail if required else pytest.skip
    if not (path and importlib.util.find_spec("playwright")):
        stop(f"needs Playwright, and {name} on PATH or named by {name.upper()}")
    from playwright.sync_api import Error, expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        if name == "chromium":
            flags = [*CHROMIUM_FLAGS, "--disable-gpu", "--disable-quic"]
            launched = playwright.chromium.launch(executable_path=path, args=flags)
        else:  # This channel drives a stock Firefox, through WebDriver BiDi.
            launched = playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=path,
                firefox_user_prefs=FIREFOX_PREFERENCES,
                env={**os.environ, "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"},
            )
        with contextlib.closing(launched):
            try:
                launched.new_context().close()
            except Error as error:  # Playwright may use a command that a stock Firefox lacks.
                stop(f"this Playwright cannot drive this {name}: {error}")
            yield launched


@pytest.fixture
def expect(browser):
    return importlib.import_module("playwright.sync_api").expect


@pytest.fixture
def page(browser):
    """A tab in which no script may fail, raise a dialog or reach another host."""
    with browser.new_page(viewport={"width": 1600, "height": 700}) as page:
        faults, page.asked = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: page.asked.append(urllib.parse.urlsplit(request.url)))
        yield page
    assert not faults
    assert {url.hostname for url in page.asked if url.scheme != "data"} == {"127.0.0.1"}


@pytest.fixture
def show(page):
    """Open a dataset in the viewer."""
    import granular.tools

    with contextlib.ExitStack() as stack:

        def show(dataset, place="", **options):
            page.goto(stack.enter_context(granular.tools.view(dataset, **options)).url + place)
            return page

        yield show
