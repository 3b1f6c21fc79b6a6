"""Which fields a loader's batches have, judging by the first datapoints and the stored types."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from bagfile import CorruptBagError, StoreError
from granular.datasets import Reader
from granular.loading import collate
from granular.loading.collate import Dense, Field, Mismatch, Nested, Nullable, Uneven, describe
from granular.loading.seeding import Seeder, restoring
from granular.sources.base import Source

LOOK_AHEAD = 256  # How many steps to search for the type of a list that starts empty.


def infer_fields(
    source: Source, uneven: Mapping[str, Collection[str]], seeder: Seeder | None, skip: bool
) -> tuple[Nested, int]:
    """Return the fields, and the step that they come from: 0, unless damage there is skipped.

    `uneven` has the keys whose shape varies, under the name of the argument that lists them.
    """
    if source._end == 0:
        return Nested("", {}), 0

    def datapoint(step: int) -> Any:
        with restoring(seeder):
            return seeder.run(step, lambda _: source._at(step)) if seeder else source._at(step)

    ragged = [key for keys in uneven.values() for key in keys]
    step, end = 0, min(source._end or 2**32, 2**32)
    while True:
        try:
            example = datapoint(step)
            later = range(step + 1, min(step + LOOK_AHEAD, end))
            root = _root(source, _filled(example, datapoint, later), ragged)
            break
        except Exception as cause:
            following = step + 1 + step // 16  # Damage comes in runs, so take ever longer strides.
            if not (skip and isinstance(cause, CorruptBagError) and following < end):
                error = collate.explain(cause, step)
                raise error from error.__cause__
            step = following
    known = _key_paths(root)
    for owner, keys in uneven.items():
        if unknown := [key for key in keys if key not in known]:
            raise ValueError(f"{owner} names {unknown}, but the datapoints have the keys {known}.")
    return root, step


def _filled(example: Any, datapoint: Callable[[int], Any], later: range) -> Any:
    """Return an example whose empty lists are replaced by those of later steps."""
    if not isinstance(example, Mapping):
        raise Mismatch(
            "",
            f"is of type {type(example).__name__}, but the Loader needs a dict. "
            "Wrap the source: Transform(source, lambda value: {'key': value}).",
        )
    for step in later:
        if not _has_gaps(example):
            break
        try:
            example = _fill_gaps(example, datapoint(step))
        except StoreError:  # The spec must not depend on the network.
            raise
        except Exception:  # It is reported when its turn comes.
            continue
    return example


def _root(source: Source, example: Mapping[Any, Any], ragged: Collection[str]) -> Nested:
    unsigned, optional = set(), set()
    for leaf in source._leaves():
        for key, kind in leaf.data.spec.items() if isinstance(leaf.data, Reader) else ():
            if leaf.columnar and kind in ("u64", "u64[]"):
                unsigned.add(key)
            if "?" in kind and key not in ragged and f"{key}/samples" not in ragged:
                optional.add(key)
    fields = {
        key: Nullable(key) if key in optional else _field(value, ragged, unsigned, str(key))
        for key, value in example.items()
    }
    return Nested("", fields)


def _field(value: Any, ragged: Collection[str], unsigned: Collection[str], name: str) -> Field:
    """Return the field for an example. Nested keys are named `outer/inner`."""
    if isinstance(value, Mapping) and name not in ragged:
        prefix = f"{name}/" if name else ""
        fields = {key: _field(value[key], ragged, unsigned, f"{prefix}{key}") for key in value}
        return Nested(name, fields)
    array = collate.as_array(value, name in unsigned)
    if name in ragged:
        if array is None and isinstance(value, Mapping):
            inner = [f"{name}/{key}" for key in value]
            raise Mismatch(name, f"is a dict. In ragged=, name those of {inner} that are uneven.")
        if collate.is_empty_list(value):
            array = np.empty(0, collate.UINT64 if name in unsigned else collate.INT64)
        if array is None:
            raise Mismatch(
                name,
                f"is {describe(value)}, but a ragged key must hold arrays or lists of numbers. "
                "Leave it out of ragged=, or convert it in a Transform.",
            )
        return Uneven(name, array)
    if array is None and isinstance(value, int):
        raise Mismatch(name, f"is {describe(value)}. Convert it to a string in a Transform.")
    return Field(name) if array is None else Dense(name, array)


def _key_paths(field: Field) -> list[str]:
    """Return the names of all keys that hold values."""
    if isinstance(field, Nested):
        return [name for inner in field.fields.values() for name in _key_paths(inner)]
    return [field.name]


def _has_gaps(value: Any) -> bool:
    """Say whether an empty list hides the type of any key."""
    if isinstance(value, Mapping):
        return any(map(_has_gaps, value.values()))
    return collate.is_empty_list(value)


def _fill_gaps(value: Any, other: Any) -> Any:
    """Replace the empty lists in a datapoint by what another has in their place."""
    if isinstance(value, Mapping) and isinstance(other, Mapping):
        return {key: _fill_gaps(item, other.get(key, item)) for key, item in value.items()}
    return other if collate.is_empty_list(value) and isinstance(other, list | tuple) else value
