"""Fit the columns of appended files to the types that a dataset already has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bagfile.storage import AnyPath
from granular.codecs import TypeName
from granular.datasets import DECODE_OPTIONS
from granular.datasets import open as open_dataset
from granular.importing import decode_options, naming
from granular.importing.appending import ANEW
from granular.importing.importer import ColumnName
from granular.importing.inference import from_values
from granular.importing.inference.decide import ColumnFacts
from granular.importing.inference.kinds import Cell, ListOf, Value
from granular.importing.inference.layout import Layout
from granular.importing.plan import ColumnPlan, Plan, merge_attrs

_EXACT_AS_FLOATS = {Cell.INT, Cell.BLANK, Value.INT}


def fit_plan(plan: Plan, facts: Mapping[ColumnName, ColumnFacts], dataset: AnyPath) -> None:
    """Give a plan the dataset's types and attributes, unless some value would not fit them."""
    with open_dataset(dataset) as reader:
        spec, attrs, plan.start = reader.spec, dict(reader.attrs), len(reader)
        if not plan.length:  # As when a day's file is empty.
            plan.columns = [ColumnPlan(key, key, name) for key, name in spec.items()]
            return
        columns = {column.key: column for column in plan.columns}
        if extra := [key for key in columns if key not in spec]:
            raise ValueError(
                f"The new files have the column {extra[0]!r}, which {dataset} lacks. Leave it out "
                f"with --keys, or {ANEW}. If you renamed its key, rename it back while you append."
            )
        plan.columns, options = [], {}
        for key in dict.fromkeys([*columns, *spec]):
            stored = TypeName(spec[key])
            if key not in columns and not stored.endswith("?"):
                raise ValueError(
                    f"The new files lack the column {key!r}, in which {dataset} allows no missing "
                    f"values. Add it to them, or {ANEW}. If add_columns made it, drop it while "
                    "you append."
                )
            column = columns.get(key, ColumnPlan((key, -1), key, stored))
            sample = (
                _first_value(reader, key) if stored.base in ("array", "msgpack", "tree") else None
            )
            seen = facts.get(column.name, ColumnFacts())
            if not (fitted := _fit(column, seen, stored, sample)):
                raise ValueError(_misfit(column, seen, stored, sample, dataset))
            plan.columns.append(fitted)
            if seen.forms and TypeName(column.type).base == stored.base:
                options[key] = decode_options.options_after_append(reader, key, seen.forms)
    for key, alone in plan.attrs.pop(DECODE_OPTIONS, {}).items():
        plan.notes = [note for note in plan.notes if note != decode_options.note(key, alone)]
    if {"episode_index", "fps"} <= spec.keys() and attrs.get("fps") != plan.attrs.get("fps"):
        for each in attrs, plan.attrs:  # Only the key can tell each episode's rate now.
            each.pop("fps", None)
    plan.attrs = _joined_attrs(attrs, plan.attrs, dataset)
    before = attrs.get(DECODE_OPTIONS, {})
    if changed := {key: own for key, own in options.items() if own != before.get(key, {})}:
        plan.attrs[DECODE_OPTIONS] = before | changed
        plan.notes += [decode_options.note(key, own) for key, own in changed.items() if own]
    plan.notes = [note for note in plan.notes if " stays text, " not in note]


def _first_value(reader: Any, key: str) -> Any:
    values = (reader[index, [key]][key] for index in range(len(reader)))
    return next((value for value in values if value is not None), None)


def _fit(
    column: ColumnPlan, facts: ColumnFacts, stored: TypeName, sample: Any
) -> ColumnPlan | None:
    """Return how to store a column as the type of `sample`, or None if that would change it."""
    fitted = column._replace(type=stored)
    kinds, inferred = facts.kinds.keys(), not (facts.declared_types or column.forced)
    own, wanted = column.plain_type, fitted.plain_type
    has_gaps = facts.has_missing or (Cell.BLANK in kinds and not fitted.holds_text)
    is_text = inferred and all(isinstance(kind, Cell) for kind in kinds)
    if is_text and (wanted == "utf8" or kinds <= {Cell.BLANK}):
        return fitted if stored.endswith("?") or not has_gaps else None
    if column.type.endswith("?") and not stored.endswith("?"):
        return None
    if wanted == "array" and sample is not None and (own == "array" or kinds == {Value.EMPTY_LIST}):
        if kinds != {Value.EMPTY_LIST}:
            found = column if column.dtype else facts.layout.shared_array()
            if not found or found.rank != sample.ndim:
                return fitted if stored.endswith("?") else None
            small = inferred and kinds <= {Value.EMPTY_LIST, ListOf(Value.INT, found.rank)}
            exact = found.dtype != "int64" or sample.dtype.kind != "f" or small
            exact &= (found.dtype == "bool") == (sample.dtype == bool)
            if not (np.can_cast(found.dtype or "", sample.dtype) and exact):
                return None
        return fitted._replace(dtype=sample.dtype.name, rank=sample.ndim, inner=sample.shape[1:])
    if inferred and not is_text and wanted == "msgpack" and stored.endswith("?"):
        unfit = {*from_values.BEYOND_MSGPACK, Value.TREE, Value.NDARRAY}
        return fitted._replace(dtype=None) if unfit.isdisjoint(kinds) else None
    if inferred and kinds == {Value.EMPTY_LIST} and wanted.is_sequence:
        return fitted._replace(dtype=None)
    if own == wanted and sample is not None and not stored.endswith("?"):
        (layout := Layout.of([sample])).merge(facts.layout)  # A batch must still stack them.
        return None if layout.varies else fitted
    if not column.forced and own.base == "mask" and own.with_base("image") == wanted:
        return fitted  # The dataset is from before such columns were masks.
    as_floats = inferred and wanted == "float" and kinds <= _EXACT_AS_FLOATS and own == "int"
    return fitted if own == wanted or as_floats else None


def _misfit(
    column: ColumnPlan, facts: ColumnFacts, stored: str, sample: Any, dataset: AnyPath
) -> str:
    remedy = f"--type {column.key}={stored}"
    found = f"{column.type} of {column.dtype}" if column.dtype else column.type
    if isinstance(sample, np.ndarray):
        remedy = remedy.replace("=array", f"=array:{sample.dtype}")
        stored = f"{stored} of {sample.dtype} with {sample.ndim} axes"
    elif found == stored:
        found = f"{found} of another form"
    last = [*facts.kinds.values()][-1:]
    example = "".join(f" (see {value} at {where})" for where, value in last)
    return (
        f"The column {naming.spelling(column.name)!r} is {stored} in {dataset}, but {found} in "
        f"the new files{example}. If its values fit, pass {remedy}. Otherwise, {ANEW}."
    )


def _joined_attrs(old: dict[str, Any], new: Mapping[str, Any], dataset: AnyPath) -> dict[str, Any]:
    classes = dict(old.get("class_names", {}))
    for key, names in new.get("class_names", {}).items():
        for label, (ours, theirs) in enumerate(zip(classes.get(key, ()), names, strict=False)):
            if ours != theirs:
                raise ValueError(
                    f"In the column {key!r}, the label {label} is {ours!r} in {dataset}, but "
                    f"{theirs!r} in the new files. To number the classes anew, {ANEW}."
                )
        classes[key] = max(classes.get(key, []), names, key=len)
    # An export narrows a column again only if all of its files were narrow.
    narrow = dict(old.get("source_types", {}).items() & new.get("source_types", {}).items())
    joined = merge_attrs(old, {name: new[name] for name in new if name != "column_order"})
    own = {"class_names": classes, "source_types": dict(sorted(narrow.items()))}
    return joined | {name: value for name, value in own.items() if name in joined}
