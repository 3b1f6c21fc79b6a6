"""Trees, nested loops, charts and search under matchbox, against the loop and against experts.

Every contender starts from a list of examples, and runs forward and backward. Words on the command
line pick programs, or `growth`.
"""

import functools
import statistics
import sys
import tracemalloc
from collections.abc import Callable

import dynamic_programs as programs
import torch
from batching import peak_tensor_bytes
from dynamic_programs import Node, Program, seeded
from timing import FLAT, figure, race, report
from torch import Tensor

import matchbox

# The least speed over each peer's.
TARGETS = {
    "tree_lstm": {"loop": 12, "expert": 0.6},
    "char_tagger": {"loop": 15},
    "crf": {"loop": 6, "expert": 0.6},
    "gru_loop": {"expert": 1},
    "adaptive_ode": {"loop": 12},
    "seq2seq": {"loop": 5},
    "inside": {"loop": 5},
    "beam_search": {"loop": 2},
}
MEDIAN = 7  # Of those.
TUNED_ON = ["parser", "alignment", "suppression", "episode"]
HELD_OUT = ["module_network", "pointer_tour", "viterbi", "molecules"]


def contenders(program: Program) -> dict[str, Callable[[], object]]:
    function, examples = program.function, program.examples
    decorated = matchbox.batch(function)
    runs = {
        "matchbox": lambda: decorated(*map(matchbox.each, zip(*examples, strict=True))),
        "loop": lambda: [function(*example) for example in examples],
        "matchbox.map": lambda: matchbox.map(function, *zip(*examples, strict=True)),
    }
    if program.expert:
        runs["expert"] = lambda: program.expert(examples)
    return runs


def step(program: Program, run: Callable[[], object]) -> tuple[object, tuple[Tensor, ...]]:
    """The results, and the gradients of their sum for the parameters and the examples."""
    results = run()
    if not program.parameters:
        return results, ()
    if isinstance(results, matchbox.MaskedBatch):
        total = results.batch_sum()
    else:
        total = torch.stack(results) if isinstance(results, list) else results
    inputs = [x for example in program.examples for x in example if getattr(x, "requires_grad", 0)]
    return results, torch.autograd.grad(total.sum(), [*program.parameters, *inputs])


def check(program: Program, runs: dict[str, Callable[[], object]]) -> None:
    expected, gradients = step(program, runs["loop"])
    for name in runs.keys() - {"loop"}:
        results, own = step(program, runs[name])
        results = results.examples() if name == "matchbox" else list(results)
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(own, gradients, rtol=1e-3, atol=1e-3)


def against_the_loop(name: str) -> float:
    program = seeded(getattr(programs, name))
    runs = contenders(program)
    check(program, runs)
    seconds = race({peer: functools.partial(step, program, run) for peer, run in runs.items()}, 11)
    targets = TARGETS.get(name, {"loop": 1})
    report(f"`{name}`: {program.title}", seconds, "matchbox", targets=targets)
    return seconds["loop"] / seconds["matchbox"]


def nodes(value: Node | list[str]) -> int:
    """The nodes of a tree, or the letters of a sentence."""
    if isinstance(value, Node):
        return 1 + sum(map(nodes, value.children))
    return sum(map(len, value))


def peak_bytes(run: Callable[[], object]) -> int:
    """The peak of the tensors plus that of Python's objects and NumPy's arrays."""
    tracemalloc.start()
    run()
    _, objects = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return objects + peak_tensor_bytes(run)


def growth(name: str, unit: str) -> None:
    build = getattr(programs, name)
    small = seeded(build)
    cases = {
        "": small,
        "ten times as many examples": seeded(build, count=10 * len(small.examples)),
        "examples ten times as large": seeded(build, scale=10),
    }
    runs = {
        case: functools.partial(step, program, contenders(program)["matchbox"])
        for case, program in cases.items()
    }
    costs = {"Time": race(runs, 5), "Peak memory": {k: peak_bytes(run) for k, run in runs.items()}}
    sizes = {case: sum(nodes(x[0]) for x in program.examples) for case, program in cases.items()}
    for cost, spent in costs.items():
        for case in filter(None, cases):
            ratio = (spent[case] / sizes[case]) / (spent[""] / sizes[""])
            title = f"{cost} for each {unit}, with {case}: `{name}`"
            figure(title, ratio, "times as much", at_most=FLAT)


def main() -> None:
    known = [*TARGETS, *TUNED_ON, *HELD_OUT, "growth"]
    names = sys.argv[1:] or known
    if not set(names) <= set(known):
        sys.exit(f"Pick workloads from: {' '.join(known)}.")
    speeds = [against_the_loop(name) for name in TARGETS if name in names]
    if len(speeds) == len(TARGETS):
        title = "The median speed of the eight programs"
        figure(title, statistics.median(speeds), "times the loop's", at_least=MEDIAN)
    for name in [*TUNED_ON, *HELD_OUT]:
        if name in names:
            against_the_loop(name)
    if "growth" in names:
        growth("tree_lstm", "node")
        growth("char_tagger", "letter")


if __name__ == "__main__":
    main()
