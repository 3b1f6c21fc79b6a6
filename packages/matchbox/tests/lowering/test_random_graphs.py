"""Seeded random programs that Dynamo can capture, at lengths on both sides of each of their guards.

`GRAPHS=0:1000` in the environment runs that range of seeds. A failure shows its program.
"""

import os
import random
import re

import pytest
import torch

import matchbox
from matchbox.lowering import sizes

SEEDS = range(*map(int, os.environ.get("GRAPHS", "1:2").split(":")))
PRELUDE = """
import torch
import torch.nn.functional as F

w = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
table = torch.randn(64, 4, dtype=torch.float64, requires_grad=True)


def attend(q, k, **options):
    q, k = (s.unflatten(2, (2, 2)).transpose(1, 2) for s in (q, k))
    return F.scaled_dot_product_attention(q, k, k.cos(), **options).transpose(1, 2).flatten(2)


def by_hand(q, k):
    ahead = torch.arange(k.size(1)) - torch.arange(q.size(1))[:, None]
    return ((q @ k.mT + table[ahead, 0]).masked_fill(ahead > 1, -torch.inf)).softmax(2) @ k


def add_to(s, v):
    s = s * 1
    s += v
    s[..., 0] = v[:, 1]
    return s


def program(x, y):
    a, b, u, v = x, y, x.sum(1).tanh(), y.sum(1).tanh()
"""
# S: a sequence, which may be empty. T: one that is not. V: a vector. N: an int. C: a condition.
# The first line of each has the leaves.
GRAMMAR = {
    "S": """a; b; x; y
        S[:, 1:]; S[:, :-1]; S[:, :3]; S[:, -2:]; S[:, ::2]; S[:, N:]; S.flip(1); T; T
        (S @ w).tanh(); S * V; (S / (N + 1)).sin(); F.layer_norm(S, [4]); S.cumsum(1).sin()
        torch.cat([S, S], 1); (S if C else S); S.softmax(1); S.roll(1, 1); add_to(S, V)
        attend(S, T); attend(S, T, is_causal=True); by_hand(S, T); table[None, :N]
        S.mT.contiguous().mT; S.reshape(1, -1, 2).repeat(1, 1, 2); (S + a.size(1)).sin()""",
    "T": """F.pad(a, (0, 0, 0, 1)); torch.cat([u[:, None], b], 1)
        F.pad(S, (0, 0, 1, N)); torch.cat([S, V[:, None]], 1); T * V""",
    "V": """u; v; w[:1]
        S.sum(1).tanh(); T.mean(1); T[:, -1]; T[:, 0]; T.amax(1); T.max(1).values; T.logsumexp(1)
        (V * V).sin(); (V if C else V); V / (N + 1); (V @ w).tanh()
        F.cross_entropy((t := T)[0], torch.arange(t.size(1)) % 4) * V; table[N][None]""",
    "N": """x.size(1); y.size(1); 1; 2
        S.size(1) // 2; x.size(1) % 3; min(N, 3); max(N - 2, 0); N + 1""",
    "C": """x.size(1) > 3; y.size(1) == 1; x.size(1) == y.size(1); x.size(1) % 2 == 0
        N < N; S.size(1) > 2; (C and C); (not C)""",
}


def fill(rng, text, depth):
    def expand(match):
        lines = GRAMMAR[match[0]].split("\n")
        choices = [own for line in (lines[1:] if depth else lines[:1]) for own in line.split(";")]
        return f"({fill(rng, rng.choice(choices).strip(), rng.randrange(depth or 1))})"

    return re.sub(r"(?<![.\w])[STVNC]\b", expand, text)


def write(rng):
    statements = ["a = S", "b = S", "u = V", "v = V", "if C: a = S", "if C: return a, V"]
    lines = [*rng.choices(statements, k=3), "return S, V, a, u, N"]
    return PRELUDE + "".join(f"    {fill(rng, line, 2)}\n" for line in lines)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(make, check, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    (path := tmp_path / "program.py").write_text(source := write(rng))
    monkeypatch.setitem(sizes._GROUP_COST, "cpu", 0 if seed % 3 == 2 else 10**6)
    exec(compile(source, str(path), "exec"), names := {})
    lengths = [[*rng.sample(range(8), 8), *rng.choices(range(2, 8), k=3)] for _ in "xy"]
    batches = [
        tuple(make(tuple(own[part]), 4) for own in lengths) for part in (slice(8), slice(7, 11))
    ]
    backend = "aot_eager" if seed % 8 == 7 else "eager"
    compiled = torch.compile(matchbox.batch(names["program"]), backend=backend)
    try:
        parameters = names["w"], names["table"]
        found = check(names["program"], *batches, compiled=compiled, parameters=parameters)
        assert not any("raised" in reason or "gave" in reason for reason in found.values()), found
    except Exception as error:
        error.add_note(f"Seed {seed}:\n{source[len(PRELUDE) :]}")
        raise
