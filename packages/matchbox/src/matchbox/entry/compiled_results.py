"""Make what Dynamo's code has returned into what rewritten code would have."""

import copy
import gc
import sys
from collections import Counter
from typing import Any

from torch import Tensor

from matchbox.flow.containers.local import localize
from matchbox.lowering.graphs import Lasting
from matchbox.merge import merge
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, differs, fields_of, rebuild
from matchbox.values.columns import ATOMS
from matchbox.values.grouped import Parts


def adopted(holder: list[Any], containers: list[Any]) -> Any:
    """The result, from the only list that has what `step` returned. It had copies of `containers`.

    The result's new containers and objects come to belong to the running examples.
    """
    done = {id(own): given for own, given in zip(holder[1], containers, strict=True)}
    if not all(_is_unchanged(*pair) for pair in zip(holder[1], containers, strict=True)):
        raise Lasting("it changes a list or a dict that it is given")
    new = _new_objects(holder)
    kept = []  # So that no id is used again.

    def convert(value: Any) -> Any:
        key = id(value)
        if key in done or key not in new:
            return done.get(key, value)
        kept.append(value)
        if isinstance(value, tuple):
            done[key] = rebuild(value, [convert(item) for item in value])
            return done[key]
        for table in _tables(value):
            for name, item in list(dict.items(table)):
                dict.__setitem__(table, name, convert(item))
        if isinstance(value, list):
            value[:] = map(convert, value)
        done[key] = localize(value)
        if done[key] is value:
            ownership.note_object(value)
        return done[key]

    return convert(holder[0])


def _is_unchanged(own: Any, given: Any) -> bool:
    if isinstance(own, dict) and isinstance(given, dict):
        return _is_unchanged([*own.items()], [*given.items()])
    if isinstance(own, (tuple, list)) and isinstance(given, (tuple, list)):
        return len(own) == len(given) and all(map(_is_unchanged, own, given))
    return own is given or (type(own) is type(given) and type(own) in ATOMS and own == given)


def _tables(value: Any) -> list[dict[Any, Any]]:
    fields = fields_of(value)
    return [value] * isinstance(value, dict) + ([] if fields is None else [fields])


def _new_objects(holder: list[Any]) -> set[int]:
    """The ids of those that only `holder` leads to."""
    new, counts, waiting = set[int](), Counter[int](), [holder]
    while waiting:
        children = gc.get_referents(waiting.pop())
        while children:
            child = children.pop()
            if not issubclass(type(child), (Tensor, int, float)):
                counts[id(child)] += 1
                alone = object()
                if sys.getrefcount(child) - sys.getrefcount(alone) == counts[id(child)]:
                    if type(child) is str:  # Dynamo's code has formatted the whole batch.
                        raise Lasting("it returns a string of a tensor or a size")
                    new.add(id(child))
                    waiting.append(child)
    return new


def joined(parts: Parts, done: dict[Any, Any] | None = None) -> Any:
    """One result from those of disjoint sets of examples.

    Uncompiled, they would have filled one object together. So objects are joined field by field.
    """
    done = {} if done is None else done
    first, key = parts[0][1], tuple(id(value) for _, value in parts)
    if key in done or len(set(key)) == 1:
        return done.get(key, first)
    if len({_form(value) for _, value in parts}) > 1 or _form(first) is None:
        done[key] = merge(parts, copy=True)
    elif isinstance(first, (tuple, list)):
        columns = [[(lanes, own[at]) for lanes, own in parts] for at in range(len(first))]
        done[key] = localize(rebuild(first, [joined(column, done) for column in columns]))
    else:
        out = done[key] = copy.copy(first)
        ownership.note_object(out)
        for at, table in enumerate(_tables(out)):
            for name in list(table):
                column = [(lanes, _tables(own)[at][name]) for lanes, own in parts]
                dict.__setitem__(table, name, joined(column, done))
    return done[key]


def _form(value: Any) -> Any:
    """Equal for containers or objects of batches that have the same places."""
    if issubclass(type(value), PerExample) or not differs(value):
        return None
    kind = getattr(value, "_kind", type(value))
    if isinstance(value, (tuple, list)):
        return kind, len(value)
    return (kind, *map(frozenset, tables)) if (tables := _tables(value)) else None
