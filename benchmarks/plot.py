"""Draw our speed over each peer's."""

import matplotlib
from matplotlib.figure import Figure
from timing import CORES

AHEAD, BEHIND, INK = "#2f6fb0", "#d98324", "#222222"


def draw(results, ours, path):
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    lines = sum(len(result["ratios"]) + 1.3 for result in results)
    figure = Figure((9, 0.9 + 0.24 * lines), layout="constrained")
    axes = figure.subplots()
    line, labels = 0, {}
    for result in results:
        style = {"va": "center", "weight": "bold", "backgroundcolor": "white", "in_layout": False}
        axes.text(0.51, line, result["title"], **style)
        for peer, ratio in sorted(result["ratios"].items(), key=lambda x: x[1]):
            line += 1
            labels[line] = peer
            axes.barh(line, ratio - 1, 0.7, left=1, color=AHEAD if ratio >= 1 else BEHIND)
            text = f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"
            axes.text(1.08 * max(ratio, 1), line, f"{text}x", va="center")
        line += 1.3
    most = max(max(result["ratios"].values()) for result in results)
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000) if tick < 2 * most]
    axes.set(xscale="log", xlim=(0.5, 2 * most), ylim=(line - 0.5, -0.8))
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(list(labels), labels.values())
    axes.set_xlabel(f"{ours}'s speed over the peer's, on {CORES} cores")
    axes.minorticks_off()
    axes.tick_params("y", length=0)
    axes.axvline(1, color=INK, linewidth=0.6, zorder=0)
    axes.spines[["left", "right", "top"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
