"""Write the results of a run into docs/benchmarks.md, and draw its plots.

The page marks each table's place with `<!-- results: NAME ... -->` and `<!-- end -->`, where the
names are those of scripts in this folder.
Given some names, only their tables and plots are written.
"""

import json
import re
import sys
from pathlib import Path

from plot import draw
from timing import RESULTS

DOCS = Path(__file__).resolve().parents[1] / "docs"
PLOTS = {
    "loading": ("Granular", ["rows", "tokens", "images", "transform"]),
    "batching": ("Matchbox", ["batching", "bert", "convolution", "graphs", "control"]),
}


def load(names):
    return [each for name in names for each in json.loads((RESULTS / f"{name}.json").read_text())]


def number(value):
    return f"{value:,.{0 if value >= 100 or value == int(value) else 1 if value >= 10 else 2}f}"


def race_row(result):
    against = [f"{number(ratio)}x {peer}" for peer, ratio in result["ratios"].items()]
    return result["title"], result["ours"], "<br>".join(against)


def figure_row(result):
    return result["title"], f"{number(result['value'])} {result['unit']}".rstrip()


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def tables(marker):
    results = load(marker[2].split())
    races = [race_row(result) for result in results if "ratios" in result]
    figures = [figure_row(result) for result in results if "value" in result]
    both = (
        table(["Workload", "Ours", "Our speed"], races),
        table(["Measure", "Result"], figures),
    )
    return "\n".join([marker[1], *filter(None, both), "<!-- end -->"])


def main():
    def is_wanted(names):
        given = set(sys.argv[1:] or names).intersection(names)
        if given and given != set(names):
            sys.exit(f"These share a table or a plot, so name them all: {' '.join(names)}.")
        return bool(given)

    plots = {plot: PLOTS[plot] for plot in PLOTS if is_wanted(PLOTS[plot][1])}
    page = DOCS / "benchmarks.md"
    marked = re.compile(r"(<!-- results: ([\w ]+) -->\n).*?<!-- end -->", re.DOTALL)
    text = page.read_text("utf-8")
    page.write_text(
        marked.sub(lambda m: tables(m) if is_wanted(m[2].split()) else m[0], text), "utf-8"
    )
    for plot, (ours, names) in plots.items():
        draw([each for each in load(names) if each.get("targets")], ours, DOCS / f"{plot}.svg")


if __name__ == "__main__":
    main()
