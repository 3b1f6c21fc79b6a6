"""`==`, `<`, `is`, `in` and their like."""

import enum
import functools
import operator
from collections import UserDict, deque
from collections.abc import Callable, ValuesView
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from matchbox import upcalls
from matchbox.dispatch import plans
from matchbox.flow.containers.iterators import Mapped, Stream, stream
from matchbox.flow.containers.local import DictView, LocalDict, UnevenContainer
from matchbox.flow.containers.tensor_keys import HASHED, as_key, with_unified_keys
from matchbox.flow.effects import changes
from matchbox.flow.expressions.attributes import MAY_LACK_EXAMPLES, is_present
from matchbox.flow.expressions.conditions import any_or_all, both, either, negate
from matchbox.flow.expressions.operators import operate
from matchbox.flow.expressions.subscripts import look_up
from matchbox.flow.per_group import active, by_group, for_each, own
from matchbox.flow.user_code import IS_ORDINARY, Facts, special_methods, users_method
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET
from matchbox.mutation.copies import identical, may_be_identical
from matchbox.outside import journal
from matchbox.state.speculation import forbid
from matchbox.tracking import identity
from matchbox.values import columns
from matchbox.values.base import differs, find, lanes_for, leaves
from matchbox.values.columns import ATOMS, DECLINED
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import Number, compute, number

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
}
_PLAIN_OPERANDS = frozenset({MaskedBatch, Tensor, Number, int, float, bool, str})
_UNDECIDED = frozenset({MaskedBatch, Number, Grouped, type(UNSET)})


def _is_constant(kind: type) -> bool:
    """Whether comparing its instances looks at no per-example value and runs no user's code."""
    if issubclass(kind, enum.Enum):
        return not special_methods(kind) and type(kind.__eq__) is not FunctionType
    return kind in ATOMS or kind in (torch.dtype, torch.device)


_IS_CONSTANT = Facts(_is_constant)


def compare(left: Any, name: str, right: Any, rest: Callable[[Any], Any] | None = None) -> Any:
    """One link of a comparison. `rest` takes `right`, and does the later links of a chain."""
    op, kind, other = _COMPARISONS.get(name), type(left), type(right)
    if op and kind in ATOMS and other in ATOMS:
        result = op(left, right)
    elif op and kind in _PLAIN_OPERANDS and other in _PLAIN_OPERANDS:
        result = plans.operate(op, left, right)
    elif not op and kind is str and other is LocalDict and "In" in name and not changes.settled():
        result = (left in right) is (name == "In")
    elif op and _IS_CONSTANT[kind] and _IS_CONSTANT[other]:
        result = op(left, right)
    else:
        result = _compare(left, name, right)
    return result if rest is None else both(result, lambda: rest(right))


def is_none(value: Any, wanted: bool) -> Any:
    """`value is None` if `wanted`, or else `value is not None`."""
    if value is None:
        return wanted
    if type(value) in _UNDECIDED:
        return _compare(value, "Is" if wanted else "IsNot", None)
    return not wanted


def _compare(left: Any, name: str, right: Any) -> Any:
    if IS_ORDINARY[type(left)] and IS_ORDINARY[type(right)] and name in ("Is", "IsNot"):
        return (left is right) is (name == "Is")
    if left is UNSET or right is UNSET:
        UNSET.fail()
    is_column = Grouped in (type(left), type(right)) or (type(left) is Number and "In" in name)
    if (
        is_column
        and not changes.settled()
        and (result := _on_columns(left, name, right)) is not DECLINED
    ):
        return result
    if isinstance(left, Grouped):
        return by_group(left, lambda own: _compare(own, name, right))
    if isinstance(right, Grouped):
        return by_group(right, lambda own: _compare(left, name, own))
    if name in ("In", "NotIn"):
        found = contains(right, left)
        return found if name == "In" else negate(found)
    if name in ("Is", "IsNot"):
        return _identical(operator.is_ if name == "Is" else operator.is_not, left, right)
    op = _COMPARISONS[name]
    result = with_unified_keys(lambda own: _compare(left, name, own), left, [right])
    if result is not NotImplemented:
        return result
    if isinstance(left, (tuple, list, dict, set, deque, DictView)):
        if _differs(left) or _differs(right):  # Python would ask the items for one truth value.
            return for_each(lambda: op(own(left), own(right)))
    elif _has_generated(left, op) and differs((left, right)):
        return for_each(lambda: op(left, right))
    elif method := users_method(left, f"__{op.__name__}__"):
        # Otherwise the right side may have the first say.
        result = upcalls.call(method, left, right) if type(left) is type(right) else NotImplemented
        if result is not NotImplemented:
            return result
    return operate(op, left, right)


def _on_columns(left: Any, name: str, right: Any) -> Any:
    if name in ("Is", "IsNot"):  # Other objects may stand for each other.
        op = operator.is_ if name == "Is" else operator.is_not
        return columns.apply(op, (left, right), None) if right is None else DECLINED
    if name in _COMPARISONS:
        return columns.apply(_COMPARISONS[name], (left, right), columns.ATOMS)
    lanes, is_in = active(), name == "In"
    items, containers = columns.column(left, lanes), columns.column(right, lanes)
    if items is None or containers is None or not columns.ATOMS.issuperset(map(type, items)):
        return DECLINED
    kinds = set(map(type, containers))
    if kinds <= {str, set, frozenset, range} or (
        type(right) in (tuple, LocalList) and columns.ATOMS.issuperset(map(type, right))
    ):
        return columns.apply(lambda item, own: (item in own) is is_in, (left, right))
    # Another example may have added the key, with a value that lacks this one.
    if kinds == {dict} and MAY_LACK_EXAMPLES.isdisjoint(
        map(type, map(dict.get, containers, items))
    ):
        return look_up(lambda own, key: (key in own) is is_in, [containers, items])
    return DECLINED


def _identical(op: Callable[[Any, Any], bool], left: Any, right: Any) -> Any:
    """`is` or `is not`."""
    if (
        type(left) is MaskedBatch
        and right is None
        and (left._lanes.total == active().total or active().cohort.fork)
    ):
        left._lanes.require(active())  # An attribute that only some examples have.
    numbers = isinstance(left, Number) or isinstance(right, Number)
    if numbers and not isinstance(left, MaskedBatch) and not isinstance(right, MaskedBatch):
        return compute(op, left, right)
    if left is not right and may_be_identical(left, right):
        lanes = lanes_for((left, right))
        return number([op(same, True) for same in identical(left, right, lanes)], lanes)
    if isinstance(left, (Tensor, tuple)) and isinstance(right, (Tensor, tuple)):
        if (bits := identity.same(left, right)) <= 0:
            return op(bits, -1)
        lanes = active()
        return number([op(bits >> lane & 1, 1) for lane in lanes.ids.tolist()], lanes)
    return op(left, right)


def _has_generated(value: Any, op: Any) -> bool:
    """Whether a dataclass compares its fields for this operator, as ordinary Python."""
    is_data = hasattr(type(value), "__dataclass_fields__")
    return is_data and not users_method(value, f"__{op.__name__}__")


def _differs(value: Any) -> bool:
    if isinstance(value, DictView):
        value = value._mapping
    return find(value) is not None or (isinstance(value, deque) and find(list(value)) is not None)


def contains(container: Any, item: Any) -> Any:
    """`item in container`."""
    if _IS_CONSTANT[type(item)] and type(container) in (tuple, list, LocalList):
        kinds = set(map(type, container))
        if all(map(_IS_CONSTANT.__getitem__, kinds)) and not changes.settled():
            return item in container
    if hasattr(type(container), "__next__") and not isinstance(container, Stream):
        forbid("advances an iterator")
    if method := users_method(container, "__contains__"):
        return negate(negate(upcalls.call(method, container, item)))
    if isinstance(container, UserDict) and isinstance(container.data, UnevenContainer):
        container = container.data
    if isinstance(container, Tensor) and not isinstance(container, Number):
        return container.__contains__(item)  # The operator would ask for one bool.
    item = as_key(changes.check_read(container, item), item)
    if isinstance(container, UnevenContainer):
        if isinstance(container, HASHED) and _is_made_of_numbers(item):
            lanes = lanes_for(container)
            keys = columns.column(item, lanes) or []
            return number(list(map(operator.contains, container._column(lanes), keys)), lanes)
        return container.__contains__(item)  # type: ignore[operator]
    if isinstance(container, (dict, set, frozenset)):
        for leaf in leaves(item):
            if isinstance(leaf, (Number, Grouped)):
                return by_group(leaf, lambda own: contains(container, own), (item,))
        if isinstance(item, UnevenList):
            return for_each(lambda: own(item) in container)
        if not isinstance(container, dict):
            return item in container
        journal.read(container, item)
        return item in container and is_present(dict.get(container, item))
    if isinstance(container, Stream) or _holds_tensors(container, item):
        tests = Mapped(stream(container), functools.partial(_matches, item))
        return any_or_all(True, tests)
    if _differs(container) or _differs(item):
        return for_each(lambda: own(item) in own(container))
    return item in container


def _is_made_of_numbers(key: Any) -> bool:
    parts = key if type(key) is tuple else (key,)
    return all(type(x) is Number or type(x) in columns.ATOMS for x in parts)


def _matches(item: Any, x: Any) -> Any:
    same = x is item or (not isinstance(x, Number) and _compare(x, "Is", item))
    return either(same, lambda: _compare(x, "Eq", item))


def _holds_tensors(container: Any, item: Any) -> bool:
    """Whether a search is of or for batches, so that a kernel for each position beats a loop."""
    if not isinstance(container, (list, tuple, ValuesView)):
        return False
    values = container._entries if isinstance(container, UnevenList) else container
    return isinstance(container, ValuesView) or MaskedBatch in map(type, leaves((item, values)))
