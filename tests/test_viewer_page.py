"""The viewer's page, in headless Chromium and Firefox."""

import io
import json
import os
import re
import shutil
import threading
import urllib.parse

import numpy as np
import pytest
from PIL import Image

import granular
import granular.tools

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>&amp;"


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
    for key, index in {"n": 47, "End": 100, "p": 80, "Home": 0}.items():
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
        expect(show(tmp_path / "d").get_by_role("note")).to_contain_text("unfinished import")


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
    expect(page.locator("#detail")).to_contain_text("30 \N{MULTIPLICATION SIGN} 20")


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
    expect(page.locator("thead .counts").first).to_contain_text("2,000 items")
    assert strip.count() <= 60
    assert max(int(dict(urllib.parse.parse_qsl(u.query)).get("key", 0)) for u in page.asked) < 30
    assert sum(url.path.endswith("/file") for url in page.asked) < 12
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


def shown(page):
    return page.locator("tbody .index")


def numbers(rows):
    return [f"{row:,}" for row in rows][:20]


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    rows = [
        {"text": f"Pet {n}" + " purrs" * (n % 7), "label": n % 5, "score": n / 8 if n % 9 else None}
        for n in range(200)
    ]
    names = ["cat", "dog", MARKUP, "eel", "fox"]
    attrs = {"class_names": {"label": names}, "column_order": ["text", "score", "label"]}
    spec = {"text": "utf8", "label": "int", "score": "float?"}
    return write(tmp_path_factory.mktemp("pets") / "d", spec, rows, attrs=attrs)


def test_a_click_in_a_heading_filters_and_the_address_keeps_it(pets, show, expect):
    page = show(pets)
    expect(page.locator("thead b")).to_have_text(["text", "score", "label"])
    expect(cell(page, "label", 2).locator(".content")).to_have_text(MARKUP)
    page.get_by_label("dog: 40 datapoints").click()
    expect(shown(page)).to_have_text(numbers(range(1, 200, 5)))
    expect(page.locator("#found")).to_have_text("40 of 200 datapoints")
    page.get_by_label("Next page").click()
    expect(shown(page)).to_have_text(numbers(range(101, 200, 5)))
    assert page.url.endswith("#is.label=1&at=20")
    page.get_by_label("2.0 to under 4.0: 14 datapoints").click()
    expect(shown(page)).to_have_text(["16", "21", "26", "31"])
    page.get_by_label("Sort by score").click()
    expect(page.get_by_label("Sort by score")).to_contain_text("↑")
    page.get_by_label("Sort by score").click()
    expect(shown(page)).to_have_text(["31", "26", "21", "16"])
    page.reload()
    expect(shown(page)).to_have_text(["31", "26", "21", "16"])
    page.get_by_label("23 missing").click()
    expect(shown(page)).to_have_text(numbers(range(36, 200, 45)))
    page.get_by_label("Remove: label is dog").click()
    expect(shown(page)).to_have_text(numbers(range(0, 200, 9)))
    page.evaluate("history.back()")
    expect(shown(page)).to_have_text(numbers(range(36, 200, 45)))
    page.get_by_role("link", name="81").click()
    expect(shown(page)).to_have_text(numbers(range(81, 200)))


def test_search_and_the_form_of_a_filter(pets, show, expect):
    page = show(pets, "#is.nothing=1")
    expect(page.get_by_role("status")).to_have_text("This dataset has no key 'nothing'.")
    page.get_by_text("Clear all").click()
    page.keyboard.type("/pet 19")
    expect(shown(page)).to_have_text(numbers([19, *range(190, 200)]))
    expect(cell(page, "text").locator("mark")).to_have_text("Pet 19")
    page.get_by_label("Filter by label").click()
    page.get_by_role("checkbox", name="fox").check()
    page.get_by_role("checkbox", name="cat").check()
    page.get_by_role("button", name="Apply").click()
    expect(shown(page)).to_have_text(numbers([19, 190, 194, 195, 199]))
    page.get_by_label("Filter by text").click()
    page.get_by_role("combobox", name="order").select_option(label="Longest first")
    page.get_by_role("textbox", name="length at least").fill("20")
    page.keyboard.press("Enter")
    expect(shown(page)).to_have_text(numbers([195, 194, 19, 199]))
    page.get_by_label("Search all text").fill("(.*")
    expect(page.locator("main")).to_contain_text("No datapoint matches.")


def test_a_scan_shows_its_progress_and_can_be_cancelled(tmp_path, show, expect, monkeypatch):
    from granular.viewer import scan

    steps, advance = threading.Semaphore(2), scan.Scan.advance

    def slowly(self, page):  # The test allows each step. Without leave, report and do nothing.
        self._step = lambda: steps.acquire(timeout=0.05) and scan.Scan._step(self)
        return advance(self, page)

    monkeypatch.setattr(scan.Scan, "advance", slowly)
    with granular.ShardedDatasetWriter(tmp_path / "d", {"x": "utf8"}, shardlen=10) as writer:
        writer.extend({"x": f"row {n}"} for n in range(40))
    page = show(tmp_path / "d", "#search=3")
    expect(page.locator("#found")).to_have_text("1 found in the first 25%…")
    expect(shown(page)).to_have_text(["3"])
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#found")).to_have_text("1 found in the first 25%. Stopped.")
    page.get_by_role("button", name="Continue").click()
    steps.release(2)
    expect(shown(page)).to_have_text(["3", "13"])
    page.get_by_label("Search all text").fill("7")
    expect(page.locator("#found")).to_have_text("0 found in the first 0%…")
    steps.release(100)
    expect(shown(page)).to_have_text(["7", "17", "27", "37"])
    expect(page.get_by_role("progressbar")).to_be_hidden()
    asked = "".join(url.query.partition("%3D")[2][0] for url in page.asked if "search" in url.query)
    assert re.fullmatch("3+7+", asked)


def test_a_text_that_is_cut_says_so_at_any_width(tmp_path, show, expect):
    rows = [{"x": "word " * 48}, {"x": " \t\n"}, {"x": ""}]
    page = show(write(tmp_path / "d", {"x": "utf8"}, rows))
    expect(page.locator("td .missing")).to_have_text(["blank", "empty"])
    for width, is_cut in (320, True), (1600, False), (320, True):
        page.set_viewport_size({"width": width, "height": 700})
        expect(cell(page, "x").get_by_text("Show all")).to_have_count(int(is_cut))
    expect(cell(page, "x").locator(".content")).to_have_css("-webkit-line-clamp", "5")
    cell(page, "x").get_by_text("Show all").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == rows[0]["x"]


def is_on_top(element):
    """Tell whether an element's middle is on screen, with nothing over it."""
    return element.evaluate("""(element) => {
        const { x, y, width, height } = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


def test_the_arrow_keys_reach_every_column(tmp_path, show, expect):
    spec = {f"key {n:02}": "int" for n in range(40)}
    page = show(write(tmp_path / "d", spec, [dict.fromkeys(spec, n) for n in range(30)]))
    expect(cell(page, "key 00")).to_have_text("0")
    for _ in range(200):
        page.keyboard.press("ArrowRight")
        if is_on_top(cell(page, "key 39")):
            break
    expect(cell(page, "key 39")).to_have_text("0")
    page.keyboard.press("n")
    expect(cell(page, "key 39")).to_have_text("20")


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    rows = [{"x": [image_file("red", "PNG")] * 300}] * 22
    return write(tmp_path_factory.mktemp("films") / "d", {"x": "png[]"}, rows)


def test_a_strip_is_one_stop_with_arrows_inside(films, show, expect):
    page = show(films)
    focus = page.locator(":focus")
    cell(page, "x").locator("li").first.focus()
    for keys, item in [(["ArrowRight"] * 14, 14), (["End", "ArrowLeft"], 298), ("150\n", 150)]:
        for key in keys:
            page.keyboard.press(key)
        expect(focus).to_have_attribute("data-item", str(item))
        expect(focus.locator("img:not(.waiting)")).to_be_visible()
        assert is_on_top(focus)
    page.keyboard.press("Enter")
    expect(page.locator("#detail-title")).to_have_text("x: datapoint 0, item 150")
    page.keyboard.press("Escape")
    for row, key in [
        *((n, "Tab") for n in range(1, 8)),
        *((n, "Shift+Tab") for n in range(6, -1, -1)),
    ]:
        expect(cell(page, "x", row).locator("ol")).to_be_attached()
        page.keyboard.press(key)
        expect(cell(page, "x", row).locator("li:focus")).to_be_attached()
        assert is_on_top(focus)
    page.keyboard.press("n")
    expect(shown(page)).to_have_text(["20", "21"])
    expect(page.locator("main")).to_be_focused()


def test_a_strip_scrolls_both_ways_and_the_table_stays(films, show, expect):
    page = show(films)
    # As other columns would, give the table room to slide.
    page.locator("table").evaluate("(table) => (table.style.paddingRight = '900px')")
    page.locator("table").evaluate("(table) => (table.style.width = '2200px')")
    strip = cell(page, "x").locator("ol")

    def wheel_to(item, pixels):
        strip.hover(position={"x": 200, "y": 30})
        target = strip.locator(f"[data-item='{item}']")
        for _ in range(300):
            page.mouse.wheel(pixels, 0)
            if target.count() and is_on_top(target):
                return
        pytest.fail(f"Item {item} was not reached.")

    cell(page, "x").get_by_label("go to").fill("120")
    page.keyboard.press("Enter")
    expect(page.locator(":focus")).to_have_attribute("data-item", "120")
    wheel_to(60, -400)
    wheel_to(299, 900)
    for _ in range(5):
        page.mouse.wheel(900, 0)
    expect(strip.locator("[data-item='299'] img:not(.waiting)")).to_be_visible()
    assert page.locator("main").evaluate("(main) => main.scrollLeft") == 0


@pytest.mark.parametrize("size", [(100, 100), (40, 3000), (4000, 2500)])
def test_a_picture_opens_fitted_and_zooms(tmp_path, show, expect, size):
    Image.new("L", size).save(file := io.BytesIO(), "PNG")
    page = show(write(tmp_path / "d", {"x": "png"}, [{"x": file.getvalue()}]))
    cell(page, "x").locator("img:not(.waiting)").click()
    expect(page.locator(".stage")).to_be_focused()
    image = page.locator("dialog img")
    fitted, stage = image.bounding_box(), page.locator(".stage").bounding_box()
    assert fitted["height"] == pytest.approx(stage["height"], abs=1) and stage["height"] > 400
    assert fitted["width"] == pytest.approx(fitted["height"] * size[0] / size[1], abs=2)
    assert fitted["y"] >= 0 and is_on_top(page.get_by_label("Zoom in"))
    page.keyboard.type("++")
    assert image.bounding_box()["height"] == pytest.approx(2 * fitted["height"], abs=3)
    page.get_by_label("Actual size").click()
    assert image.bounding_box()["height"] == size[1]
    page.get_by_label("Fit").click()
    assert image.bounding_box() == fitted


def test_an_old_tab_says_that_the_viewer_has_changed(tmp_path, pets, page, expect):
    with granular.tools.view(pets) as viewer:
        page.goto(viewer.url)
        expect(cell(page, "text")).to_have_text("Pet 0")
    page.keyboard.press("n")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    other = write(tmp_path / "d", dict.fromkeys("abc", "utf8"), [dict.fromkeys("abc", "new")] * 99)
    with granular.tools.view(other, port=urllib.parse.urlsplit(viewer.url).port):
        page.keyboard.press("n")
        expect(page.get_by_role("alert")).to_contain_text("out of date")
        expect(cell(page, "text")).to_have_text("not loaded")


def test_cells_that_share_a_damaged_block_say_so(tmp_path, show, expect):
    path = write(tmp_path / "d", {"x": "utf8"}, [{"x": "ab"}] * 3)
    (path / "x.bag").write_bytes((path / "x.bag").read_bytes().replace(b"ab", b"xb", 1))
    page = show(path)
    expect(cell(page, "x", 2)).to_contain_text("All values in this block fail together")
    page.keyboard.type("/a")
    expect(page.get_by_role("status")).to_contain_text("3 datapoints could not be read")


def test_a_missing_shard_shows_as_a_gap(tmp_path, show, expect):
    with granular.ShardedDatasetWriter(tmp_path / "d", {"n": "int"}, shardlen=3) as writer:
        writer.extend({"n": n} for n in range(11))
    for shard in "000001", "000003":
        shutil.rmtree(tmp_path / "d" / shard)
    page = show(tmp_path / "d", strict=False)
    expect(page.get_by_role("note")).to_contain_text("are missing before datapoint 3")
    first = "3 datapoints of shard 000001 are missing here. The numbers below go on without them."
    last = "2 datapoints of shard 000003 are missing here."
    expect(page.locator("td")).to_have_text([*"012", first, *"678", last])


def test_nothing_is_clipped_in_a_narrow_window(tmp_path, show, expect):
    sound = {"samples": np.zeros(800, np.int16), "rate": 8000}
    spec = {"a_long_name_" * 5: "utf8", "b": "wav", "c": "png", "d": "array", "e": "png[]"}
    wide, frame = np.zeros((20, 900, 3), np.uint8), np.zeros((9, 9, 3), np.uint8)
    row = dict(zip(spec, ["w" * 300, sound, wide, np.ones((9,) * 5), [frame] * 60], strict=True))
    page = show(write(tmp_path / ("long_" * 20), spec, [row] * 2), "#sort=" + next(iter(spec)))
    page.set_viewport_size({"width": 320, "height": 900})
    expect(cell(page, "c")).to_contain_text("900")
    clipped = """(scope) => [...scope.querySelectorAll("button, input, select, a, audio, img, div")]
        .filter((each) => each.checkVisibility() && !each.closest("thead, .strip"))
        .filter((each) => each.getBoundingClientRect().right > 320)
        .map((each) => each.outerHTML)"""
    assert page.locator("body").evaluate(clipped) == []
    assert page.locator("main").evaluate("(main) => main.scrollWidth") <= 320
    for opener in cell(page, "c").locator("img"), page.get_by_label("Filter by a_long"):
        opener.click()
        expect(
            page.locator("dialog[open]").locator("output:not(:empty), select").first
        ).to_be_visible()
        assert page.locator("dialog[open]").evaluate(clipped) == []
        page.keyboard.press("Escape")
