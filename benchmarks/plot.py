"""Draw the ratios of each loader benchmark's last run, to docs/loading.svg or a given file."""

import json
import sys
from pathlib import Path

import matplotlib
from loading import RESULTS
from matplotlib.figure import Figure

NAMES = ["rows", "tokens", "images", "transform"]
AHEAD, BEHIND, INK = "#2f6fb0", "#d98324", "#222222"


def draw(results):
    lines = sum(len(result["ratios"]) + 1.3 for result in results)
    figure = Figure((8, 0.9 + 0.24 * lines), layout="constrained")
    axes = figure.subplots()
    line, labels = 0, {}
    for result in results:
        axes.text(0.51, line, result["title"], va="center", weight="bold", backgroundcolor="white")
        for place, (peer, ratio) in enumerate(sorted(result["ratios"].items(), key=lambda x: x[1])):
            line += 1
            labels[line], target = peer, result["target"]
            axes.barh(line, ratio - 1, 0.7, left=1, color=AHEAD if ratio >= 1 else BEHIND)
            text = f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"
            axes.text(1.08 * max(ratio, 1 if place else target), line, f"{text}x", va="center")
            if not place:
                (mark,) = axes.plot(target, line, "|", color=INK, markersize=13, markeredgewidth=2)
        line += 1.3
    most = max(max(result["ratios"].values()) for result in results)
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000) if tick < 2 * most]
    axes.set(xscale="log", xlim=(0.5, 2 * most), ylim=(line - 0.5, -0.8))
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(list(labels), labels.values())
    axes.set_xlabel(f"Granular's speed over the peer's, on {results[0]['cores']} cores")
    axes.minorticks_off()
    axes.tick_params("y", length=0)
    axes.axvline(1, color=INK, linewidth=0.6, zorder=0)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.legend([mark], ["Target, against the fastest peer"], loc="lower right", frameon=False)
    return figure


if __name__ == "__main__":
    files = [RESULTS / f"{name}.json" for name in NAMES]
    if missing := [file.stem for file in files if not file.exists()]:
        raise SystemExit(f"Run these benchmarks first: {' '.join(missing)}")
    path = sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1] / "docs" / "loading.svg"
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = draw([result for file in files for result in json.loads(file.read_text())])
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"Wrote {path}")
