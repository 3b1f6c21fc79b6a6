"""The viewer's page, in headless Chromium: the one on PATH, or the one that CHROMIUM names."""

import contextlib
import importlib.util
import io
import json
import os
import shutil
import urllib.parse

import numpy as np
import pytest
from PIL import Image

import granular
import granular.tools

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>&amp;"


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not (path and importlib.util.find_spec("playwright")):
        stop = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
        stop("needs Playwright, and chromium on PATH or named by CHROMIUM")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=[*flags, "--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def expect(browser):
    return importlib.import_module("playwright.sync_api").expect


@pytest.fixture
def show(browser):
    """Open a dataset's page. No script may fail, raise a dialog or reach another host."""
    with contextlib.ExitStack() as stack:
        page = stack.enter_context(browser.new_page(viewport={"width": 1600, "height": 700}))
        faults, page.asked = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: page.asked.append(urllib.parse.urlsplit(request.url)))

        def show(dataset, place=""):
            page.goto(stack.enter_context(granular.tools.view(dataset)).url + place)
            return page

        yield show
    assert not faults
    assert {url.hostname for url in page.asked if url.scheme != "data"} == {"127.0.0.1"}


def write(path, spec, rows, **options):
    with granular.DatasetWriter(path, spec, **options) as writer:
        writer.extend(rows)
    return path


def cell(page, key, row=0):
    return page.locator("tbody tr").nth(row).locator(f"td[data-key='{key}']")


def image_file(colour, format):
    Image.new("RGB", (30, 20), colour).save(file := io.BytesIO(), format)
    return file.getvalue()


def pixel(element):
    """Return the colour of a corner of a picture or a video's frame, as the browser decoded it."""
    return element.evaluate("""async (element) => {
        await element.decode?.();
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.drawImage(element, 0, 0);
        return [...context.getImageData(0, 0, 1, 1).data];
    }""")


def test_paging(tmp_path, show, expect):
    page = show(write(tmp_path / "d", {"n": "int"}, ({"n": 2**60 + n} for n in range(105))), "#7")

    def at(index):
        expect(cell(page, "n")).to_have_text(str(2**60 + index))
        assert page.url.endswith(f"#{index}")

    at(7)
    page.get_by_label("Next page").click()
    at(27)
    for key, index in {"ArrowRight": 47, "End": 100, "ArrowLeft": 80, "Home": 0}.items():
        page.keyboard.press(key)
        at(index)
    page.go_back()
    at(80)
    page.keyboard.type("g-1\n")
    at(104)
    expect(page.get_by_label("Next page")).to_be_disabled()
    page.keyboard.type("g105\n")
    expect(page.get_by_role("status")).to_contain_text("no datapoint 105. They run from 0 to 104.")
    page.reload()
    at(104)


def test_an_unfinished_import_says_so(tmp_path, show, expect):
    (tmp_path / "in.jsonl").write_text('{"n": 1}')
    granular.tools.import_data(tmp_path / "in.jsonl", tmp_path / "d", workers=0)
    journal = tmp_path / "d/000000/import.json"
    journal.write_text(json.dumps(json.loads(journal.read_text()) | {"finished": False}))
    with pytest.warns(UserWarning, match="unfinished import"):
        expect(show(tmp_path / "d").get_by_role("status")).to_contain_text("unfinished import")


def test_stored_text_stays_text(tmp_path, show, expect):
    key = "<img src=x onerror=alert(1)>" if os.name != "nt" else "&amp;"
    spec = {"a": "utf8", "b": "msgpack", "c": "utf8[]", "d": MARKUP, "e": "utf8?", "f": "utf8"}
    row = {"a": MARKUP, "b": {MARKUP: 2**63}, "c": [MARKUP], "d": b"", "e": None, "f": MARKUP * 400}
    path = write(
        tmp_path / key, spec, [row], encoders=granular.encoders | {MARKUP: bytes}, checksums=False
    )
    # Our writers refuse such a key, but others need not.
    (path / "spec.json").write_text(json.dumps({key: spec.pop("a"), **spec}))
    for file in list(path.glob("a.*")):
        file.rename(path / (key + file.name[1:]))
    page = show(path)
    expect(page.locator("h1")).to_have_text(str(path))
    expect(page.locator("thead b").first).to_have_text(key)
    expect(page.locator("thead code").nth(3)).to_have_text(MARKUP)
    expect(cell(page, key)).to_have_text(MARKUP)
    expect(cell(page, "b")).to_have_text(f'"{MARKUP}": {2**63}')
    expect(cell(page, "c").locator("li")).to_have_text(MARKUP)
    expect(cell(page, "d")).to_contain_text(f"No codec is installed for the type '{MARKUP}'")
    expect(cell(page, "e").locator(".missing")).to_have_text("missing")
    cell(page, "f").get_by_text("Show all").click()
    page.locator("dialog .content .note").evaluate("(end) => end.scrollIntoView()")
    expect(page.locator("dialog .content")).to_have_text(MARKUP * 400)
    assert page.locator("main img, dialog img, body script").count() == 0


def test_pictures_are_decoded_or_converted_or_explained(tmp_path, show, expect):
    files = [image_file("#102030", format) for format in ("PNG", "BMP", "TIFF")]
    Image.fromarray(np.array([[2.5, -7]], np.float32)).save(floats := io.BytesIO(), "TIFF")
    rows = [{"x": file} for file in [*files, b"<svg onload='alert(1)'/>", floats.getvalue()]]
    page = show(write(tmp_path / "d", {"x": "image"}, rows, encoders=None))
    for row in range(3):
        expect(cell(page, "x", row)).to_contain_text("30 \N{MULTIPLICATION SIGN} 20")
        assert pixel(cell(page, "x", row).locator("img")) == [16, 32, 48, 255]
        assert ("Converted" in cell(page, "x", row).inner_text()) == (row == 2)
    expect(cell(page, "x", 3).locator(".error")).to_contain_text("<svg")
    cell(page, "x", 4).scroll_into_view_if_needed()
    expect(cell(page, "x", 4)).to_contain_text("2 \N{MULTIPLICATION SIGN} 1")
    assert pixel(cell(page, "x", 4).locator("img")) == [255] * 4
    cell(page, "x").locator("img").click()
    expect(page.locator("dialog")).to_contain_text("30 \N{MULTIPLICATION SIGN} 20")


def test_sound_and_video_seek_and_play(tmp_path, show, expect):
    import soundfile

    frames = np.zeros((40, 32, 48, 3), np.uint8)
    frames[:20, ..., 0] = frames[20:, ..., 2] = 255
    sound = {"samples": np.arange(1_600_000).astype(np.int16), "rate": 48_000}  # Several replies.
    soundfile.write(aiff := io.BytesIO(), sound["samples"][:96_000], 48_000, format="AIFF")
    spec = {"aiff": "audio", "old": "mp4", "wav": "wav?", "webm": "webm+zstd"}
    row = {"aiff": aiff.getvalue(), "old": frames, "wav": sound, "webm": frames}
    page = show(write(tmp_path / "d", spec, [row], options={"old": {"codec": "mpeg4"}}))
    expect(cell(page, "aiff")).to_contain_text("Converted")
    for key, time in {"aiff": 1.5, "wav": 32, "webm": 1.5}.items():
        player = cell(page, key).locator("audio:not(.waiting), video:not(.waiting)")
        played = player.evaluate(
            """async (player, time) => {
                Object.assign(player, { muted: true, currentTime: time });
                await player.play();
                while (player.currentTime < time + 0.1) {
                    await new Promise((resolve) => (player.ontimeupdate = resolve));
                }
                player.pause();
                return [player.played.length, player.played.start(0)];
            }""",
            time,
        )
        assert played == [1, pytest.approx(time, abs=0.1)]
    assert pixel(player) == pytest.approx([0, 0, 255, 255], abs=40)
    expect(cell(page, "old")).to_contain_text("48 \N{MULTIPLICATION SIGN} 32")
    expect(cell(page, "old")).to_contain_text("First frame only")
    assert pixel(cell(page, "old").locator("img")) == pytest.approx([255, 0, 0, 255], abs=40)


def test_only_what_is_on_screen_is_fetched(tmp_path, show, expect):
    spec = {"a": "int[]", "b": "png"} | {f"key {n:02}": "int" for n in range(60)}
    row = dict.fromkeys(spec, 1) | {"a": range(2000), "b": image_file("red", "PNG")}
    page = show(write(tmp_path / "d", spec, [row] * 20))
    strip = cell(page, "a").locator("li[data-item]")
    expect(cell(page, "b")).to_contain_text("30 \N{MULTIPLICATION SIGN} 20")
    expect(page.locator("thead .histogram").first).to_contain_text("2,000 items")
    assert strip.count() <= 60
    assert max(int(dict(urllib.parse.parse_qsl(u.query)).get("key", 0)) for u in page.asked) < 30
    assert sum(url.path.endswith("/file") for url in page.asked) < 12
    for _ in range(2):
        more = strip.count() + 48
        cell(page, "a").locator("ol").evaluate("(strip) => (strip.scrollLeft = 1e6)")
        expect(strip).to_have_text([str(n) for n in range(more)])
    cell(page, "a").get_by_label("from").fill("1997")
    page.keyboard.press("Enter")
    expect(strip).to_have_text(["1997", "1998", "1999"])
    page.set_viewport_size({"width": 360, "height": 700})
    cell(page, "key 59", 19).scroll_into_view_if_needed()
    expect(cell(page, "key 59", 19)).to_have_text("1")
    assert page.locator("main").evaluate("(main) => main.scrollWidth") <= 360


def test_a_notebook_shows_thumbnails_and_shapes(tmp_path, browser):
    row = {"a": np.full((300, 150, 3), 77, np.uint8), "b": np.zeros((9, 999, 999), np.uint8)}
    reader = granular.open(write(tmp_path / "d", {"a": "png", "b": "zarr"}, [row]))
    with browser.new_page() as page:
        page.set_content(reader._repr_html_())
        assert pixel(page.locator("img")) == [77, 77, 77, 255]
        assert page.locator("img").evaluate("(image) => image.naturalHeight") == 75
        assert page.locator("td").last.inner_text() == "uint8 [9, 999, 999], 9.0 MB"
