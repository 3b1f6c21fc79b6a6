"""Seeded random programs, to try the statements in combinations that nobody thought of."""

import random
import runpy

import pytest

import matchbox
from matchbox.testing import assert_matches_loop

CONDITIONS = [
    "a.sum() > 0",
    "b[0, 1] > a[0, 0]",
    "n % 2",
    "x.size(1) > n",
    "len(items) > 1 and items[-1].sum() > 0",
    "last is None or not n",
    "True",
]
SIMPLE = [
    "a = (a + b).tanh()",
    "b = b * 0.5 + n",
    "a, b = b, a",
    "n += 1",
    "n = len(items)",
    "items.append(a)",
    "b = items.pop() if items else -b",
    "last = a",
    "a = a - last if last is not None else a",
    "x = x[:, 1:]",
    "b = b + x.sum(1)",
    "state['count'] += n",
]


def block(rng, depth, in_loop):
    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["simple", "simple", "jump", "if", "for", "while"][: 6 if depth else 3])
        if kind == "simple":
            lines.append(rng.choice(SIMPLE))
        elif kind == "jump":
            jump = rng.choice(["return a, n", *["break", "continue"] * 2 * in_loop])
            lines += [f"if {rng.choice(CONDITIONS)}:", f"    {jump}"]
        else:
            counter = f"i{depth}"
            heads = {
                "if": [f"if {rng.choice(CONDITIONS)}:"],
                "for": [rng.choice(["for b in x.unbind(1):", "for n in range(x.size(1)):"])],
                "while": [
                    f"{counter} = 0",
                    f"while {counter} < 3 and ({rng.choice(CONDITIONS)}):",
                    f"    {counter} += 1",
                ],
            }
            lines += heads[kind] + indent(block(rng, depth - 1, in_loop or kind != "if"))
            if rng.random() < 0.4:
                lines += ["else:", *indent(block(rng, depth - 1, in_loop))]
    return lines


def indent(lines):
    return [f"    {line}" for line in lines]


@pytest.mark.parametrize("seed", range(60))
def test_random_program(make, tmp_path, seed):
    rng = random.Random(seed)
    results = rng.sample(["a", "b", "n", "items", "last", "x", "state"], 3)
    body = [
        "a, b, n, items, last, state = x.sum(1), x[:, 0], 0, [], None, {'count': 0}",
        *block(rng, 3, False),
        *block(rng, 2, False),
        f"return {', '.join(results)}",
    ]
    path = tmp_path / "program.py"
    path.write_text("\n".join(["def program(x):", *indent(body)]))
    program = matchbox.batch(runpy.run_path(str(path))["program"])
    assert_matches_loop(program, make((3, 1, 4, 2, 4, 1), 2), strict=True)
