"""Which variables may still be read. Only those are merged, which saves most merges."""

from typing import NamedTuple

import gast

from matchbox.rewrite.syntax import FUNCTIONS, TRIES, Node, loaded, stored, walk

Names = frozenset[str]


class Targets(NamedTuple):
    """What is live where `break` and `continue` lead."""

    after: Names
    head: Names


class Liveness:
    """For each `if` and loop, the variables that are live where its paths meet."""

    def __init__(self, function: Node) -> None:
        self.at_join: dict[Node, Names] = {}
        self.at_head: dict[Node, Names] = {}
        self.before: dict[
            Node, Names
        ] = {}  # These two are for any statement, and leave out the next.
        self.after: dict[Node, Names] = {}
        self.captured: set[str] = set()
        for node in walk(function.body):
            if isinstance(node, (*FUNCTIONS, gast.ClassDef, gast.GeneratorExp)):
                self.captured |= loaded(node)  # It may run at any later time.
            elif isinstance(node, gast.Name) and node.id in ("locals", "vars", "eval", "exec"):
                self.captured |= stored(function.body)
        self._always = set(self.captured)
        self.at_entry = self._block(function.body, frozenset(), Targets(frozenset(), frozenset()))

    def _block(self, body: list[Node], live: Names, targets: Targets) -> Names:
        for node in reversed(body):
            self.after[node] = live
            self.before[node] = live = self._statement(node, live, targets)
        return live

    def _statement(self, node: Node, live: Names, targets: Targets) -> Names:
        if isinstance(node, gast.If):
            otherwise = self._block(node.orelse, live, targets)
            self.at_join[node] = live | otherwise | self._always
            return self._block(node.body, live, targets) | otherwise | loaded(node.test)
        if isinstance(node, (gast.For, gast.While)):
            return self._loop(node, live, targets)
        if isinstance(node, (*TRIES, gast.With)):
            return self._irregular(node, live, targets)
        if isinstance(node, (gast.Break, gast.Continue)):
            return targets.after if isinstance(node, gast.Break) else targets.head
        if isinstance(node, gast.Return):
            return frozenset(loaded(node))
        if isinstance(node, gast.Assign):
            live -= _bound(node.targets)
        return live | loaded(node)

    def _loop(self, node: Node, live: Names, targets: Targets) -> Names:
        is_for = isinstance(node, gast.For)
        otherwise = self._block(node.orelse, live, targets)
        head = otherwise | loaded(node.target if is_for else node.test)
        # One pass finds what the body reads first, and a second records it for inner statements.
        for _ in range(2):
            entering = self._block(node.body, head, Targets(live, head))
            head |= entering - _bound([node.target]) if is_for else entering
        self.at_join[node] = live | otherwise | self._always
        self.at_head[node] = head | self._always
        return head | loaded(node.iter) if is_for else head

    def _irregular(self, node: Node, live: Names, targets: Targets) -> Names:
        """An exception can skip any assignment, so nothing stops being live in here."""
        live = live | loaded(node) | targets.after | targets.head
        self._always, always = self._always | live, self._always
        self.at_join[node] = frozenset(self._always)
        blocks = [getattr(node, field, []) for field in ("body", "orelse", "finalbody")]
        blocks += [part.body for part in getattr(node, "handlers", [])]
        entering = live.union(*(self._block(block, live, targets) for block in blocks))
        self._always = always
        return entering


def _bound(targets: list[Node]) -> set[str]:
    """The names that an assignment to these targets is sure to bind."""
    names = set()
    for target in targets:
        if isinstance(target, gast.Name):
            names.add(target.id)
        elif isinstance(target, (gast.Tuple, gast.List)):
            names |= _bound(target.elts)
    return names
