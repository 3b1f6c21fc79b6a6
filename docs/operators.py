"""Write operators.md, beside this file, from Matchbox's table of rules."""

import collections
import functools
import inspect
from pathlib import Path

import matchbox.rules.table as table

# Each heading, with the modules of `matchbox.rules` whose ops stand under it.
FAMILIES = {
    "Elementwise": "elementwise",
    "Constructors and random draws": "creation draws",
    "Reductions, scans and order": "reductions scans ordering",
    "Products and distances": "products distances",
    "Shapes": "shapes expansions rearranging diagonals joins splits",
    "Indexing, gathers and scatters": "indexing gathers",
    "Layers": "layers dropout norms",
    "Convolution, pooling and resampling": "convolution pooling resampling borders patches",
    "Attention and recurrent layers": "attention multihead recurrent",
    "Losses": "losses ctc",
    "Properties": "facts",
    "Autograd": "gradients",
}
HEAD = """\
# Ops that have a rule

These ops run once for a whole batch. A name stands for the function, the method, the operator, the
in-place form and the modules that call it. Any other op, or one whose arguments its rule does not
cover, [falls back](batching.md#speed-rules-and-the-fallback), with the same result.

`python docs/operators.py` writes this page from the table of rules.

| Family | Ops |
|---|---|
"""


def modules_of(rule):
    """The modules that a rule and the functions that it wraps are written in."""
    if isinstance(rule, functools.partial):
        return [module for part in (rule.func, *rule.args) for module in modules_of(part)]
    if not inspect.isfunction(rule) or not rule.__module__.startswith("matchbox."):
        return []
    inner = [module for cell in rule.__closure__ or () for module in modules_of(cell.cell_contents)]
    return [rule.__module__.rpartition(".")[2], *inner]


def page():
    headings = {module: name for name, modules in FAMILIES.items() for module in modules.split()}
    found = collections.defaultdict(set)
    for op, rule in (table.RULES | table.PASSES).items():
        module = next(module for module in modules_of(rule) if module in headings)
        name = table.op_name(op).removeprefix("special_").replace("linalg_", "linalg.")
        if not name.startswith("_") and name not in ("and_", "or_"):
            found[headings[module]].add(name)
    rows = [f"| {name} | `{'`, `'.join(sorted(found[name]))}` |\n" for name in FAMILIES]
    return HEAD + "".join(rows)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
