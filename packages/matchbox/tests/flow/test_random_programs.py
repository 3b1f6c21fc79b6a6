"""Seeded random programs, to try the language in combinations that nobody thought of.

`PROGRAMS=0:20000` in the environment runs that range of seeds. A failure shows its program.
"""

import contextlib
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
COMPILES = 10 if os.environ.get("COMPILED") == "all" else 50  # One program in so many.

PRELUDE = """
import math
import random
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


class Node:
    def __init__(self, size):
        self.word, self.weight = "abcde"[size % 3 :][: size % 4], size / 7
        cuts = [(size - 1) // 3, (size - 1) // 2 - (size - 1) // 3, size - 1 - (size - 1) // 2]
        self.children = [Node(cut) for cut in cuts if cut]


TREES = [Node(size) for size in (1, 9, 4, 6, 13)]


def climb(node, v):
    states = [climb(child, v * node.weight) for child in node.children]
    return (sum(states, v) + len(node.word)).sin() if states else v


def spell(word, v):
    for letter in word:
        v = (v + ord(letter)).sin()
    return v


def descend(node, v, log):
    if len(node.children) < 2:
        if node.word == "b":
            log.append(len(log))
        return spell(node.word, v)
    left = descend(node.children[0], v, log)
    return (left - descend(node.children[-1], v.cos(), log)).tanh()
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

# Loops over `i` and `v` whose work feeds a sum, a list or a dict, and so may fork or be hoisted.
HEADS = """for i, v in enumerate(S.unbind(1)):; for v in S[0][:, None]:
    for i in range(N % 4 + 2):; for i, v in zip(numbers + [2, 3], L[:]):; for i in range(7):
    for v in L[:]:; for node in TREES[N % 5].children:; for i in map(ord, TREES[N % 5].word):"""
FEEDS = """total = total + V; total = total + V.sin() + u; less -= V.sum(); outs.append(V * u)
    outs.append(V); count += N; count += F; table[i + len(node.word)] = V.sin()
    outs.append(u.flip(1)); pairs.append((N, node.word * (i % 3), V.cos()))
    pairs.append((F, [N], u)); less -= u.norm()"""
STEPS = """u = V; u = (u + V).tanh(); u = climb(node, V); u = spell(node.word, V)
    u = x[:, i % x.size(1)]; u = V.clone(); u = descend(node, V, numbers); h = (h + V).tanh()
    h = (h * v).sin(); u = h * 2; u = V + torch.rand(2) * 0; u = V + torch.rand(2, generator=own)
    u = V * dice.random(); u = V.log() if v.min() > 0.013 else V; u = V * table.get(1, b)
    u = V * len(outs); u = sum([w * u for w in L], V).tanh()
    u = torch.stack([(v * j).sin() for j in range(i % 3 + 2)]).mean(0); u = V + 0#u *= 0.5
    u = v.clone()#u[:, 0] += N; u = V if v is b else a; u = sum(w.sin() * v for w in L) + V"""
FORKS = """items = [climb(node, V) for node in TREES[N % 5].children]; a = climb(TREES[N % 5], V)
    items = [(v * V).tanh() for v in S[0][:, None] if C]; b = descend(TREES[N % 5], V, numbers)
    items = list(map(lambda v: (v + V).sin(), L)); a = sum((v * V).sin() for v in L) + V
    items = [spell(node.word, V) for node in TREES[N % 5].children]; a = fold(S)
    numbers = [1, *[(i * N + len(L)) % 7 for i in range(N % 5)]]
    items = [V for i in range(N % 5)]; other = {i: (V * i).sin() for i in range(N % 5)}
    other = [[v * i, {'n': N}] for v in L for i in (1, 2)]
    items = [v.log() for v in L]#items = [v for v in items if not v.isnan().any()]"""


def options(text):
    return [option.strip() for option in re.split("[;\n]", text) if option.strip()]


ITEMS = {"V": ["v", "v", "u"], "N": ["i"], "F": ["node.weight"], "C": ["v.sum() > 0.013", "i % 2"]}
LEAVES = {kind: options(text.split("\n")[0]) for kind, text in GRAMMAR.items()}
FORMS = {kind: options(text) for kind, text in GRAMMAR.items()}


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.counters = 0
        self.items = {}  # More leaves, within a loop that has them.
        self.carries = seed % 5 == 0  # Whether an example may see what the one before has kept.

    def fill(self, text, depth=2, assigns=True):
        """Replace each capital with an expression of that kind."""
        # Python forbids `:=` in a comprehension's iterable, and it would be local to a lambda.
        assigns = assigns and not re.search(r"\S for |lambda", text)

        def expression(match):
            forms = (FORMS if depth and self.rng.random() < 0.6 else LEAVES)[match[0]]
            if match[0] in self.items and self.rng.random() < 0.4:
                forms = self.items[match[0]]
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

    def forking(self, where):
        """A comprehension or a recursion, or a loop that feeds some sinks."""
        if self.rng.random() < 0.35:
            return self.fill(self.rng.choice(options(FORKS)), assigns=False).split("#")
        head = self.fill(self.rng.choice(options(HEADS)), assigns=False)
        lines = [
            "i, v, node, h = 1, a, TREES[k % 5], b",
            "outs, pairs, table, count = [], [], {}, 0",
        ]
        lines += ["total, less = self.experts[0].bias[None], 0", head, "    u = v"]
        lines[:0] = ["own, dice = torch.Generator().manual_seed(k), random.Random(k)"]
        self.items = ITEMS
        if self.rng.random() < 0.5:
            lines += ["    h = (h + v).tanh()", "    u = h"]
            lines += [self.fill("    if C:", 0), "        break"] * (self.rng.random() < 0.3)
        for _ in range(self.rng.randint(1, 4)):
            kind = self.rng.choice([STEPS, STEPS, FEEDS, FEEDS, FEEDS, None])
            if kind is None:
                own = self.statements(0, where | {"break", "continue"})[:2]
                own = own if len(own) < 2 or not own[1].startswith("if") else own[:1]
            else:
                own = self.fill(self.rng.choice(options(kind)), 1, assigns=False).split("#")
            if self.rng.random() < 0.2:
                own = [self.fill("if C:", 1, assigns=False), *(f"    {line}" for line in own)]
            lines += [f"    {line}" for line in own]
        lines += [self.fill("    " + self.rng.choice(options(FEEDS)), 1, assigns=False)]
        self.items = {}
        return [
            *lines,
            "a, items, f = (total + h + less).tanh(), outs[:4], count % 1",
            "other = table, sorted(pairs, key=lambda pair: round(pair[0] + 0.013, 1))",
        ]

    def forking_program(self):
        lines = []
        for _ in range(2):
            lines += self.statements(0, set())
            own = self.forking({"raise"} if (tries := self.rng.random() < 0.3) else set())
            if tries:
                own = ["try:", *(f"    {line}" for line in own)]
                own += [
                    "except (LookupError, ArithmeticError, ValueError, AssertionError) as error:"
                ]
                own += ["    word = type(error).__name__"]
            elif self.rng.random() < 0.2:
                own = [self.fill("if C:"), *(f"    {line}" for line in own)]
            lines += own
        lines = [line.replace("inner(", "abs(") for line in lines]
        return self.model([*lines, "return a, b, f, word, other, items, numbers, acc, box.n"])

    def model(self, body):
        start = START if self.carries else START + "self.kept = None"
        head = "class Model(Base):\n    def forward(self, x):\n"
        return head + "".join(f"        {line}\n" for line in [*start.strip().split("\n"), *body])

    def program(self):
        result = f"return {', '.join(self.rng.sample(RESULTS.split(), 4))}"
        inner = ["def inner(v):", "    nonlocal a, b, x, y, n, k, f, word, last, other, items, acc"]
        inner += ["    nonlocal doubt, sound"]
        # It must not call itself, since nothing would end the recursion.
        inner += [line.replace("inner(", "abs(") for line in self.block(1, {"return V"})]
        inner += [self.fill("    return (v + V).tanh()")]
        body = self.statements(2, {result}) + self.statements(1, {result})
        needed = any("inner(" in line for line in body)
        return self.model([*inner * needed, *body, result])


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


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", SEEDS[::CHUNK])
@pytest.mark.parametrize("kind", ["program", "forking_program"])
def test_random_programs(make, prelude, tmp_path, first, kind):
    failures = []
    for seed in range(first, min(first + CHUNK, SEEDS.stop)):
        writer, path = Writer(seed), tmp_path / f"program{seed}.py"
        path.write_text(source := getattr(writer, kind)())
        torch.manual_seed(seed)
        names = dict(prelude)
        exec(compile(source, str(path), "exec"), names)
        rng = writer.rng
        lengths = [tuple(rng.randint(1, 5) for _ in range(rng.randint(2, 6))) for _ in range(2)]
        try:
            check(
                names["Model"],
                [make(own, 2) for own in lengths],
                seed % COMPILES == 1,
                writer.carries,
            )
        except Exception as error:
            error.add_note(f"Seed {seed}:\n{source}")
            failures.append(error)
    if failures:
        raise ExceptionGroup("These programs disagree with the loop.", failures)


def test_the_programs_do_fork_and_give_up(make, prelude, tmp_path):
    loops = []
    for seed in range(1, 15):
        (path := tmp_path / f"program{seed}.py").write_text(Writer(seed).forking_program())
        model = matchbox.batch(runpy.run_path(str(path), dict(prelude))["Model"]())
        with matchbox.explain() as report, contextlib.suppress(matchbox.BatchError):
            model(make((5, 2, 4), 2))
        loops += report.loops
    assert any(loop.forks and not loop.steps for loop in loops)
    assert any(loop.forks and "from the one before" in loop.reason for loop in loops)
    assert any(re.search("outlives one step|other steps|beyond its step", x.reason) for x in loops)
