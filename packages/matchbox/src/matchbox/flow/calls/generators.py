"""Calls of generator functions, whose bodies are not rewritten.

A generator without side effects can run once for each example. One with side effects would repeat
them where all examples see them, so it is shared, and raises if it needs one value and meets
several. Any doubt counts as a side effect, which is the safe side.
"""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, GeneratorType, MethodType
from typing import Any

from torch import Tensor, nn

from matchbox.errors import BatchError, is_library, refusal
from matchbox.flow import bytecode
from matchbox.flow.containers.iterators import (
    END,
    SeparateIterators,
    SharedIterator,
    Stream,
    stream,
)
from matchbox.flow.effects import changes, unrewritten
from matchbox.flow.effects.changes import PendingChanges
from matchbox.flow.effects.reachable import Reachable
from matchbox.flow.per_group import active, for_each
from matchbox.state.lanes import Lanes, running
from matchbox.state.speculation import forbid
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, differs, fields_of, leaves
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number
from matchbox.values.uneven_iteration import assigns_outside, closed_over

_RESOURCES = {"acquire", "open", "print", "set_grad_enabled", "__enter__"}


def call_generator(func: FunctionType, /, *args: Any, **kwargs: Any) -> Stream:
    """Choose between one generator for all examples and one for each."""
    forbid("runs a generator function")
    pure = not _has_effects(func, [*args, *kwargs.values()], set())
    given = (args, kwargs, list(closed_over(func)))
    if pure and (differs(given) or any(isinstance(x, Stream) for x in leaves(given))):
        return iterate_separately(func, args, kwargs)
    if pure:
        return SharedIterator(func(*args, **kwargs))
    reach = Reachable((func, *args, *kwargs.values()))
    guards = set[str]().union(*(facts.yields_in for facts in reach.codes.values()))
    if not guards:
        return SharedIterator(func(*args, **kwargs), repeatable=False)
    # A lock, a file or a stack from outside could not serve one generator for each example.
    holds_resource = "with" in guards or not reach.loads.isdisjoint(_RESOURCES)
    takes_input = bytecode.facts(func.__code__).receives or _reads_iterator(func)
    if (
        holds_resource
        or takes_input
        or (reach.containers and reach.has("edits") and not reach.owned)
    ):
        managers = any(code.co_name == "__exit__" for code in reach.codes)
        tidies = "try" in guards or managers or sum(map(_is_generator, reach.codes)) > 1
        return _HoldingGenerator(func(*args, **kwargs), strict=tidies and reach.owned)
    return iterate_separately(func, args, kwargs, _SeparateGenerators)


def _has_effects(func: FunctionType, given: list[Any], seen: set[int]) -> bool:
    """Whether a function, or one that it can reach by name, may change what it did not make."""
    code, facts = func.__code__, bytecode.facts(func.__code__)
    if facts.changes_others or facts.receives or assigns_outside(code) or _reads_iterator(func):
        return True
    names = (*code.co_names, "forward", "__call__")
    outer = [*map(func.__globals__.get, code.co_names), *closed_over(func)]
    waiting = [*given, *outer]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, (Tensor, PerExample)):
            continue
        seen.add(id(value))
        if isinstance(value, MethodType):
            waiting += value.__func__, value.__self__
        elif isinstance(value, FunctionType):
            waiting.append(getattr(value, "__wrapped__", None))
            if not is_library(value.__code__.co_filename) and _has_effects(value, [], seen):
                return True
        elif isinstance(value, (list, tuple, dict)):
            waiting += leaves(value)
        elif isinstance(value, nn.Module) or fields_of(value) is not None:
            waiting += value.children() if isinstance(value, nn.Module) else ()
            waiting += [inspect.getattr_static(value, name, None) for name in names]
    return False


def _reads_iterator(func: FunctionType) -> bool:
    """Whether a function names an ordinary iterator, as a global or in its closure."""
    outer = [*map(func.__globals__.get, func.__code__.co_names), *closed_over(func)]
    return any(isinstance(x, Iterator) and not isinstance(x, Stream) for x in outer)


def _is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name != "<genexpr>"


class _Finalised:
    """Closes when nothing refers to it any more, as a generator does."""

    _held: Lanes
    _state: Any = None

    def close(self) -> None:
        raise NotImplementedError

    def __del__(self) -> None:
        if self._state is not None and self._state is ownership.current():
            try:
                with running(self._held):
                    self.close()
            except BatchError as error:
                changes.settled(True).error = error


class _SeparateGenerators(SeparateIterators, _Finalised):
    """Generators with effects in a `finally` block, which runs where each example stops."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        super().__init__(make)
        self._state = ownership.current()

    def _advance(self, func: Any, *args: Any) -> Any:
        return unrewritten.run(func, args, {}, once=True)

    def _for_each(self, method: Any, *args: Any) -> Any:
        sources = self._sources
        return for_each(
            lambda: active() in sources and self._advance(method, sources[active()], *args)
        )

    def throw(self, *error: Any) -> Any:
        return self._for_each(GeneratorType.throw, *error)

    def close(self) -> None:
        self._for_each(GeneratorType.close)


class _HoldingGenerator(SharedIterator, _Finalised):
    """One generator that holds something while it yields, as a context manager does.

    If `strict`, it may clean up what this call made, so all examples must stop together.
    """

    def __init__(self, source: Iterator[Any], strict: bool) -> None:
        super().__init__(source, repeatable=False)
        self._strict, self._pending, self._state = (
            strict,
            PendingChanges(active()),
            ownership.current(),
        )
        self._ended = 0  # The bits of the examples that have read it to its end.

    def _step(self) -> Any:
        lanes = active()
        # What is outside the call it may change back later, when other examples are running.
        item = unrewritten.run(next, (self._source, END), {}, pending=self._pending, once=True)
        if item is END:
            self._ended |= lanes.bits
            self._finish()
        return item

    def _finish(self) -> None:
        even = len(self._at) == 1 and self._ended in (0, self._held.bits)
        if not even and (self._strict or self._pending.has_changes()):
            raise refusal(
                "The examples stop at different items of this generator, but it can clean up only "
                "once. Move its try or with statement out of it, to around the loop."
            )
        self._pending.close()

    def close(self) -> None:
        if active() == self._held and not self._ended:
            unrewritten.run(
                GeneratorType.close, (self._source,), {}, pending=self._pending, once=True
            )
            self._ended = self._held.bits
            self._finish()
        elif not self._ended:
            Stream.close(self)


def iterate_separately(
    func: Any, args: tuple[Any, ...], kwargs: Any, kind: type[SeparateIterators] = SeparateIterators
) -> Stream:
    """A stream for which each example calls `func` on its own values, to get its own iterator."""
    values = [stream(x) if isinstance(x, Iterator) else x for x in (*args, *kwargs.values())]

    def start() -> Any:
        mine = [x._here() if isinstance(x, (Number, Grouped)) else x for x in values]
        return func(*mine[: len(args)], **dict(zip(kwargs, mine[len(args) :], strict=True)))

    return kind(start)
