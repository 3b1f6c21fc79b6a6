"""Read, set and delete attributes, including properties and those that only some examples have.

An attribute that only some examples have holds a per-example value that lacks the others.
"""

import functools
import operator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from matchbox import private, upcalls
from matchbox.dispatch.autograd import clearing
from matchbox.errors import is_library, is_partial, refusal
from matchbox.flow.effects import changes, parts, unrewritten
from matchbox.flow.effects.sharing import (
    assign_pending,
    bystanders,
    call_and_settle,
    merge_assigned,
    shared_change,
)
from matchbox.flow.expressions.operators import SIMPLE, augment
from matchbox.flow.forks import effects
from matchbox.flow.per_group import active, by_group
from matchbox.flow.user_code import special_methods, users_method
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge, merge_column
from matchbox.outside import journal, places
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, diverged
from matchbox.state.raising import attempt, catch, go_on, raise_in
from matchbox.state.speculation import forbid, note_read
from matchbox.tracking import ownership
from matchbox.tracking.provenance import is_drawn, is_from_sizes, keep_first
from matchbox.values import columns
from matchbox.values.base import PerExample, differs, fields_of
from matchbox.values.grouped import Grouped
from matchbox.values.lists import UnevenList
from matchbox.values.number import Number, number

MAY_LACK_EXAMPLES = frozenset({MaskedBatch, Number, Grouped})


def is_per_example(target: Any) -> bool:
    """Whether an object may differ between examples. If not, its code can run as it is."""
    if unrewritten.needs_watching() or ownership.makers(target) is not None:
        return True
    held = target if isinstance(target, tuple) else getattr(target, "__dict__", {}).values()
    return any(issubclass(kind, PerExample) for kind in set(map(type, held)))


def _accessor(target: Any, name: str, kind: str) -> FunctionType | None:
    """The `fget` or `fset` of the user's property, if it is to be rewritten."""
    found = getattr(type(target), name, None)
    function = getattr(found, kind) if type(found) is property else None
    if type(function) is not FunctionType or is_library(function.__code__.co_filename):
        return None
    return function if kind == "fget" or is_per_example(target) else None  # A getter may draw.


def attribute(target: Any, name: str) -> Any:
    """`target.name`."""
    kind = type(target)
    if kind in SIMPLE:
        return getattr(target, name)
    state = CALL.get()
    record = state.journal
    if record is None or state.speculation or record.known.get((id(target), name)) is not kind:
        is_known = journal.read(target, name)
        if state.speculation is not None:
            _note_read(target, name)
        if kind is Grouped:
            return _of_groups(target, name)
        if record is None or (kind, name) not in record.stored:
            if _is_computed(target, name):
                return _computed(target, name)
            if record is not None and not record.closed:
                record.stored.add((kind, name))
        if is_known:
            record.known[id(target), name] = kind
    value = getattr(target, name)
    return parts.read(target, name, value) if type(value) is Grouped else value


def _of_groups(target: Grouped, name: str) -> Any:
    if (value := _of_column(target, name)) is not columns.DECLINED:
        return value
    if any(_is_computed(mine, name) or _has_hook(mine) for _, mine in target._groups):
        return by_group(target, lambda mine: attribute(mine, name))
    return getattr(target, name)


def _note_read(target: Any, name: str) -> None:
    if _has_hook(target):
        forbid("reads an attribute through a method of yours")
    note_read((target,), name, ACTIVE.get())


def _has_hook(target: Any) -> bool:
    return not {"__getattr__", "__getattribute__"}.isdisjoint(special_methods(type(target)) or ())


def _of_column(target: Grouped, name: str) -> Any:
    lanes = active()
    owners = target._column(lanes)
    samples = dict(zip(map(type, owners), owners, strict=True)) if owners else {}
    if not owners or any(_is_computed(own, name) or _has_hook(own) for own in samples.values()):
        return columns.DECLINED
    note_read(owners, name, lanes)
    values = columns.results(operator.attrgetter(name), (target,), lanes, None)
    if values is columns.DECLINED:
        return values
    journal.read_columns(owners, [name] * len(owners), lanes)
    return merge_column(values, lanes)


def _set_in_column(target: Grouped, name: str, value: Any) -> bool:
    """Set an ordinary attribute of objects that each belong to one example, if these are such."""
    lanes, state = active(), CALL.get()
    owners = target._column(lanes)
    if owners is None or state.speculation or state.pending or changes.settled():
        return False
    kinds: set[Any] = set(map(type, owners))
    for kind in kinds:
        if kind.__setattr__ is not object.__setattr__ or hasattr(
            getattr(kind, name, None), "__set__"
        ):
            return False
    for lane, owner in zip(lanes.ids.tolist(), owners, strict=True):
        made = ownership.makers(owner)
        if made is None or made.bits != 1 << lane or not hasattr(owner, "__dict__"):
            return False
    own = columns.column(value, lanes) if type(value) in (Number, Grouped) else None
    for owner, mine in zip(owners, own or [value] * len(owners), strict=True):
        setattr(owner, name, mine)
    return True


def _is_computed(target: Any, name: str) -> bool:
    """Whether a property or another descriptor in Python gives the attribute."""
    found = getattr(type(target), name, None)
    return found is not None and (
        type(found) is property or type(getattr(type(found), "__get__", None)) is FunctionType
    )


def _computed(target: Any, name: str) -> Any:
    found = getattr(type(target), name)
    if type(found) is not property and name not in getattr(target, "__dict__", ()):
        ownership.require_own_object(target)  # It may keep what it computes.
    if type(found) is functools.cached_property and is_per_example(target):
        return _cached(target, name, found.func)
    if getter := _accessor(target, name, "fget"):
        try:
            return (call_and_settle if is_per_example(target) else upcalls.call)(getter, target)
        except AttributeError as error:
            if is_partial(error) or not hasattr(type(target), "__getattr__"):
                raise
            return target.__getattr__(name)
    if isinstance(target, torch.Tensor) or not unrewritten.needs_watching():
        return getattr(target, name)
    return unrewritten.run(getattr, (target, name), {}, roots=[getattr(found, "fget", found)])


def _cached(target: Any, name: str, getter: Any) -> Any:
    """A `cached_property`, which is computed for the examples that lack it."""
    lanes, old = active(), vars(target).get(name, UNSET)
    lacking = lanes - old._lanes if changes.is_of_batch(old, lanes) else lanes.some(0)
    if lacking := lanes if old is UNSET else lacking:
        part, value = attempt(lacking, call_and_settle, getter, target)
        if part:
            vars(target)[name] = value
            changes.settle(target, name, old, part)
        go_on(lanes)
    return vars(target)[name]


def _watched_store(target: Any, name: str, store: Any) -> Any:
    """`store`, run by `unrewritten` if it leads to the user's `__setattr__` or descriptor."""
    if not unrewritten.needs_watching():
        return store
    found = getattr(type(target), name, None)
    code = [found.fset if type(found) is property else users_method(found, "__set__")]
    code += [users_method(target, "__setattr__")] if store is setattr else []
    if not any(code):
        return store
    return lambda *args: unrewritten.run(store, args, {}, roots=code, stores=[name], once=True)


class AttributeTarget:
    """Stands for an object as the target of `obj.name = ...` or `obj.name += ...`."""

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "target", target)

    def __getattribute__(self, name: str) -> Any:
        return augment(attribute(object.__getattribute__(self, "target"), name))

    def __setattr__(self, name: str, value: Any) -> None:
        set_attribute(object.__getattribute__(self, "target"), name, value)

    def __delattr__(self, name: str) -> None:
        delete_attribute(object.__getattribute__(self, "target"), name)


def narrow_number(value: Any) -> Any:
    """A per-example number, which becomes a plain one if the running examples agree on it."""
    return value._here() if type(value) is Number else value


def _others_with_attribute(target: Any, name: str) -> Lanes | None:
    others = bystanders(target)
    setter = isinstance(getattr(type(target), name, None), property)
    if others is not None and isinstance(target, Tensor):
        raise refusal(
            f"Only some examples set the attribute {name} of a tensor, which cannot keep one for "
            "each. Keep the value in a variable, or set it outside the branch or loop."
        )
    if others is not None and setter:
        raise shared_change(f"set the property {name} of", target)
    return others


def keep_first_draw(
    module: nn.Module, name: str, value: Any, persistent: bool | None = None
) -> None:
    """If a module draws a weight that it found missing, all get the first example's draw."""
    if is_drawn(value) and not value._axes and getattr(module, name, None) is None:
        saved = private.is_saved(module, name) if persistent is None else persistent
        if getattr(value, "_is_param", False) or (saved and journal.have_read(module, name)):
            keep_first(value)


def set_attribute(target: Any, name: str, value: Any, store: Any = setattr) -> None:
    """`target.name = value`, for the running examples alone."""
    state = CALL.get()
    made = state.scope and state.speculation is None and state.scope.objects.get(id(target))
    if made and made[1] is ACTIVE.get() and store is setattr and parts.IS_PLAIN[type(target), name]:
        setattr(target, name, narrow_number(value))  # No other example can see the object.
        return
    if store is setattr and effects.store(target, name, value):
        return
    if isinstance(target, (type, FunctionType)) and (scope := ownership.current()):
        scope.stand_ins.clear()  # A function may get other defaults, and a class a property.
        journal.forget_known()
        parts.IS_PLAIN.clear()
    if isinstance(target, Grouped):
        if store is not setattr or not _set_in_column(target, name, value):
            by_group(target, lambda mine: set_attribute(mine, name, value, store))
        return
    ownership.require_own_object(target)
    if isinstance(target, nn.Module):
        keep_first_draw(target, name, value)
    if isinstance(target, Tensor) and name in ("grad", "requires_grad") and diverged():
        if name == "grad" and value is None:
            clearing.clear(target)
        else:
            store(target, name, value)  # Tensors know which examples these may reach.
        return
    direct = store is setattr and users_method(target, "__setattr__") is None
    if direct and not isinstance(target, nn.Module) and (setter := _accessor(target, name, "fset")):
        call_and_settle(setter, target, value)
        return
    if CALL.get().pending is None or differs(value):  # A pending plain value is settled.
        journal.write(target, name, value, store)
    store = _watched_store(target, name, store)
    if assign_pending(target, name, lambda: store(target, name, narrow_number(value))):
        return
    others = _others_with_attribute(target, name)
    if others and store is setattr and parts.assign(target, name, value, others):
        return
    value = (
        merge_assigned(others, getattr(target, name, UNSET), value)
        if others
        else narrow_number(value)
    )
    noted = isinstance(target, nn.Module) and places.follows(target, name, store)
    with journal.paused() if noted else private.NO_CHANGE:
        store(target, name, value)


def delete_attribute(target: Any, name: str) -> None:
    if isinstance(target, Grouped):
        by_group(target, delete_attribute, (target, name))
        return
    ownership.require_own_object(target)
    if assign_pending(target, name, lambda: delattr(target, name)):
        return
    others = _others_with_attribute(target, name)
    held = (fields_of(target) or {}).get(name) if others is None else getattr(target, name, UNSET)
    if is_present(held) is not True or (others and hasattr(type(target), name)):
        raise refusal(f"Only some examples have or delete {name}. Set it to None instead.")
    if others and (rest := merge_assigned(others, getattr(target, name), UNSET)) is not UNSET:
        setattr(target, name, rest)
    else:
        delattr(target, name)


def has_attribute(target: Any, name: str) -> Any:
    if isinstance(target, (Number, UnevenList)):
        kind = target._kind if isinstance(target, UnevenList) else type(target._numbers[0])
        return hasattr(kind, name)
    return is_present(attribute_or_unset(target, name))


def attribute_or_unset(target: Any, name: str) -> Any:
    """An attribute, as a value that lacks the examples which have none."""
    record, kind = CALL.get().journal, type(target)
    is_known = record is not None and record.known.get((id(target), name)) is kind
    if is_known and CALL.get().speculation is None:
        value = getattr(target, name, UNSET)
        return parts.read(target, name, value) if type(value) is Grouped else value
    if _accessor(target, name, "fget") is None:
        is_known = journal.read(target, name)
        note_read((target,), name, ACTIVE.get())
        if is_known and kind is not Grouped and not _is_computed(target, name):
            record.known[id(target), name] = kind
        value = getattr(target, name, UNSET)
        return parts.read(target, name, value) if type(value) is Grouped else value
    lanes = active()
    found = catch(AttributeError, lanes, attribute, target, name)
    return merge([part for part in (found, (go_on(lanes) - found[0], UNSET)) if part[0]])


def is_present(value: Any) -> Any:
    """For each example, whether it has this value."""
    lanes = ACTIVE.get()
    if lanes and type(value) in MAY_LACK_EXAMPLES:
        if (held := value._lanes) is lanes:
            return True
        if held.cohort.fork is not lanes.cohort.fork:
            held.require(lanes)
            return True
        if held.total == lanes.total and lanes.bits & ~held.bits:
            return number(np.isin(lanes.ids, held.ids).tolist(), lanes, is_from_sizes(value))
    return value is not UNSET


def require_present(value: Any, error: Exception | None = None) -> Any:
    """The value of an attribute or item. The examples that lack it raise, as they would alone."""
    if type(value) in MAY_LACK_EXAMPLES and is_present(value) is not True:
        lanes = active()
        raise_in(
            lanes - value._lanes, error or AttributeError("This example has no such attribute.")
        )
        go_on(lanes)
    return value


DICT_OF = operator.attrgetter("__dict__")


def list_attributes(func: Any, target: Any, **options: Any) -> Any:
    """`vars`, `dir` or `DICT_OF`, if the examples that share an object agree on its attributes."""
    forbid("looks at all the attributes of an object")
    if type(target) is Grouped:
        return by_group(target, lambda own: list_attributes(func, own, **options))
    for name, value in (fields_of(target) or {}).items():
        if isinstance(value, PerExample) and has_attribute(target, name) is not True:
            raise refusal(
                f"Only some examples have the attribute {name}. Test it with hasattr, or give it "
                "a value for all of them, such as None, before the branch or loop."
            )
    return func(target) if func is DICT_OF else upcalls.call(func, target, **options)
