"""Programs whose work depends on the example, written for one as a user would. None uses Matchbox.

An expert is the same computation batched by hand, and gives the stacked results.
"""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence


class Program(NamedTuple):
    title: str
    function: Callable[..., Tensor]
    examples: list[tuple]  # The arguments of each.
    parameters: list[Tensor]
    expert: Callable[[list[tuple]], Tensor] | None = None


def seeded(build, **sizes):
    torch.manual_seed(0)
    random.seed(0)
    return build(**sizes)


def lengths(count, median, most):
    draws = (random.lognormvariate(math.log(median), 0.5) for _ in range(count))
    return [min(most, max(2, round(draw))) for draw in draws]


def parameters(*modules):
    return [p for module in modules for p in module.parameters()]


def gru_loop(count=128, width=128):
    cell = nn.GRUCell(width, width)

    def encode(x):
        h = torch.zeros(width)
        for step in x:
            h = cell(step, h)
        return h

    def expert(examples):
        packed = pack_sequence([x for (x,) in examples], enforce_sorted=False)
        h, finished = torch.zeros(len(examples), width), []
        for step in packed.data.split(packed.batch_sizes.tolist()):
            if len(step) < len(h):
                h, done = h.split([len(step), len(h) - len(step)])
                finished.append(done)
            h = cell(step, h)
        return torch.cat([h, *reversed(finished)])[packed.unsorted_indices]

    examples = [(torch.randn(n, width),) for n in lengths(count, 24, 100)]
    title = f"A GRUCell over the rows of {count} sequences, width {width}"
    return Program(title, encode, examples, parameters(cell), expert)


class Node:
    def __init__(self, word, children):
        self.word, self.children = word, children


def random_tree(size, words):
    """A dependency tree: a random head, with up to two subtrees on each side."""
    left = random.randrange(size)
    parts = []
    for side in (left, size - 1 - left):
        cut = random.randint(0, side)
        parts += [cut, side - cut]
    return Node(random.randrange(words), [random_tree(n, words) for n in parts if n])


def tree_lstm(count=64, width=128, words=1000, scale=1):
    """Child-Sum TreeLSTM (Tai et al., 2015), by recursion over Python objects."""
    embed = nn.Embedding(words, width)
    from_word = nn.Linear(width, 4 * width)
    from_sum, from_child = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def visit(node):
        states = [visit(child) for child in node.children]
        gates, forget = from_word(embed.weight[node.word]).split([3 * width, width])
        total, kept = torch.zeros(width), torch.zeros(width)
        for h, c in states:
            total = total + h
            kept = kept + torch.sigmoid(forget + from_child(h)) * c
        admit, show, new = (gates + from_sum(total)).chunk(3)
        c = admit.sigmoid() * new.tanh() + kept
        return show.sigmoid() * c.tanh(), c

    def encode(tree):
        return visit(tree)[0]

    def expert(examples):
        """All nodes of one height at once, with one input projection for the whole forest."""
        levels = []

        def place(node):
            below = [place(child) for child in node.children]
            height = 1 + max((level for level, _ in below), default=-1)
            if height == len(levels):
                levels.append([])
            levels[height].append((node.word, below))
            return height, len(levels[height]) - 1

        roots = [place(tree) for (tree,) in examples]
        sizes = [len(level) for level in levels]
        starts = [sum(sizes[:i]) for i in range(len(sizes))]
        inputs = from_word(embed(torch.tensor([word for level in levels for word, _ in level])))
        hs, cs = [], []
        for level, x in zip(levels, inputs.split(sizes), strict=True):
            gates, forget = x.split([3 * width, width], 1)
            if hs:
                edges = [(i, starts[a] + b) for i, (_, below) in enumerate(level) for a, b in below]
                parent, child = torch.tensor(edges).unbind(1)
                h, c = torch.cat(hs).index_select(0, child), torch.cat(cs).index_select(0, child)
                zero = x.new_zeros(len(x), width)
                keep = torch.sigmoid(forget.index_select(0, parent) + from_child(h))
                gates = gates + from_sum(zero.index_add(0, parent, h))
                kept = zero.index_add(0, parent, keep * c)
            else:
                gates, kept = gates + from_sum.bias, 0
            admit, show, new = gates.chunk(3, 1)
            cs.append(admit.sigmoid() * new.tanh() + kept)
            hs.append(show.sigmoid() * cs[-1].tanh())
        return torch.cat(hs)[torch.tensor([starts[a] + b for a, b in roots])]

    trees = [(random_tree(n, words),) for n in lengths(count, 18 * scale, 60 * scale)]
    title = f"A recursive TreeLSTM on {count} trees, width {width}"
    return Program(title, encode, trees, parameters(embed, from_word, from_sum, from_child), expert)


def crf(count=64, tags=16):
    """A linear-chain CRF's negative log-likelihood, from emission scores."""
    moves, first = nn.Parameter(torch.randn(tags, tags)), nn.Parameter(torch.randn(tags))

    def loss(scores, labels):
        alpha, gold = first + scores[0], first[labels[0]] + scores[0, labels[0]]
        for t in range(1, len(scores)):
            alpha = torch.logsumexp(alpha[:, None] + moves, 0) + scores[t]
            gold = gold + moves[labels[t - 1], labels[t]] + scores[t, labels[t]]
        return torch.logsumexp(alpha, 0) - gold

    def expert(examples):
        scores, labels = (pad_sequence(list(column)) for column in zip(*examples, strict=True))
        real = torch.arange(len(scores))[:, None] < torch.tensor([len(x) for x, _ in examples])
        gold = first[labels[0]] + (scores.gather(2, labels[..., None])[..., 0] * real).sum(0)
        gold = gold + (moves[labels[:-1], labels[1:]] * real[1:]).sum(0)
        head, *rest = scores.unbind(0)
        alpha = first + head
        for step, running in zip(rest, real[1:, :, None], strict=True):
            alpha = torch.where(running, (alpha[..., None] + moves).logsumexp(1) + step, alpha)
        return alpha.logsumexp(1) - gold

    examples = [
        (torch.randn(n, tags, requires_grad=True), torch.randint(tags, (n,)))
        for n in lengths(count, 20, 80)
    ]
    title = f"A CRF's loss on {count} sentences, {tags} tags"
    return Program(title, loss, examples, [moves, first], expert)


def char_tagger(count=32, width=64, tags=16, scale=1):
    """A BiLSTM tagger that spells out each word (Ling et al., 2015). It takes lists of strings."""
    letters, spell = nn.Embedding(128, 32), nn.LSTMCell(32, width)
    context, out = nn.LSTM(width, width, bidirectional=True), nn.Linear(2 * width, tags)

    def read(word):
        h, c = torch.zeros(width), torch.zeros(width)
        for letter in letters(torch.tensor([ord(letter) for letter in word])):
            h, c = spell(letter, (h, c))
        return h

    def loss(words, labels):
        states, _ = context(torch.stack([read(word) for word in words]))
        return F.cross_entropy(out(states), labels, reduction="sum")

    def sentence(size):
        return ["".join(random.choices("abcdefghij", k=n)) for n in lengths(size, 4, 14)]

    sizes = lengths(count, 18 * scale, 60 * scale)
    examples = [(sentence(n), torch.randint(tags, (n,))) for n in sizes]
    title = f"A tagger that spells each word of {count} sentences, width {width}"
    return Program(title, loss, examples, parameters(letters, spell, context, out))


def seq2seq(count=32, width=128, words=1000):
    """Teacher forcing with attention, and an output layer and a loss inside the loop."""
    embed, encoder = nn.Embedding(words, width), nn.GRU(width, width)
    cell, out = nn.GRUCell(2 * width, width), nn.Linear(width, words)

    def loss(source, target):
        memory, last = encoder(embed(source))
        h, total = last[0], 0
        for word, following in zip(target[:-1], target[1:]):
            context = torch.softmax(memory @ h, 0) @ memory
            h = cell(torch.cat([embed(word), context]), h)
            total = total + F.cross_entropy(out(h), following)
        return total

    pairs = zip(lengths(count, 15, 50), lengths(count, 15, 50), strict=True)
    examples = [(torch.randint(words, (m,)), torch.randint(words, (n,))) for m, n in pairs]
    title = f"A decoder with attention on {count} sentence pairs, width {width}"
    return Program(title, loss, examples, parameters(embed, encoder, cell, out))


def beam_search(count=32, width=64, words=200, beam=4, limit=12):
    """Hypotheses are tuples in a list, which is sorted by Python floats."""
    embed, cell, out = nn.Embedding(words, width), nn.GRUCell(width, width), nn.Linear(width, words)
    out.weight.data *= 4
    out.bias.data[1] = 2.5

    @torch.no_grad()
    def search(h):
        hypotheses = [(0.0, [0], h)]
        for _ in range(limit):
            candidates = []
            for score, tokens, state in hypotheses:
                if tokens[-1] == 1:
                    candidates.append((score, tokens, state))
                    continue
                state = cell(embed(torch.tensor(tokens[-1])), state)
                gains, choices = out(state).log_softmax(0).topk(beam)
                for gain, choice in zip(gains.tolist(), choices.tolist()):
                    candidates.append((score + gain, tokens + [choice], state))
            hypotheses = sorted(candidates, key=lambda candidate: -candidate[0])[:beam]
            if all(tokens[-1] == 1 for _, tokens, _ in hypotheses):
                break
        return torch.tensor(hypotheses[0][1])

    title = f"Beam search with {beam} hypotheses from {count} states, forward only"
    return Program(title, search, [(torch.randn(width),) for _ in range(count)], [])


def inside(count=32, symbols=8, words=100):
    """The inside algorithm of a PCFG, with the chart in a dict."""
    rules = nn.Parameter(torch.randn(symbols, symbols, symbols))
    lexicon = nn.Embedding(words, symbols)

    def partition(tokens):
        n, leaves = len(tokens), lexicon(tokens)
        chart = {(i, i + 1): leaves[i] for i in range(n)}
        for size in range(2, n + 1):
            for i in range(n - size + 1):
                j = i + size
                splits = [chart[i, k][:, None] + chart[k, j] for k in range(i + 1, j)]
                pairs = torch.stack(splits).logsumexp(0)
                chart[i, j] = (rules + pairs).logsumexp((1, 2))
        return chart[0, n][0]

    examples = [(torch.randint(words, (n,)),) for n in lengths(count, 8, 16)]
    title = f"The inside algorithm on {count} sentences, {symbols} symbols"
    return Program(title, partition, examples, [rules, lexicon.weight])


def adaptive_ode(count=64, width=32, tolerance=1e-3):
    """Bogacki-Shampine steps of a neural ODE, with the step size a Python float."""
    field = nn.Sequential(nn.Linear(width, 64), nn.Tanh(), nn.Linear(64, width)).double()
    field[2].weight.data *= 4

    def solve(y, end):
        t, dt, k1 = 0.0, 0.1, field(y)
        while t < end:
            dt = min(dt, end - t)
            k2 = field(y + dt / 2 * k1)
            k3 = field(y + 3 * dt / 4 * k2)
            ahead = y + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
            k4 = field(ahead)
            error = (dt * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72).norm().item() / tolerance
            if error <= 1:
                t, y, k1 = t + dt, ahead, k4
            dt *= min(5.0, max(0.2, 0.9 * (error + 1e-12) ** (-1 / 3)))
        return y

    examples = [(torch.randn(width).double(), random.uniform(0.5, 4)) for _ in range(count)]
    title = f"An adaptive ODE solver from {count} states, width {width}"
    return Program(title, solve, examples, parameters(field))


def parser(count=64, width=64, words=1000):
    embed, score, join = (
        nn.Embedding(words, width),
        nn.Linear(3 * width, 3),
        nn.Linear(2 * width, width),
    )
    empty = nn.Parameter(torch.randn(width))

    def loss(tokens, actions):
        buffer, stack, total = list(embed(tokens))[::-1], [], 0
        for action in actions:
            top = stack[-1] if stack else empty
            second = stack[-2] if len(stack) > 1 else empty
            ahead = buffer[-1] if buffer else empty
            total = total - score(torch.cat([top, second, ahead])).log_softmax(0)[action]
            if action == 0:
                stack.append(buffer.pop())
            else:
                right, left = stack.pop(), stack.pop()
                head, child = (left, right) if action == 1 else (right, left)
                stack.append(join(torch.cat([head, child])).tanh())
        return total

    def random_actions(n):
        out, depth, left = [], 0, n
        while left or depth > 1:
            if left and (depth < 2 or random.random() < 0.5):
                out.append(0)
                depth += 1
                left -= 1
            else:
                out.append(random.choice([1, 2]))
                depth -= 1
        return out

    title = f"A shift-reduce parser on {count} sentences, width {width}"
    return Program(
        title,
        loss,
        [(torch.randint(words, (n,)), random_actions(n)) for n in lengths(count, 18, 50)],
        [*parameters(embed, score, join), empty],
    )


def alignment(count=32, width=16):
    project = nn.Linear(width, width)

    def distance(a, b):
        cost = torch.cdist(project(a), project(b))
        n, m = cost.shape
        table = {}
        for i in range(n):
            for j in range(m):
                before = [table[p] for p in ((i - 1, j), (i, j - 1), (i - 1, j - 1)) if p in table]
                table[i, j] = cost[i, j] - (torch.stack(before).neg().logsumexp(0) if before else 0)
        return table[n - 1, m - 1]

    title = f"A soft alignment table for {count} pairs of sequences"
    return Program(
        title,
        distance,
        [
            (torch.randn(n, width), torch.randn(m, width))
            for n, m in zip(lengths(count, 10, 20), lengths(count, 10, 20))
        ],
        parameters(project),
    )


def suppression(count=32):
    def iou(box, boxes):
        low, high = torch.maximum(box[:2], boxes[:, :2]), torch.minimum(box[2:], boxes[:, 2:])
        both = (high - low).clamp(min=0).prod(1)
        return both / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - both)

    def keep(boxes, scores):
        order, kept = scores.argsort(descending=True), []
        while len(order) > 0:
            best, order = order[0], order[1:]
            kept.append(best)
            order = order[iou(boxes[best], boxes[order]) < 0.3]
        return boxes[torch.stack(kept)]

    def random_boxes(n):
        low = torch.rand(n, 2)
        return torch.cat([low, low + 0.2 + 0.3 * torch.rand(n, 2)], 1)

    title = f"Non-maximum suppression on {count} sets of boxes, forward only"
    return Program(
        title, keep, [(random_boxes(n), torch.rand(n)) for n in lengths(count, 40, 120)], []
    )


class Cart:
    def __init__(self, angle):
        self.angle, self.speed, self.time = angle, 0.0, 0

    def observe(self):
        return [self.angle, self.speed, math.sin(self.angle), self.time / 50]

    def step(self, action):
        force = 0.3 if action == 1 else -0.3
        self.speed += 0.05 * (math.sin(self.angle) * 4 + force)
        self.angle += 0.05 * self.speed
        self.time += 1
        return self.observe(), 1.0, abs(self.angle) > 0.8 or self.time >= 60


def episode(count=64, width=64):
    policy = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))

    def play(angle):
        cart = Cart(angle)
        seen, done, logs, rewards = cart.observe(), False, [], []
        while not done:
            scores = policy(torch.tensor(seen)).log_softmax(0)
            action = scores.argmax().item()
            seen, reward, done = cart.step(action)
            logs.append(scores[action])
            rewards.append(reward)
        total, loss = 0, 0
        for log, reward in zip(reversed(logs), reversed(rewards)):
            total = reward + 0.9 * total
            loss = loss - log * total
        return loss

    title = f"{count} episodes of a policy against a Python environment"
    return Program(
        title, play, [(random.uniform(-0.3, 0.3),) for _ in range(count)], parameters(policy)
    )


def module_network(count=64, width=64, concepts=40):
    """Each question is a program in postfix, whose operators are small networks over a scene."""
    concept = nn.Embedding(concepts, width)
    relate, answer = nn.Linear(width, width), nn.Linear(width, 10)

    def loss(scene, program, label):
        stack = []
        for operator, argument in program:
            if operator == "find":
                stack.append(torch.sigmoid(scene @ concept.weight[argument]))
            elif operator == "relate":
                source = stack.pop() @ scene / len(scene)
                stack.append(torch.sigmoid(scene @ (relate(source) * concept.weight[argument])))
            elif operator == "and":
                stack.append(torch.minimum(stack.pop(), stack.pop()))
            else:
                stack.append(1 - stack.pop())
        return F.cross_entropy(answer(stack.pop() @ scene), label)

    def question(depth):
        operator = random.choice(["relate", "relate", "and", "not"]) if depth else "find"
        below = [random.randrange(depth) for _ in range(2 if operator == "and" else min(depth, 1))]
        steps = [step for own in below for step in question(own)]
        return [*steps, (operator, random.randrange(concepts))]

    examples = [
        (torch.randn(n, width) / 4, question(6), torch.randint(10, ()))
        for n in lengths(count, 8, 20)
    ]
    title = f"A neural module network on {count} questions, width {width}"
    return Program(title, loss, examples, parameters(concept, relate, answer))


def pointer_tour(count=64, width=64):
    """A pointer network visits each city once, and is trained by the tour's length."""
    embed, cell = nn.Linear(2, width), nn.GRUCell(width, width)

    def loss(cities):
        keys = embed(cities)
        h, visited = keys.mean(0), torch.zeros(len(cities), dtype=torch.bool)
        tour, likelihood = [], 0
        while not visited.all():
            scores = (keys @ h).masked_fill(visited, -math.inf).log_softmax(0)
            city = scores.argmax()
            likelihood = likelihood + scores[city]
            visited = visited.clone()
            visited[city] = True
            tour.append(cities[city])
            h = cell(keys[city], h)
        path = torch.stack(tour)
        return (path - path.roll(1, 0)).norm(dim=1).sum() * likelihood / len(cities)

    examples = [(torch.rand(n, 2),) for n in lengths(count, 15, 40)]
    title = f"A pointer network's tours of {count} sets of cities, width {width}"
    return Program(title, loss, examples, parameters(embed, cell))


def viterbi(count=64, tags=16):
    transitions = torch.randn(tags, tags)

    def decode(emissions):
        scores, pointers = emissions[0], []
        for emission in emissions[1:]:
            scores, best = (scores[:, None] + transitions).max(0)
            scores = scores + emission
            pointers.append(best)
        path = [scores.argmax().item()]
        for best in reversed(pointers):
            path.append(best[path[-1]].item())
        return torch.tensor(path[::-1])

    examples = [(torch.randn(n, tags),) for n in lengths(count, 20, 60)]
    title = f"Viterbi decoding with a backtrace on {count} sentences, forward only"
    return Program(title, decode, examples, [])


def molecules(count=64, width=64, elements=10, rounds=3):
    """Message passing over a molecule's bonds, which are Python's lists."""
    embed, cell = nn.Embedding(elements, width), nn.GRUCell(width, width)
    message, read = nn.Linear(width, width), nn.Linear(width, 1)

    def predict(atoms, neighbours):
        states = [embed.weight[atom] for atom in atoms]
        for _ in range(rounds):
            states = [
                cell(sum(message(states[other]).relu() for other in around), state)
                for state, around in zip(states, neighbours, strict=True)
            ]
        return read(torch.stack(states).mean(0))[0]

    def molecule(n):
        neighbours = [[] for _ in range(n)]
        for atom in range(1, n):
            other = random.randrange(max(0, atom - 3), atom)
            neighbours[atom].append(other)
            neighbours[other].append(atom)
        return [random.randrange(elements) for _ in range(n)], neighbours

    examples = [molecule(n) for n in lengths(count, 15, 40)]
    title = f"Message passing on {count} molecules, width {width}"
    return Program(title, predict, examples, parameters(embed, cell, message, read))
