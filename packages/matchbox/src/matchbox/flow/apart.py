"""Run a piece of Python for some of the examples: one part, each group, or each one alone."""

from collections import deque
from collections.abc import Callable
from types import FunctionType
from typing import Any

from matchbox.errors import is_library, mark_partial, refusal
from matchbox.flow.paths import active
from matchbox.lanes import ACTIVE, Lanes
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.number import Number
from matchbox.raising import Gone, abandon, go_on, survivors
from matchbox.rules.fallback import per_group
from matchbox.sequence import Steps
from matchbox.values import PerExample, lanes_for, substitute
from matchbox.varied import Varied


def attempt(part: Lanes, func: Callable[..., Any], *args: Any) -> tuple[Lanes, Any]:
    """Call `func` on `part`. Gives the examples that wait for no handler, and the result."""
    outer, token = ACTIVE.get(), ACTIVE.set(part)
    try:
        result = func(*args)
        return survivors(part), result
    except Gone:
        pass
    except Exception as error:
        if not abandon(error, survivors(part)):
            if part != outer:
                mark_partial(error)
            raise
    finally:
        ACTIVE.reset(token)
    return Lanes(0, part.total), None


def for_each(func: Callable[[], Any], lanes: Lanes | None = None) -> Any:
    """Call `func` with each example running alone, so that Python finds one value everywhere."""
    lanes = lanes or active()
    results = [attempt(lane, func) for lane in lanes.singles()]
    go_on(lanes)
    return merge([result for result in results if result[0]])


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
    if isinstance(value, Steps):
        return value._build([own(item) for item in value])
    return own(value._within(active())[0][1])


def by_group(func: Any, args: tuple[Any, ...], value: Any) -> Any:
    """`func(*args)` once for each distinct value of `value`, which is among the arguments."""
    lanes = lanes_for(value)
    varied = value
    if not isinstance(value, Varied):
        numbers = value.item() if isinstance(value, MaskedBatch) else value
        values = numbers.examples() if isinstance(numbers, PerExample) else [numbers] * lanes.count
        varied = Varied.of(list(zip(lanes.singles(), values, strict=True)))
        if not isinstance(varied, Varied):
            varied = Varied([(lanes, varied)])
    args = substitute(args, lambda leaf: varied if leaf is value else leaf)
    return per_group(lambda own: func(*own), args, varied, lanes)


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


def holders(held: Lanes | None, lanes: Lanes) -> Lanes:
    """Who can see a container that `held` made: all, if that was outside this batch's call."""
    return held if held is not None and held.total == lanes.total else Lanes.all(lanes.total)
