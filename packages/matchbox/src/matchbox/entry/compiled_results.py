"""Make what Dynamo's code has returned into what rewritten code would have."""

import copy
import gc
import sys
from collections import Counter
from typing import Any

from torch import Tensor

from matchbox.flow.containers.local import localize
from matchbox.lowering.graphs import Uncompiled
from matchbox.merge import merge
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, differs, fields_of, rebuild
from matchbox.values.grouped import Parts


def adopted(holder: list[Any], originals: dict[int, Any]) -> Any:
    """The result that only `holder` refers to, with `originals` in place of their stand-ins.

    Its new containers and objects come to belong to the running examples.
    """
    new, leaks = _new_objects(holder, originals)
    done = dict(originals)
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

    holder[0] = convert(holder[0])
    done.clear(), kept.clear()  # type: ignore[func-returns-value]
    if leaks and _new_objects(holder, originals)[1]:
        raise Uncompiled("it returns its argument inside a function or an object of a library's")
    return holder[0]


def _tables(value: Any) -> list[dict[Any, Any]]:
    fields = fields_of(value)
    return [value] * isinstance(value, dict) + ([] if fields is None else [fields])


def _new_objects(holder: list[Any], originals: dict[int, Any]) -> tuple[set[int], bool]:
    """Those that only `holder` leads to, and whether a stand-in is in one of them."""
    new, counts, waiting, leaks = set[int](), Counter[int](), [holder], False
    while waiting:
        children = gc.get_referents(waiting.pop())
        while children:
            child = children.pop()
            if id(child) in originals:
                leaks = True
            elif not issubclass(type(child), (Tensor, int, float)):
                counts[id(child)] += 1
                alone = object()
                if sys.getrefcount(child) - sys.getrefcount(alone) == counts[id(child)]:
                    if type(child) is str:  # Dynamo's code has formatted the whole batch.
                        raise Uncompiled("it returns a string of a tensor or a size")
                    new.add(id(child))
                    waiting.append(child)
    return new, leaks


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
