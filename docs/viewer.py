"""Draw a small dataset, and save a screenshot of its page as viewer.png.

Needs granular-codecs[all], Playwright, and Chromium on PATH or named by CHROMIUM.
"""

import io
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

import granular
import granular.tools

COLOURS = {"coral": "#f2766b", "teal": "#2aa79b", "amber": "#f0b03f", "violet": "#8b72e0"}
SHAPES = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6}
SPEC = {"caption": "utf8", "frames": "png[]", "image": "png"}
SPEC |= {"path": "array", "score": "float?", "tone": "wav", "label": "int"}
ORDER = ["image", "label", "caption", "score", "frames", "path", "tone"]


def draw(colour, sides, angle, width=192):
    image = Image.new("RGB", (2 * width, 384), "#222a3d")
    ImageDraw.Draw(image).regular_polygon((width, 192, 130), sides, angle, fill=colour)
    return image.reduce(2)


def datapoint(rng):
    colour, shape = str(rng.choice(list(COLOURS))), str(rng.choice(list(SHAPES)))
    steps, look = 4 + int(rng.gamma(3, 3)), (COLOURS[colour], SHAPES[shape])
    ending = rng.choice(["", " to the left", " slowly, on a dark blue ground"])
    times = np.arange(rng.integers(8000, 40000)) / 8000
    return {
        "caption": f"The {colour} {shape} turns{ending}.",
        "frames": [draw(*look, 12 * step) for step in range(steps)],
        "image": draw(*look, 0, 256),
        "label": list(SHAPES).index(shape),
        "path": rng.integers(-90, 90, (steps, 2), np.int16),
        "score": round(rng.random(), 2) if rng.random() < 0.7 else None,
        "tone": {"samples": (9000 * np.sin(2764 * times)).astype(np.int16), "rate": 8000},
    }


def main():
    target, rng = Path(__file__).resolve().with_suffix(".png"), np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        os.chdir(folder)
        attrs = {"class_names": {"label": list(SHAPES)}, "column_order": ORDER}
        with granular.DatasetWriter("data/shapes", SPEC, attrs=attrs) as writer:
            writer.extend(datapoint(rng) for _ in range(120))
        # Playwright turns Chromium's background networking off.
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=path)
        with granular.tools.view("data/shapes") as viewer:
            page = browser.new_page(viewport={"width": 1600, "height": 724})
            page.goto(
                f"{viewer.url}#search=slowly&min.score=0.2&sort=score", wait_until="networkidle"
            )
            shot = Image.open(io.BytesIO(page.screenshot()))
        shot.quantize(method=Image.Quantize.MAXCOVERAGE).save(target, optimize=True)
        os.chdir(target.parent)


if __name__ == "__main__":
    main()
