"""Run a piece of Python for some of the examples: one part, each group, or each one alone."""

from collections import deque
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import Tensor

from matchbox import upcalls
from matchbox.dispatch.fallback import per_group
from matchbox.errors import is_library, refusal
from matchbox.flow import ledger
from matchbox.flow.ledger import Books
from matchbox.flow.paths import active
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.outside import journal
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import ACTIVE, Lanes, diverged
from matchbox.state.raising import in_parts
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, lanes_for, substitute
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import Number


def for_each(func: Callable[[], Any], lanes: Lanes | None = None) -> Any:
    """Call `func` with each example running alone, so that Python finds one value everywhere."""
    lanes = lanes or active()
    return merge(in_parts([(lane, func) for lane in lanes.singles()], lanes))


def running_lane() -> int:
    """Which example is running alone."""
    return active().bits.bit_length() - 1


def own(value: Any) -> Any:
    """A nest as the one running example has it, to be read. Its tensors are still batches."""
    if isinstance(value, deque) and not isinstance(value, PerExample):
        return deque(map(own, value), value.maxlen)
    return substitute(value, _own)


def _own(value: Any) -> Any:
    if isinstance(value, MaskedBatch):
        return value
    if isinstance(value, Number):
        return value._here()
    if isinstance(value, UnevenList):
        return value._build([own(item) for item in value])
    return own(value._within(active())[0][1])


def by_group(func: Any, args: tuple[Any, ...], value: Any) -> Any:
    """`func(*args)` once for each distinct value of `value`, which is among the arguments."""
    lanes = lanes_for(value)
    varied = value
    if not isinstance(value, Grouped):
        numbers = value.item() if isinstance(value, MaskedBatch) else value
        values = numbers.examples() if isinstance(numbers, PerExample) else [numbers] * lanes.count
        varied = Grouped.of(list(zip(lanes.singles(), values, strict=True)))
        if not isinstance(varied, Grouped):
            varied = Grouped([(lanes, varied)])
    journal.split(lanes, value)
    args = substitute(args, lambda leaf: varied if leaf is value else leaf)
    return per_group(lambda own: func(*own), args, varied, lanes)


def call_by_group(old: Any, values: tuple[Any, ...], names: dict[str, Any]) -> Any:
    """A call for each group of `old`. A list that holds `old` is passed itself, and not a copy."""

    def run(new: Any) -> Any:
        func, *given = [new if value is old else value for value in values]
        count = len(given) - len(names)
        return upcalls.call(func, *given[:count], **dict(zip(names, given[count:], strict=True)))

    return by_group(run, (old,), old)


def users_method(value: Any, name: str) -> FunctionType | None:
    """A special method that the user wrote, which Python would call without rewriting it."""
    method = getattr(type(value), name, None)
    if type(method) is not FunctionType:
        return None
    filename = method.__code__.co_filename
    return None if is_library(filename) or filename == "<string>" else method


def shared_change(action: str, container: Any) -> Exception:
    return refusal(
        f"Only some examples {action} this {type(container).__name__}, but all of them share it. "
        "Make it, or a copy such as list(items) or dict(items), under @matchbox.batch, or change "
        "it outside the branch or loop."
    )


def owners(container: Any) -> Lanes | None:
    """The examples that can see a container but are not running, if there are any."""
    lanes, books = ACTIVE.get(), CALL.get().books
    if lanes is None or (lanes.count == lanes.total and (books is None or not ledger.ledger())):
        return None
    local = isinstance(container, LocalList) or hasattr(type(container), "_fork")
    held = container._held if local else ownership.makers(container)
    if held is None and books is not None:
        if (items := ledger.container_of(container)) is not None:
            books.note(items, [ledger.running_author()])
        return None
    return (holders(held, lanes) - lanes) or None


def bookkeeping(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a constructor or property, which may change what is outside the call. See `ledger`."""
    books = Books(active())
    try:
        return in_books(books, func, *args, **kwargs)
    finally:
        books.close()


def in_books(books: Books, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    with entered(books=books):
        return upcalls.call(func, *args, **kwargs)


def assign_in_books(target: Any, name: str, assign: Callable[[], None]) -> bool:
    """Change an attribute of an object from outside the call, if `bookkeeping` is under way."""
    books = CALL.get().books
    if books is None or isinstance(target, Tensor) or ownership.makers(target) is not None:
        return False
    old = ledger.get(target, name)
    assign()
    if active() == books.lanes:
        books.remember(target, name, old)
    else:
        ledger.settle(target, name, old, active())
    return True


def rebind_outer(name: str, holder: CellType | dict[str, Any]) -> None:
    """Check an assignment to a variable that all examples share."""
    if (books := CALL.get().books) is not None and books.lanes == active():
        key = (name,) if isinstance(holder, dict) else "cell_contents"
        books.remember(holder, key, ledger.get(holder, key))
    elif diverged():
        raise refusal(journal.outer_fault(name))


def blend(others: Lanes, old: Any, new: Any) -> Any:
    guests = CALL.get().guests
    if guests and isinstance(old, PerExample) and not guests.knows(old._lanes.cohort):
        old = UNSET  # It is left from an earlier batch.
    return merge([(lanes_for(new), new), (others, old)])


def holders(held: Lanes | None, lanes: Lanes) -> Lanes:
    """Who can see a container that `held` made: all, if that was outside this batch's call."""
    return held if held is not None and held.total == lanes.total else lanes.everyone()
