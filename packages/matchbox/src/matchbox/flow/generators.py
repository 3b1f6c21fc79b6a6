"""Calls of generator functions and of `itertools`."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, GeneratorType
from typing import Any

from matchbox import upcalls
from matchbox.errors import BatchError, refusal
from matchbox.flow import ledger, ordinary
from matchbox.flow.effects import guards_of, has_effects, is_shareable_only
from matchbox.flow.paths import active
from matchbox.flow.per_group import for_each
from matchbox.flow.pipes import Chained
from matchbox.flow.reach import Reach
from matchbox.flow.streams import END, Separate, Shared, Stream, is_followed, stream
from matchbox.state.lanes import Lanes, running
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, differs, leaves
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number
from matchbox.values.uneven_iteration import closed_over

_RESOURCES = {"acquire", "open", "print", "set_grad_enabled", "__enter__"}
_CALL_BACK = {itertools.accumulate, itertools.dropwhile, itertools.filterfalse, itertools.groupby}
_CALL_BACK |= {itertools.starmap, itertools.takewhile}


def call_generator(func: FunctionType, /, *args: Any, **kwargs: Any) -> Stream:
    """A generator is ordinary Python. With per-example values, each example gets its own."""
    pure = not has_effects(func, [*args, *kwargs.values()], set())
    given = (args, kwargs, list(closed_over(func)))
    if pure and (differs(given) or any(isinstance(x, Stream) for x in leaves(given))):
        return _separately(func, args, kwargs)
    if pure:
        return Shared(func(*args, **kwargs))
    reach = Reach((func, *args, *kwargs.values()))
    guards = set[str]().union(*map(guards_of, reach.codes))
    if not guards:
        return Shared(func(*args, **kwargs), repeatable=False)
    # A lock, a file or a stack from outside could not serve one generator for each example.
    alone = "with" in guards or not reach.loads.isdisjoint(_RESOURCES) or is_shareable_only(func)
    if alone or (reach.containers and reach.has("edits") and not reach.owned):
        managers = any(code.co_name == "__exit__" for code in reach.codes)
        tidies = "try" in guards or managers or sum(map(_is_generator, reach.codes)) > 1
        return _Scoped(func(*args, **kwargs), strict=tidies and reach.owned)
    return _separately(func, args, kwargs, _Tidy)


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
                ledger.ledger(True).error = error


class _Tidy(Separate, _Finalised):
    """Generators with effects in a `finally` block, which runs where each example stops."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        super().__init__(make)
        self._state = ownership.current()

    def _advance(self, func: Any, *args: Any) -> Any:
        return ordinary.run(func, args, {}, once=True)

    def _for_each(self, method: Any, *args: Any) -> Any:
        sources = self._sources
        return for_each(
            lambda: active() in sources and self._advance(method, sources[active()], *args)
        )

    def throw(self, *error: Any) -> Any:
        return self._for_each(GeneratorType.throw, *error)

    def close(self) -> None:
        self._for_each(GeneratorType.close)


class _Scoped(Shared, _Finalised):
    """One generator that holds something while it yields, as a context manager does.

    If `strict`, it may clean up what this call made, so all examples must stop together.
    """

    def __init__(self, source: Iterator[Any], strict: bool) -> None:
        super().__init__(source, repeatable=False)
        self._strict, self._books, self._state = strict, ledger.Books(active()), ownership.current()
        self._ended = 0  # The bits of the examples that have read it to its end.

    def _step(self) -> Any:
        lanes = active()
        # What is outside the call it may change back later, when other examples are running.
        item = ordinary.run(next, (self._source, END), {}, books=self._books, once=True)
        if item is END:
            self._ended |= lanes.bits
            self._finish()
        return item

    def _finish(self) -> None:
        even = len(self._at) == 1 and self._ended in (0, self._held.bits)
        if not even and (self._strict or self._books.has_changes()):
            raise refusal(
                "The examples stop at different items of this generator, but it can clean up only "
                "once. Move its try or with statement out of it, to around the loop."
            )
        self._books.close()

    def close(self) -> None:
        if active() == self._held and not self._ended:
            ordinary.run(GeneratorType.close, (self._source,), {}, books=self._books, once=True)
            self._ended = self._held.bits
            self._finish()
        elif not self._ended:
            Stream.close(self)


def _separately(
    func: Any, args: tuple[Any, ...], kwargs: Any, kind: type[Separate] = Separate
) -> Stream:
    values = [stream(x) if isinstance(x, Iterator) else x for x in (*args, *kwargs.values())]

    def start() -> Any:
        mine = [x._here() if isinstance(x, (Number, Grouped)) else x for x in values]
        return func(*mine[: len(args)], **dict(zip(kwargs, mine[len(args) :], strict=True)))

    return kind(start)


def call_itertools(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is itertools.chain:
        return Chained(stream(args))
    values = (*args, *kwargs.values())
    calls_back = func in _CALL_BACK and any(map(_is_function, values))
    if not calls_back and not differs(values) and not any(map(is_followed, values)):
        return Shared(func(*args, **kwargs))

    def rewritten(value: Any) -> Any:
        return (
            functools.partial(upcalls.call, value) if calls_back and _is_function(value) else value
        )

    return _separately(
        func, tuple(map(rewritten, args)), {k: rewritten(x) for k, x in kwargs.items()}
    )


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, (PerExample, Iterable))
