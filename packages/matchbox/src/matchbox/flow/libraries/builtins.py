"""The builtins that convert, measure or inspect one value, and the functions of `operator`."""

import abc
import operator
import sys
from collections.abc import Callable
from types import MethodWrapperType
from typing import Any

import torch

from matchbox import upcalls
from matchbox.flow.calls.tables import FIRST, IN_C
from matchbox.flow.containers.iterators import Stream, to_list
from matchbox.flow.containers.local import DictView, LocalContainer, UnevenContainer, localize
from matchbox.flow.expressions.attributes import (
    attribute,
    attribute_or_unset,
    delete_attribute,
    has_attribute,
    is_present,
    require_present,
    set_attribute,
)
from matchbox.flow.expressions.comparisons import contains
from matchbox.flow.expressions.conditions import choose, negate
from matchbox.flow.expressions.operators import IN_PLACE_OPERATORS, in_place
from matchbox.flow.expressions.strings import render, to_text
from matchbox.flow.expressions.subscripts import delete_item, item, set_item
from matchbox.flow.per_group import active, by_group
from matchbox.flow.user_code import IS_ORDINARY, users_method
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.tracking import identity, twins
from matchbox.tracking.aliases import root_of
from matchbox.values.base import PerExample
from matchbox.values.columns import DECLINED
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import Number, Shape, compute


@IN_C.instead_of(len)
def _len(value: Any) -> Any:
    if isinstance(value, MaskedBatch) and value.dim():
        return value.size(0)
    value = value._mapping if isinstance(value, DictView) else value
    if isinstance(value, (UnevenList, UnevenContainer)):
        return value._length()
    method = users_method(value, "__len__")
    return upcalls.call(method, value) if method else DECLINED


@IN_C.function(int, float)
def _scalar(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = not any(isinstance(arg, PerExample) for arg in args)
    if is_plain or kwargs or isinstance(args[0], (UnevenList, UnevenContainer)):
        return DECLINED
    value, *rest = args
    return compute(kind, value.item() if isinstance(value, MaskedBatch) else value, *rest)


@IN_C.instead_of(bool)
def _bool(value: Any = False) -> Any:
    return _scalar(bool, value) if isinstance(value, MaskedBatch) else negate(negate(value))


@IN_C.instead_of(isinstance)
def _isinstance(value: Any, kinds: Any) -> Any:
    if isinstance(value, MaskedBatch):
        if not _names_a_subclass(kinds):
            return issubclass(torch.Tensor, kinds)
        return _of_originals(lambda x: isinstance(x, kinds), value)
    kind = _type(value)
    return DECLINED if kind is DECLINED else issubclass(kind, kinds)


def _names_a_subclass(kinds: Any) -> bool:
    """Whether the answer may depend on which kind of tensor a batch stands for."""
    if isinstance(kinds, tuple):
        return any(map(_names_a_subclass, kinds))
    is_plain = type(kinds) in (type, abc.ABCMeta) or kinds is torch.Tensor
    return not is_plain or (
        kinds is not torch.Tensor and kinds.__module__ not in sys.stdlib_module_names
    )


@IN_C.instead_of(type)
def _type(value: Any, *rest: Any) -> Any:
    if IS_ORDINARY[type(value)]:
        return DECLINED
    if isinstance(value, MaskedBatch):
        return _of_originals(lambda x: torch.Tensor if type(x) is MaskedBatch else type(x), value)
    if isinstance(
        value,
        (Number, Shape, UnevenList, UnevenContainer, LocalContainer, LocalList, Stream, DictView),
    ):
        return value._kind
    return DECLINED


def class_of(value: Any) -> Any:
    """`value.__class__`."""
    if type(value) is Grouped:
        return by_group(value, class_of)
    kind = _type(value)
    return value.__class__ if kind is DECLINED else kind


def _of_originals(func: Callable[[Any], Any], value: Any) -> Any:
    """A joined value may be a parameter for some examples, or an object that has another name."""
    is_alone = type(value) is MaskedBatch and not twins.families_of(root := root_of(value))
    if is_alone and active().cohort.fork is None and not twins.loans_of(root):
        return func(value)
    return merge([(part, func(x)) for part, x in identity.originals(value, active())])


@IN_C.instead_of(id)
def _id(value: Any) -> Any:
    return id(value) if IS_ORDINARY[type(value)] else _of_originals(id, value)


@IN_C.instead_of(getattr)
def _getattr(target: Any, name: str, *default: Any) -> Any:
    if name == "__class__":
        return class_of(target)
    if not default:
        return require_present(attribute(target, name))
    if isinstance(target, (Number, UnevenList)) and not has_attribute(target, name):
        return default[0]
    value = attribute_or_unset(target, name)
    if type(present := is_present(value)) is bool:
        return value if present else default[0]
    return choose(present, lambda: value, lambda: default[0])


@FIRST.function(object.__setattr__)
def _object_setattr(store: Any, /, *args: Any) -> None:
    set_attribute(*args, store=store)  # type: ignore[misc]


@FIRST.instance(MethodWrapperType, when=lambda method: method.__name__ == "__setattr__")
def _bound_setattr(method: Any, /, *args: Any) -> None:
    set_attribute(method.__self__, *args, store=lambda _, *rest: method(*rest))  # type: ignore[misc]


@IN_C.method(str, bytes)
def _string_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = (to_list(*args),) if method.__name__ == "join" else args
    return render(lambda *a, **k: localize(method(*a, **k)), *args, **kwargs)


IN_C.instead_of(print)(print)  # Once, and not for each group.
IN_C.instead_of(hasattr)(has_attribute)
IN_C.instead_of(setattr)(set_attribute)
IN_C.instead_of(delattr)(delete_attribute)
IN_C.instead_of(operator.getitem)(item)
IN_C.instead_of(operator.setitem)(set_item)
IN_C.instead_of(operator.delitem)(delete_item)
IN_C.instead_of(operator.contains)(contains)
IN_C.instead_of(operator.not_)(negate)
IN_C.function(*IN_PLACE_OPERATORS)(in_place)
IN_C.function(str, repr, ascii, format)(to_text)
