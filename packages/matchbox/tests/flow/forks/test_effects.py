"""A recursion may leave states on its nodes, and add to a list that it hands down."""

import copy
import random

import pytest
import torch
from torch import nn

import matchbox

W = nn.Parameter(torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))


class Node:
    def __init__(self, rng, size, parent=None):
        cut = rng.randint(0, size - 1)
        self.word, self.parent = rng.randrange(4), parent
        self.children = [Node(rng, own, self) for own in (cut, size - 1 - cut) if own]

    def walk(self):
        return [self, *(node for child in self.children for node in child.walk())]


def cell(node, below):
    return (W[node.word] + sum(below, torch.zeros(4, dtype=W.dtype)) @ W).tanh()


def on_nodes(node):
    for child in node.children:
        on_nodes(child)
    h = cell(node, [child.state[0] for child in node.children])
    node.state = h, h.sum().item()
    return node.state[0]


def by_siblings(node):
    if len(node.children) == 2:
        by_siblings(node.children[0])
        by_siblings(node.children[1])
    elif node.children:
        by_siblings(node.children[0])
    node.state = cell(node, [child.state for child in node.children])
    return node.state * 2


def downward(node):
    node.state = cell(node, [node.parent.state] if node.parent else [])
    return sum([downward(child) for child in node.children], node.state)


def into_a_list(tree):
    losses = [W[0, 0]]

    def visit(node):
        losses.append(W[1, node.word] * 2)
        h = cell(node, [visit(child) for child in node.children])
        if node.word:
            losses.append(h.square().sum())
        return h

    visit(tree)
    return torch.stack(losses)


def handed_down(tree):
    def visit(node, found):
        if len(node.children) < 2:
            found.append((node.word, W[node.word].sin()))
            return W[node.word] * 1
        return (visit(node.children[0], found) @ W + visit(node.children[1], found)).tanh()

    found = []
    return visit(tree, found), found


def reads_a_sibling(node):
    older = node.parent.children[0] if node.parent else node
    start = [older.state] if older is not node else []
    node.state = cell(node, start + [reads_a_sibling(child) for child in node.children])
    return node.state * 2


def peeks_at_a_sibling(node):
    seen = node.parent is not None and hasattr(node.parent.children[0], "state")
    node.state = cell(node, [peeks_at_a_sibling(child) for child in node.children]) + seen
    return node.state * 2


def writes_its_parent(node):
    below = [writes_its_parent(child) for child in node.children]
    if node.parent:
        node.parent.state = cell(node, below)
    return cell(node, below) + getattr(node, "state", 0)


def counts_its_list(tree):
    found = []

    def visit(node):
        place = len(found)
        h = cell(node, [visit(child) for child in node.children]) + place
        found.append(h.sum())
        return h

    return visit(tree), found


def reads_its_lists_end(tree):
    found = [W[0, 0] * 1]

    def visit(node):
        h = cell(node, [visit(child) for child in node.children])
        found.append(h.sum())
        return h + found[-2]

    return visit(tree), found


def gives_up_late(tree):
    found = []

    def visit(node):
        node.state = getattr(node, "state", 0) + 1
        h = cell(node, [visit(child) for child in node.children])
        found.append(h.sum())
        return h * random.Random(node.word).random() if node.parent is tree else h

    return visit(tree), found


def summed_lazily(node):
    node.state = cell(node, [])
    return sum((summed_lazily(child).tanh() for child in node.children), node.state)


def grows_what_it_reads(tree):
    waiting, found = [tree.word + 3, 7, tree.word + 5, 2, 9], []
    for count in waiting:
        if count > 5:
            waiting.append(count - 3)
        found.append(W[0].sin() * count)
    return found


def stops_early(tree):
    def mark(node):
        node.state = cell(node, [])
        return node.word == 2

    return W[0] * any(mark(node) for node in tree.walk())


def reads_through_an_iterator(tree):
    def mark(node, before):
        node.state = cell(node, []) + before
        return node.state * 2

    nodes = tree.walk()
    befores = (hasattr(node.parent, "state") for node in nodes)
    return [mark(node, before) for node, before in zip(nodes, befores, strict=True)]


def run(function):
    rng = random.Random(0)
    trees = [Node(rng, size) for size in (9, 1, 20, 4, 14, 7)]
    results = []
    for mapper in (lambda *given: list(map(*given)), matchbox.map):
        own = copy.deepcopy(trees)
        with matchbox.explain() as report:
            found = mapper(function, own)
        found = found, [getattr(node, "state", None) for tree in own for node in tree.walk()]
        leaves = torch.utils._pytree.tree_leaves(found)
        total = sum(x.sin().sum() for x in leaves if torch.is_tensor(x) and x.requires_grad)
        results.append((found, torch.autograd.grad(total, W)))
    torch.testing.assert_close(results[1], results[0])
    return report


@pytest.mark.parametrize(
    "function", [on_nodes, by_siblings, downward, into_a_list, handed_down, summed_lazily]
)
def test_it_forks(function):
    loops = run(function).loops
    assert any(loop.forks for loop in loops)
    assert all("few steps" in loop.reason for loop in loops if loop.reason)


@pytest.mark.parametrize(
    "function",
    [
        reads_a_sibling,
        peeks_at_a_sibling,
        writes_its_parent,
        counts_its_list,
        reads_its_lists_end,
        gives_up_late,
    ],
)
def test_it_stays_in_order_where_a_node_could_tell(function):
    assert any(loop.reason for loop in run(function).loops)


@pytest.mark.parametrize("function", [grows_what_it_reads, stops_early, reads_through_an_iterator])
def test_what_reads_the_loop_sees_each_change_in_its_turn(function):
    run(function)
