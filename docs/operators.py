"""Write reference/operators.md from Matchbox's table of rules."""

import collections
import functools
import inspect
from pathlib import Path

from matchbox.dispatch.autograd.passes import PASSES
from matchbox.rules import table

# Each heading, with the folder whose ops stand under it.
FAMILIES = {
    "Elementwise, dtypes and devices": "rules.elementwise",
    "Constructors and random draws": "rules.create",
    "Reductions, scans and sorting": "rules.reduce",
    "Products, norms, distances and matrices": "rules.linalg",
    "Shapes and views": "rules.shape mutation",
    "Joins, splits, flips and repeats": "rules.rearrange",
    "Indexing, gathers and scatters": "rules.index",
    "Convolution, pooling, resampling and Fourier transforms": "rules.spatial",
    "Layers, attention and losses": "rules.nn",
    "Autograd": "dispatch.autograd",
}
HEAD = """\
# Ops that have a rule

This page lists the ops that run once for a whole batch. Each name stands for the function, the
method, the operator, the in-place form and the modules that call the op. Any other op
[falls back](speed.md#rules-and-the-fallback), which gives the same result more slowly, and so does
a call with arguments that the op's rule does not cover. To find the fallbacks in a model, see
[Find what is slow](../guides/models.md#find-what-is-slow).

<!-- `python docs/operators.py` writes this page from the table of rules. -->
"""


def folders_of(rule):
    """The folders that a rule and the functions that it wraps are written in."""
    if isinstance(rule, functools.partial):
        return [folder for part in (rule.func, *rule.args) for folder in folders_of(part)]
    if not inspect.isfunction(rule) or not rule.__module__.startswith("matchbox."):
        return []
    inner = [folder for cell in rule.__closure__ or () for folder in folders_of(cell.cell_contents)]
    return [rule.__module__.removeprefix("matchbox.").rpartition(".")[0], *inner]


def page():
    headings = {folder: name for name, folders in FAMILIES.items() for folder in folders.split()}
    found = collections.defaultdict(set)
    for op, rule in (table.RULES | table.COMPOSITES | PASSES).items():
        folder = next(folder for folder in folders_of(rule) if folder in headings)
        name = table.op_name(op).removeprefix("special_").replace("linalg_", "linalg.")
        name = "grouped_mm" if name == "_grouped_mm" else name.replace("fft_", "fft.")
        if not name.startswith("_") and name not in ("and_", "or_"):
            found[headings[folder]].add(name)
    sections = [f"\n## {name}\n\n`{'`, `'.join(sorted(found[name]))}`\n" for name in FAMILIES]
    return HEAD + "".join(sections)


if __name__ == "__main__":
    (Path(__file__).parent / "reference" / "operators.md").write_text(page(), "utf-8")
