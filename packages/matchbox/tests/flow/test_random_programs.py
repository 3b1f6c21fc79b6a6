"""Seeded random programs, to try the language in combinations that nobody thought of.

`PROGRAMS=0:20000` in the environment runs that range of seeds. A failure shows its program.
"""

import os
import random
import re
import runpy

import pytest
import torch

import matchbox
from matchbox.testing import assert_matches_loop

SEEDS = range(*map(int, os.environ.get("PROGRAMS", "0:300").split(":")))
CHUNK = 20

PRELUDE = """
import math
import types

import torch
from torch import nn


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 2, dtype=torch.float64) for _ in range(3))
        self.table, self.tables, self.kept = torch.zeros(0, 1), {}, None

    def forward(self, v):
        return v.tanh() if v.sum() > 0.013 else self.experts[0](v)

    def placed(self, s):
        if s.size(1) > len(self.table):
            self.table = torch.arange(s.size(1)).sin()[:, None]
        return s + self.table[: s.size(1)]

    def scaled(self, s):
        if s.size(1) not in self.tables:
            self.tables[s.size(1)] = torch.arange(s.size(1))[:, None] / (s.size(1) + 1)
        return s * self.tables[s.size(1)]


@torch.compile(backend="eager", fullgraph=True, dynamic=True)
def wave(v):
    return v.sin().cos()


def divided(v, n):
    return (v / n).tanh(), n != 0


def logarithm(v):
    return v.log().tanh(), v.min() > 0.013


def fold(s):
    if s.size(1) < 2:
        return s.sum(1)
    return (fold(s[:, : s.size(1) // 2]) - fold(s[:, s.size(1) // 2 :])).tanh()


def checked(v):
    for value in v[0]:
        if value > 0.71:
            raise ValueError("large")
    return v * 2
"""
START = """
a, b, y = x.sum(1).tanh(), x[:, 0], x.flip(1)
n, k, f, word, last, other = 0, x.size(1), 0.5, "", None, x
items, numbers, acc, counts, seen = [], [1], x.new_zeros(1, 2), {}, set()
state, box = {"v": b, "n": 0}, types.SimpleNamespace(v=a, n=1)
doubt, sound = b.sqrt(), b.min() > 0.013
"""
RESULTS = "a b x y n k f word last other items numbers acc state box.v box.n counts"

# V: a vector, S: a sequence of them, N: an int, F: a float, C: a condition, L: a list of vectors.
# The first line of each has the leaves. Odd thresholds keep rounding from deciding a branch.
GRAMMAR = {
    "V": """a; b; a; b; state['v']; box.v; acc.clone()
        (V + V).tanh(); V.sin() * V.cos(); (V * N).sin(); (V - F).tanh(); S.sum(1).tanh()
        (V if C else V); (items[-1] if items else V); (V if last is None else last); fold(S)
        self.experts[N % 3](V).tanh(); super(Model, self).forward(V); (lambda v: v * a.cos())(V)
        sum(L, V).tanh(); (torch.stack(items).mean(0) if len(items) > 1 else V)
        (y[:, N % y.size(1)] if y.size(1) else V); (b := V); V.flip(1); wave(V)
        (doubt if sound else V); (doubt if sound else V)
        (V if self.kept is None else self.kept)""",
    "S": """x; y
        S[:, 1:]; S[:, :N]; S[:, ::2]; S.flip(1); torch.cat([S, V[:, None]], 1)[:, -5:]
        (S * V[:, None]).tanh(); (S if C else S); torch.stack([V, *L], 1)[:, :4]
        self.placed(S); self.scaled(S)""",
    "N": """n; k; 1; 2; x.size(1); len(items); state['n']; box.n; len(y[0])
        (N + N) % 7; N * N % 5; abs(N - N); N // 2; min(N, N); max(N, 2); int(C); S.size(1)
        int(F * 2 + 0.113) % 4; (V + torch.arange(2) * 0.013).argmax().item(); len(L); len(word) % 5
        (N if C else N); (N or N); (N and N); sum(numbers) % 6; math.gcd(N, 6); (k := N)
        sum(1 for v in L if v[0, 0] > 0.013); numbers[N % len(numbers)]; max(numbers) % 5
        counts.get(N, 0); len(seen); next((i for i in numbers if i > N), 0) % 6; numbers.count(N)
        len({i % 3 for i in numbers}); sum(counts.values()) % 4; round(F + 0.113) % 3""",
    "F": """f; 0.25
        V[0, 1].item(); float(V.mean().detach()); math.sin(F); math.sqrt(N); N / 3; abs(F) % 2
        max(F, F); (F - F) / 2; (F if C else N); math.floor(F + 0.113)""",
    "C": """a.sum() > 0.013; b[0, 1] > 0.013; n % 2 == 1; k > 2; last is None; x.size(1) > 2
        V.sum() > 0.013; V[0, 0] > V[0, 1] + 0.013; N < N; N == N; (0 < N <= N); F > 0.313
        (C and C); (C or C); (not C); bool(L); N in (1, 3); word == 'a'; (S > 0.713).any()
        any(v.sum() > 0.513 for v in L); all(i != N for i in numbers); N in seen; N in counts
        isinstance(last, torch.Tensor)""",
    "L": """items; list(x.unbind(1))
        L[1:]; L[::-1]; (L + L)[:4]; [V, V]; [(v * V).tanh() for v in L if C]; list(S.unbind(1))
        [V for _ in range(N % 3)]; [u - v for u, v in zip(L, L)]; (L if C else [])
        sorted(L, key=lambda v: v[0, 0].item() // 0.513)""",
}
SIMPLE = """a = V; b = V; a = b = V; a, b = V, a; (a, n), k = (V, N), N; last = V; last = None
    n = N; k = N; n += 1; k *= 2; k %= 5; f = F; f -= 0.5; word += 'a'; word = str(N); word = f'{n}'
    box.v: torch.Tensor = V
    x = S; y = S; other = V; other = S[0]; other = N; other = V.sum(); other = (V, N)
    items.append(V); items = L[:]; items += L[:2]; items.reverse(); items.insert(0, V)
    b = items.pop() if items else V; numbers.append(N); numbers[0] = N; numbers[-1] += 1
    a, *items = [V, *L]; acc += V; acc[:, N % 2] = V[:, 0]; acc[0, 1] -= F
    counts[N] = N; counts.pop(N, None); seen.add(N); numbers.sort(); del items[1:]
    state['v'] = V; state['n'] += N; box.v = V; box.n = (box.n + N) % 9; a = inner(V); inner(V)
    doubt, sound = divided(V, N); doubt, sound = logarithm(V); self.kept = V.detach()"""
# These may raise, so they stand only where a handler waits.
RISKY = """a = checked(V); b = V + checked(V); a = items.pop(); b = x[:, N]; n = 6 // N
    assert C; assert C, 'no'; k = {0: 1, 2: 3}[N]; f = math.sqrt(F + 0.013); b = L[N]
    k = counts[N]; items = [checked(v) for v in L]; a, b = L"""
LOOPS = """for b in S.unbind(1); for b in S[0][:, None]; for n in range(N % 4); for a in L[:]
    for n, b in enumerate(S.unbind(1)); for a, b in zip(L[:], S.unbind(1)); for y in S.split(2, 1)
    for b in reversed(S.unbind(1)); for k in reversed(range(1, N % 5)); for k in numbers[:3]
    for n, k in list(counts.items())
    for a in (v.sin() for v in list(x.unbind(1)) if v[0, 0] > -0.513)"""
PATTERNS = {
    "N": "0; 1 | 2; 3 if C; int(k) if k > 1; _",
    "L[:]": "[]; [a]; [b, _] if C; [a, *items]; [*_, b]",
    "(N, last)": "(0, None); (n, None) if C; (_, torch.Tensor() as a); (1 | 2, _)",
}


def options(text):
    return [option.strip() for option in re.split("[;\n]", text) if option.strip()]


LEAVES = {kind: options(text.split("\n")[0]) for kind, text in GRAMMAR.items()}
FORMS = {kind: options(text) for kind, text in GRAMMAR.items()}


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.counters = 0
        self.carries = seed % 5 == 0  # Whether an example may see what the one before has kept.

    def fill(self, text, depth=2, assigns=True):
        """Replace each capital with an expression of that kind."""
        # Python forbids `:=` in a comprehension's iterable, and it would be local to a lambda.
        assigns = assigns and not re.search(r"\S for |lambda", text)

        def expression(match):
            forms = (FORMS if depth and self.rng.random() < 0.6 else LEAVES)[match[0]]
            form = self.rng.choice([form for form in forms if assigns or ":=" not in form])
            filled = self.fill(form, depth - 1, assigns)
            return f"({filled})" if " " in form or form[0].isdigit() else filled

        return re.sub(r"\b[VSNFCL]\b(?!\w)", expression, text)

    def pick(self, text):
        return self.fill(self.rng.choice(options(text)))

    def block(self, depth, where):
        return [f"    {line}" for line in self.statements(depth, where)]

    def statements(self, depth, where):
        """`where` holds the jumps that are allowed, and "raise" if a handler waits."""
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            kinds = ["simple"] * 3 + ["jump"] + ["risky"] * 2 * ("raise" in where)
            kinds += [
                "branch",
                "branch",
                "each",
                "each",
                "repeat",
                "attempt",
                "match",
                "manage",
            ] * bool(depth)
            lines += getattr(self, self.rng.choice(kinds))(depth - 1, where)
        return lines

    def simple(self, depth, where):
        return [self.pick(SIMPLE)]

    def risky(self, depth, where):
        return [self.pick(RISKY)]

    def jump(self, depth, where):
        jump = self.rng.choice(sorted(where) or ["pass"])
        jump = "raise KeyError(N)" if jump == "raise" else jump
        return [self.fill("if C:"), self.fill(f"    {jump}")]

    def otherwise(self, depth, where):
        return ["else:", *self.block(depth, where)] if self.rng.random() < 0.35 else []

    def branch(self, depth, where):
        lines = [self.fill("if C:"), *self.block(depth, where)]
        if self.rng.random() < 0.3:
            lines += [self.fill("elif C:"), *self.block(depth, where)]
        return lines + self.otherwise(depth, where)

    def each(self, depth, where):
        body = self.block(depth, where | {"break", "continue"})
        return [self.pick(LOOPS) + ":", *body, *self.otherwise(depth, where)]

    def repeat(self, depth, where):
        self.counters += 1
        count = f"i{self.counters}"
        head = [f"{count} = 0", self.fill(f"while ({count} := {count} + 1) < 4 and C:")]
        body = self.block(depth, where | {"break", "continue"})
        return head + body + self.otherwise(depth, where)

    def attempt(self, depth, where):
        handles = self.rng.random() < 0.75
        lines = ["try:", *self.block(depth, where | {"raise"} if handles else where)]
        if handles:
            if self.rng.random() < 0.5:
                lines += ["except KeyError as error:", "    n = error.args[0] % 5"]
                lines += self.block(0, where)
            lines += ["except (LookupError, ArithmeticError, ValueError, AssertionError):"]
            lines += self.block(depth, where)
            if "raise" in where and self.rng.random() < 0.3:
                lines += [self.fill("    if C:"), "        raise"]
            lines += self.otherwise(depth, where)
        if not handles or self.rng.random() < 0.25:
            lines += ["finally:", *self.block(0, where & {"raise"})]
        return lines

    def match(self, depth, where):
        subject = self.rng.choice(list(PATTERNS))
        cases, lines = options(PATTERNS[subject]), [self.fill(f"match {subject}:")]
        for index in sorted(self.rng.sample(range(len(cases)), 2)):
            lines += [self.fill(f"    case {cases[index]}:")]
            lines += [f"    {line}" for line in self.block(depth, where)]
        return lines

    def manage(self, depth, where):
        if self.rng.random() < 0.5:
            return ["with torch.no_grad():", self.fill("    other = V.tanh()", assigns=False)]
        return ["with torch.enable_grad():", *self.block(depth, where)]

    def program(self):
        result = f"return {', '.join(self.rng.sample(RESULTS.split(), 4))}"
        inner = ["def inner(v):", "    nonlocal a, b, x, y, n, k, f, word, last, other, items, acc"]
        inner += ["    nonlocal doubt, sound"]
        # It must not call itself, since nothing would end the recursion.
        inner += [line.replace("inner(", "abs(") for line in self.block(1, {"return V"})]
        inner += [self.fill("    return (v + V).tanh()")]
        body = self.statements(2, {result}) + self.statements(1, {result})
        needed = any("inner(" in line for line in body)
        start = START if self.carries else START + "self.kept = None"
        lines = [*start.strip().split("\n"), *inner * needed, *body, result]
        head = "class Model(Base):\n    def forward(self, x):\n"
        return head + "".join(f"        {line}\n" for line in lines)


@pytest.fixture(scope="module")
def prelude(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "prelude.py"
    path.write_text(PRELUDE)
    return runpy.run_path(str(path))


def check(cls, batches, compiles, carries):
    """One model gets the batches in turn, and another, with the same weights, their examples."""
    looped, model = cls(), matchbox.batch(cls())
    model.experts = looped.experts
    batched = torch.compile(model, backend="eager") if compiles else model

    def run(x):
        return (batched if isinstance(x, matchbox.MaskedBatch) else looped)(x)

    for x in batches:
        try:
            assert_matches_loop(run, x, parameters=looped.parameters())
        except matchbox.BatchError as error:
            if not carries or not re.search("'kept' of this Model|an earlier batch", str(error)):
                raise
            return


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", SEEDS[::CHUNK])
def test_random_programs(make, prelude, tmp_path, first):
    failures = []
    for seed in range(first, min(first + CHUNK, SEEDS.stop)):
        writer, path = Writer(seed), tmp_path / f"program{seed}.py"
        path.write_text(source := writer.program())
        torch.manual_seed(seed)
        names = dict(prelude)
        exec(compile(source, str(path), "exec"), names)
        rng = writer.rng
        lengths = [tuple(rng.randint(1, 5) for _ in range(rng.randint(2, 6))) for _ in range(2)]
        try:
            check(names["Model"], [make(own, 2) for own in lengths], seed % 2, writer.carries)
        except Exception as error:
            error.add_note(f"Seed {seed}:\n{source}")
            failures.append(error)
    if failures:
        raise ExceptionGroup("These programs disagree with the loop.", failures)
