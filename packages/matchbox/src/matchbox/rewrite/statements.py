"""Rewrite a function's statements. They stay inline, so frames and line numbers are the user's.

    if test:                _mb_1 = test
        y = f(y)            if _mb_1 is not True and _mb_1 is not False:
    else:            ->         _mb_frame, _mb_1 = _mb_flow.branch(_mb_frame, _mb_1, (y,))
        y = g(y)            if _mb_1:
                                y = f(y)
                            if _mb_1 is not True:
                                if _mb_1:
                                    (y,) = _mb_1.switch((y,))
                                y = g(y)
                                if _mb_1:
                                    (y,) = _mb_1.join((y,))

So an `if` on which the examples agree makes no call, and the function needs no `Frame` yet.
A jump parks the running examples, and what follows it is guarded by `if _mb_frame.live`.
Where a `try` may catch an error, in this function or a caller, each block that runs while other
examples are parked is *guarded*: an error in it parks the examples that raised, like a jump.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import gast

from matchbox.rewrite import deferral, siblings
from matchbox.rewrite.expressions import Expressions, pattern
from matchbox.rewrite.liveness import Liveness
from matchbox.rewrite.lowering import lower
from matchbox.rewrite.syntax import (
    BUILTINS,
    FLOW,
    FRAME,
    SCOPES,
    TRIES,
    Node,
    Unsupported,
    contains,
    expression,
    loaded,
    parameters,
    statements,
    stored,
    walk,
)

_JUMPS = (gast.Break, gast.Continue, gast.Return)
_FORKS = (gast.If, gast.For, gast.While, *TRIES)
_NEED_A_FRAME = (gast.For, gast.While, gast.With, gast.Raise, *TRIES)
_GRADIENTS = ("retain_grad", "register_hook")
_READERS = ("exception", "exc_info", "format_exc", "print_exc")  # Of the error being handled.
_FUNCTION = f"""
{FRAME} = _mb_idle = {FLOW}.IDLE
try:
    BODY
except BaseException as _mb_error:
    if {FRAME} is not _mb_idle:
        {FRAME}.fail(_mb_error)
    raise
finally:
    if {FRAME} is not _mb_idle:
        {{captured}} = {FRAME}.close({{captured}})
"""
_START = f"{FRAME} = {FRAME}.started()"
_RETURN = f"""
_mb_result = VALUE
if {FRAME} is _mb_idle and _mb_result is not {FLOW}.UNSET:
    return _mb_result
{_START}
if {FRAME}.leave(_mb_result, {{captured}}):
    return {FRAME}.result()
"""
_GLOBAL = f"{FLOW}.variables.{{when}}_global({BUILTINS}.globals(), {{name!r}})\n"
_GUARDED = f"""
try:
    BODY
except BaseException as _mb_error:
    if not {FRAME}.drop(_mb_error):
        raise
"""
_HANDLERS = f"""
{{name}} = {FLOW}.TryExcept({FRAME}, lambda: {{state}}, {{reads_error}})
try:
    BODY
except BaseException as _mb_error:
    {{name}}.caught(_mb_error)
finally:
    {{name}}.close()
OTHERWISE
while {{name}}.pending({{state}}):
    {{state}} = {{name}}.resume({{state}})
    HANDLERS
{{state}} = {{name}}.join({{state}})
"""
_FINALLY = f"""
{{name}} = {FLOW}.TryFinally({FRAME}, lambda: {{state}})
try:
    BODY
except BaseException as _mb_error:
    if not {{name}}.caught(_mb_error):
        raise
finally:
    {{state}} = {{name}}.gather({{state}})
    if {FRAME}.live:
        FINAL
        {{name}}.finish()
"""
_EACH_MANAGER = f"""
{{name}} = {FLOW}.Managers({FRAME}, MANAGER, {{state}})
while {{name}}.waiting:
    {{state}} = {{name}}.switch({{state}})
    BODY
{{state}} = {{name}}.join({{state}})
"""
_RETRIED = """
while {name}.again():
    try:
        BODY
    except BaseException as _mb_error:
        {state} = {name}.undo(_mb_error)
"""


class _Loop(NamedTuple):
    name: str
    at_join: str
    at_head: str


class _Finally(NamedTuple):
    """A `try` with a `finally` block, and the kinds of jump that leave it."""

    name: str
    jumps: set[str]


def rewrite_function(function: Node, guarded: bool, free: set[str]) -> None:
    """Replace the body of a function's tree. It is `guarded` if a caller may catch its errors."""
    function.body = _Rewriter(function, guarded, free).function()
    if named := function.args.kwarg:  # The dict is new, so it belongs to the running examples.
        function.body[:0] = statements(f"{named.id} = {FLOW}.local_dict({named.id})", function)


class _Rewriter:
    def __init__(self, function: Node, guarded: bool, free: set[str]) -> None:
        self._function, self._guarded = function, guarded
        self._cells = lower(function)
        function.body += statements("return None", function.body[-1])
        self._liveness = Liveness(function)
        self._numbers = itertools.count(1)
        self._enclosing: list[_Loop | _Finally] = []
        self._choices: set[Node] = set()  # Our own `if`s, on which all examples agree.
        nodes = list(walk(function.body))
        self._declared = [n for n in nodes if isinstance(n, (gast.Global, gast.Nonlocal))]
        # With no paths to join, a function needs no frame, and a call of it costs little.
        compound = (*_FORKS, gast.With, gast.Delete, gast.Raise)
        self._straight = not self._cells and not any(isinstance(n, compound) for n in nodes)
        self._straight &= not any(siblings.groups(function.body, function))
        self._outer = {name for node in self._declared for name in node.names}
        self._unset = (stored(function.body) | self._cells) - parameters(function) - self._outer
        deleted = stored([n for n in nodes if isinstance(n, gast.Delete)]) - self._outer
        doubtful = set() if self._straight else self._unset & self._liveness.at_entry | deleted
        self._expressions = Expressions(doubtful, free)
        self._doubtful = doubtful | free
        # Work can be moved only if all uses of its variables can be seen.
        is_open = self._cells or loaded(function.body) & {"locals", "vars", "eval", "exec"}
        # The gradient of a tensor that a fork hands back may be only a part of the loop's.
        asks = any(getattr(n, "attr", getattr(n, "id", None)) in _GRADIENTS for n in nodes)
        self._expressions.may_fork = may_fork = not asks and not siblings.has_a_cache(function)
        self._movable = set() if is_open or not may_fork else self._unset | parameters(function)
        self._plans = {
            n: deferral.plan(n, function, self._liveness, self._movable)
            for n in nodes
            if isinstance(n, (gast.For, gast.While))
        }
        self._reasons = {
            n: deferral.why_in_order(n, own, self._liveness) for n, own in self._plans.items()
        }
        self._captured = self._state(function.body, frozenset(self._liveness.captured))

    def function(self) -> list[Node]:
        node = self._function
        if self._straight:
            return [*self._declared, *(s for own in node.body for s in self._statement(own))]
        unset = sorted(self._unset)
        start = statements(" = ".join([*unset, f"{FLOW}.UNSET"]), node) if unset else []
        if cells := ", ".join(sorted(self._cells)):
            start += statements(f"{FLOW}.variables.declare_cells(lambda: ({cells},))", node)
        body = self._guard(node.body) + statements(f"return {FRAME}.result()", node)
        whole = statements(_FUNCTION.format(captured=self._captured), node, BODY=body)
        return [*self._declared, *start, *whole]

    def _state(self, node: Node, live: frozenset[str]) -> str:
        """The source of a tuple of the variables that `node` assigns and that are `live`."""
        # Inner scopes may assign some variables unseen. Those wait with examples that raise, and so
        # must be merged again by every statement around the `try`.
        also = self._cells if self._cells and contains(node, TRIES) else ()
        names = sorted({*also, *stored(node) & live} - self._outer)
        return "(" + "".join(f"{name}, " for name in names) + ")"

    def _fresh(self) -> str:
        return f"_mb_{next(self._numbers)}"

    def _block(self, body: list[Node]) -> list[Node]:
        """Each run of statements after a possible jump is guarded, side by side, not nested."""
        runs: list[list[Node]] = [[]]
        groups = {own.start: own for own in siblings.groups(body, self._function)}
        at = 0
        while at < len(body):
            group = groups.get(at) if self._movable else None
            own = body[at : group.stop if group else at + 1]
            jumps = contains(own, (*_JUMPS, *_FORKS, gast.With) if self._guarded else _JUMPS)
            runs[-1] += self._siblings(own, group.calls) if group else self._statement(own[0])
            at += len(own)
            if jumps:
                runs.append([])
        for run in filter(None, runs[1:]):
            runs[0] += statements(f"if {FRAME}.live:\n    BODY", run[0], BODY=run)
        return runs[0]

    def _siblings(self, body: list[Node], calls: list[siblings.Call]) -> list[Node]:
        name, node, last = self._fresh(), body[0], body[-1]
        state = self._state(body, self._liveness.before[node])
        announced = [self._visit(siblings.announced(x, at, name)) for at, x in enumerate(calls)]
        for at, call in enumerate(calls):
            is_last = call is calls[-1] and not call.tests
            result = f"{name}.result({at}, {is_last}) if {name}.on else CALL"
            self._expressions.made_early[call.node] = result
        after = []
        if isinstance(last, gast.Return):  # It must not leave the attempt behind.
            body = body[:-1] + statements(f"{name}_result = A", last, A=last.value)
            after = self._statement(statements(f"return {name}_result", last)[0])
        template = f"""
if {name}.on:
    {name}_calls = {name}.calls
    ANNOUNCED
    {name}.run({siblings.keywords(calls[0].node)})
BODY
{name}.finish()
"""
        holes = {"ANNOUNCED": [gast.copy_location(gast.Expr(x), node) for x in announced]}
        holes["BODY"] = [done for own in body for done in self._statement(own)]
        start = f"{_START}\n{name} = {FLOW}.Siblings({FRAME}, lambda: None)\n{name}.keep({state})"
        retried = start + _RETRIED.format(name=name, state=state)
        return statements(retried, node, BODY=statements(template, node, **holes)) + after

    def _guard(self, body: list[Node]) -> list[Node]:
        return self._guarding(self._block(body))

    def _guarding(self, done: list[Node]) -> list[Node]:
        """Where an error may be caught, wrap rewritten statements so that it parks its examples."""
        return statements(_GUARDED, done[0], BODY=done) if self._guarded and done else done

    def _statement(self, node: Node) -> list[Node]:
        names = set[str]()
        if not isinstance(node, (gast.If, gast.While, *TRIES)):
            header = node.target if isinstance(node, gast.For) else getattr(node, "items", node)
            names = stored(header) & self._outer
        before, after = (
            statements("".join(_GLOBAL.format(when=when, name=name) for name in names), node)
            for when in ("before", "after")
        )
        if isinstance(node, _NEED_A_FRAME) and not self._straight:
            before += statements(_START, node)
        method = getattr(self, f"_{type(node).__name__.lower()}", None)
        return before + (method(node) if method else [self._visit(node)]) + after

    def _visit(self, node: Node) -> Node:
        return self._expressions.visit(node)

    def _global(self, node: Node) -> list[Node]:
        return statements("pass", node)  # Moved to the top, ahead of the names' first use.

    _nonlocal = _global

    def _delete(self, node: Node) -> list[Node]:
        result = []
        for target in node.targets:
            if isinstance(target, (gast.Tuple, gast.List)):
                result += self._delete(gast.copy_location(gast.Delete(target.elts), node))
            elif isinstance(target, gast.Name) and target.id not in self._outer:
                result += statements(
                    f"{FLOW}.require_bound({target.id}, {target.id!r})\n{target.id} = {FLOW}.UNSET",
                    node,
                )
            else:
                result.append(gast.copy_location(gast.Delete([self._visit(target)]), node))
        return result

    def _return(self, node: Node) -> list[Node]:
        if self._straight:
            return [self._visit(node)]
        value = self._visit(node.value) if node.value else expression("None", node)
        return self._jump("return", node, value)

    def _raise(self, node: Node) -> list[Node]:
        node = self._visit(node)
        if node.exc:
            template = f"{FLOW}.to_raise(A{', B' * bool(node.cause)})"
            node.exc, node.cause = expression(template, node, A=node.exc, B=node.cause), None
        return [node]

    def _break(self, node: Node) -> list[Node]:
        return self._jump("break", node)

    def _continue(self, node: Node) -> list[Node]:
        return self._jump("continue", node)

    def _jump(self, kind: str, node: Node, value: Node = None) -> list[Node]:
        for target in reversed(self._enclosing):
            if isinstance(target, _Finally):
                target.jumps.add(kind)
                template = f"{target.name}.jump({kind!r}{', VALUE' if value else ''})"
                return statements(template, node, VALUE=value)
            if kind == "break":
                return statements(f"{target.name}.leave({target.at_join})", node)
            if kind == "continue":
                return statements(f"{target.name}.skip({target.at_head})", node)
        return statements(_RETURN.format(captured=self._captured), node, VALUE=value)

    def _if(self, node: Node) -> list[Node]:
        if node in self._choices:
            node.orelse = self._block(node.orelse)
            return [node]
        name, state = self._fresh(), self._state(node, self._liveness.at_join[node])
        template = f"""
{name} = TEST
if {name} is not True and {name} is not False:
    {FRAME}, {name} = {FLOW}.branch({FRAME}, {name}, {state})
if {name}:
    THEN
if {name} is not True:
    if {name}:
        {state} = {name}.switch({state})
    OTHERWISE
    if {name}:
        {state} = {name}.join({state})
"""
        test, then = self._expressions.condition(node.test), self._guard(node.body)
        return statements(template, node, TEST=test, THEN=then, OTHERWISE=self._guard(node.orelse))

    def _for(self, node: Node) -> list[Node]:
        named = isinstance(node.iter, (gast.Name, gast.Attribute, gast.Subscript))
        if plan := self._plans.pop(node, None):
            return self._forked(node, plan, named) if plan.is_whole else self._hoisted(node, plan)
        return self._stepped(node, self._visit(node.iter), named)

    def _stepped(self, node: Node, iterable: Node, named: bool) -> list[Node]:
        holes = {"ITERABLE": iterable, "TARGET": self._visit(node.target)}
        shape = pattern(holes["TARGET"])
        item = (
            f"{FLOW}.unpacking.unpack_for({{name}}.item(), {shape})" if shape else "{name}.item()"
        )
        header, first = "while {name}.step({state}):\n", f"TARGET = {item}"
        if "reversed" in loaded(node.iter):
            return self._loop(node, f"ITERABLE, {named}", header, holes, first)
        return self._loop(node, f"ITERABLE, {named}", f"{header}    {first}\n", holes)

    def _definition(self, name: str, inputs: list[str], body: list[Node], outputs: int) -> Node:
        """A rewritten function for some work, which sees the variables that do not change."""
        given = ", ".join([*(f"_mb_out{at}" for at in range(outputs)), *inputs])
        (function,) = statements(f"def {name}({given}):\n    BODY", body[0], BODY=body)
        function.name = self._function.name  # By which a recursion is known.
        rewrite_function(function, False, self._doubtful - stored(body) - set(inputs))
        function.name = name
        return function

    def _sinks(self, plan: deferral.Plan) -> tuple[str, str]:
        """The source of the last arguments of `ForkedLoop` and `Hoisting`, and of the sums."""
        sums = [name for name, kind in plan.sinks.items() if kind[0] in "+-"]
        given = f"{tuple(plan.sinks.values())}, ({', '.join([*plan.sinks, '_mb_alone'])},)"
        return given, "(" + "".join(f"{name}, " for name in sums) + ")"

    def _forked(self, node: Node, plan: deferral.Plan, named: bool) -> list[Node]:
        name, (sinks, sums) = self._fresh(), self._sinks(plan)
        body = statements("TARGET = _mb_item", node, TARGET=copy.deepcopy(node.target))
        body += deferral.body_of(node.body, plan.sinks, [*plan.sinks])
        template = f"""
_mb_alone = []
{name} = {FLOW}.ForkedLoop(ITERABLE, {name}_body, {deferral.weight(body)}, {sinks})
{sums} = {name}.totals
"""
        start = statements(template, node, ITERABLE=self._visit(node.iter))
        function = self._definition(f"{name}_body", ["_mb_item"], body, len(plan.sinks))
        return [function, *start, *self._stepped(node, expression(f"{name}.rest()", node), named)]

    def _hoisted(self, node: Node, plan: deferral.Plan) -> list[Node]:
        if len(self._enclosing) > 2:  # Python limits how deep blocks nest.
            return self._statement(node)
        name, (sinks, sums) = self._fresh(), self._sinks(plan)
        live = self._liveness.at_head[node] | self._liveness.at_join[node]
        functions, works, state = [], "", self._state(node, live)
        for at, work in reversed(list(enumerate(plan.works))):
            own = node.body[work.start : work.stop]
            body = deferral.body_of(own, plan.sinks, work.sinks)
            facts = tuple(map([*plan.sinks].index, work.sinks)), deferral.weight(body)
            works = f"({name}_{at}, *{(*facts, deferral.has_closures(body))}), {works}"
            functions.append(self._definition(f"{name}_{at}", work.inputs, body, len(work.sinks)))
            inputs = "".join(f"{variable}, " for variable in work.inputs)
            template = f"if {name}.on:\n    {name}.defer({at}, ({inputs}))\nelse:\n    BODY"
            (choice,) = node.body[work.start : work.stop] = statements(template, own[0], BODY=own)
            self._choices.add(choice)
        body = self._statement(node) + statements(f"{sums} = {name}.finish({sums})", node)
        start = f"_mb_alone = []\n{name} = {FLOW}.Hoisting({FRAME}, ({works}), {sinks})\n"
        start += f"{name}.keep({state})"
        return functions + statements(
            start + _RETRIED.format(name=name, state=state), node, BODY=body
        )

    def _while(self, node: Node) -> list[Node]:
        if plan := self._plans.pop(node, None):
            return self._hoisted(node, plan)
        header = f"while {FRAME}.live and {{name}}.test(TEST, {{state}}):\n"
        return self._loop(node, "", header, {"TEST": self._expressions.condition(node.test)})

    def _loop(
        self, node: Node, start: str, header: str, holes: dict[str, Any], staggered: str = ""
    ) -> list[Node]:
        """If examples may begin at different steps, `staggered` assigns the loop's target."""
        name, state = self._fresh(), self._state(node, self._liveness.at_join[node])
        head = self._state(node, self._liveness.at_head[node])
        skips = contains(node.body, gast.Continue)
        self._enclosing.append(_Loop(name, state, head))
        body = self._guard(node.body) if skips and not staggered else self._block(node.body)
        self._enclosing.pop()
        if staggered:
            template = f"if {FRAME}.live:\n    {staggered.format(name=name)}\n    BODY"
            body = self._guarding(statements(template, node, BODY=body, **holes))
        if skips or staggered:
            body += statements(f"{head} = {name}.rejoin({head})", node)
        template = header.format(name=name, state=state) + "    BODY"
        loop = self._guarding(statements(template, node, BODY=body, **holes))
        template = f"{name} = {FLOW}.Loop({FRAME}, {self._reasons[node]!r}, {start})\n"
        template += f"{name}.stagger({head})\n" * bool(staggered) + "LOOP\n"
        if node.orelse:
            template += f"{state} = {name}.finish({state})\nif {FRAME}.live:\n    OTHERWISE\n"
        template += f"{state} = {name}.join({state})" + f"\n{name}.end()" * bool(start)
        return statements(template, node, LOOP=loop, OTHERWISE=self._guard(node.orelse), **holes)

    def _with(self, node: Node) -> list[Node]:
        name = self._fresh()
        groups, state = self._fresh(), self._state(node, self._liveness.at_join[node])
        node.items = [self._visit(item) for item in node.items]
        first = node.items[0].context_expr
        node.items[0].context_expr = expression(f"{groups}.manager()", node)
        for item in node.items:
            item.context_expr = expression(f"{name}.watch(A)", node, A=item.context_expr)
        node.items.append(gast.withitem(expression(name, node), None))
        template = f"{name} = {FLOW}.WithBlock({FRAME})\nWITH\n{FRAME}.handled()"
        onward: list[Node] = []
        if self._cells and contains(node.body, _JUMPS):
            # The manager may assign variables as it exits, so examples jump only after that.
            inner = self._fresh()
            node.body, onward = self._delayed(node, inner, [], lambda: self._block(node.body))
            template = f"{inner} = None\n{template}\nif {inner}:\n    ONWARD"
        else:
            node.body = self._block(node.body)
        block = self._guarding(statements(template, node, WITH=[node], ONWARD=onward))
        template = _EACH_MANAGER.format(name=groups, state=state)
        return statements(template, node, MANAGER=first, BODY=block)

    def _try(self, node: Node) -> list[Node]:
        state = self._state(node, self._liveness.at_join[node])
        if not node.finalbody:
            return self._handlers(node, state)
        if contains(node.finalbody, _JUMPS, (*SCOPES, gast.For, gast.While)):
            message = "A jump out of a finally block cannot be batched. Move it after the try."
            raise Unsupported(message, node.finalbody[0].lineno)
        block, onward = self._delayed(
            node,
            self._fresh(),
            node.finalbody,
            lambda: self._handlers(node, state) if node.handlers else self._block(node.body),
        )
        return block + onward

    _trystar = _try

    def _delayed(
        self, node: Node, name: str, final: list[Node], inside: Callable[[], list[Node]]
    ) -> tuple[list[Node], list[Node]]:
        """A block whose jumps and errors wait for `final`, and the code that then resumes them."""
        state, jumps = self._state(node, self._liveness.at_join[node]), set[str]()
        self._enclosing.append(_Finally(name, jumps))
        body = inside()
        self._enclosing.pop()
        onward = statements(f"{name}.throw()", node)
        for kind in sorted(jumps):
            value = expression(f"{name}.value", node) if kind == "return" else None
            jump = self._jump(kind, node, value)
            onward += statements(f"if {name}.reason == {kind!r}:\n    JUMP", node, JUMP=jump)
        template = _FINALLY.format(name=name, state=state)
        block = statements(template, node, BODY=body, FINAL=self._block(final))
        template = f"while {name}.pending():\n    ONWARD\n{name}.join(())"
        return block, statements(template, node, ONWARD=self._guarding(onward))

    def _handlers(self, node: Node, state: str) -> list[Node]:
        name, outside = self._fresh(), self._guarded
        self._guarded = True
        body = self._block(node.body)
        self._guarded = outside
        otherwise = []
        if node.orelse:
            otherwise = statements(
                f"if {FRAME}.live:\n    BODY", node, BODY=self._guard(node.orelse)
            )
        # A handler that can tell errors apart runs once for each, and others once for each type.
        reads_error = type(node) is gast.TryStar or any(
            isinstance(part, gast.Raise) or getattr(part, "attr", None) in _READERS
            for part in walk(node.handlers)
        )
        for handler in node.handlers:
            handler.body = statements(f"{FRAME}.handled()", handler) + self._block(handler.body)
        node.body, node.orelse, node.finalbody = statements(f"{name}.throw()", node), [], []
        template = _HANDLERS.format(name=name, state=state, reads_error=bool(reads_error))
        holes = {"BODY": body, "OTHERWISE": otherwise, "HANDLERS": self._guarding([node])}
        return statements(template, node, **holes)
