"""The first pass: look at every row, and plan the keys and types that hold all of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from granular.codecs import TypeName, encoders, find_encoder
from granular.datasets import DECODE_OPTIONS
from granular.importing import decode_options, naming
from granular.importing.chunks import (
    as_cells,
    media_type,
    read_columns,
    require_few_columns,
    short_repr,
    without_rows,
)
from granular.importing.encode import encode_column
from granular.importing.formats._columns import Column, array_of, numbers, presence
from granular.importing.formats._masks import names_a_mask
from granular.importing.importer import Chunk, ColumnName, Skipped
from granular.importing.inference import from_text, from_values
from granular.importing.inference.decide import (
    ColumnFacts,
    Example,
    plan_column,
    refuse_doubtful_floats,
)
from granular.importing.inference.kinds import Kind, ListOf, Value
from granular.importing.inference.layout import Layout, inner_shape
from granular.importing.plan import (
    CUTS,
    MAX_LISTED,
    ColumnPlan,
    ImportOptions,
    Plan,
    merge_attrs,
    split_dtype,
)
from granular.importing.workers import Outcome


@dataclass
class ChunkSurvey:
    """What a worker found in one chunk."""

    length: int  # Without the broken rows.
    # For each column and each kind of value in it: the first such row, and that value's repr.
    kinds: dict[ColumnName, dict[Kind, tuple[int, str]]]
    ignored: Sequence[ColumnName]  # Columns that `--keys` leaves out.
    types: Mapping[ColumnName, str]  # Those that the chunk, or its Arrow table, declares.
    notes: Mapping[str, str] = field(default_factory=dict)
    broken: dict[int, Skipped] = field(default_factory=dict)
    layouts: dict[ColumnName, Layout] = field(default_factory=dict)
    forms: dict[ColumnName, set[decode_options.Form]] = field(default_factory=dict)


def survey_chunk(chunk: Chunk, options: ImportOptions) -> Outcome:
    """Return a `ChunkSurvey` of each column's kinds of value, or raise what storing them would."""

    def wanted(name: ColumnName) -> bool:
        return options.keys is None or naming.may_become(name, options.keys)

    declared = dict.fromkeys(filter(wanted, chunk.types))
    types = [chunk.types[name] for name in declared]
    may_gain_gaps = options.missing and any(each.startswith("utf8") for each in types)
    if chunk.length is not None and not (may_gain_gaps or any(map(media_type, types))):
        ignored = [name for name in chunk.types if name not in declared]
        found = ChunkSurvey(chunk.length, {name: {} for name in declared}, ignored, chunk.types)
        return Outcome(found, in_python=False)
    contents = read_columns(chunk, wanted, options.missing)
    own = {
        n: c.type
        for n, c in contents.columns.items()
        if isinstance(c, Column) and c.type.strip("?")
    }
    chunk = replace(chunk, types={**({} if chunk.text else own), **chunk.types})
    if not chunk.exact:
        chunk = replace(chunk, types={n: _by_name(n, kind) for n, kind in chunk.types.items()})
    broken = dict(contents.broken)
    if broken and not options.skip_broken:
        where, reason = broken[min(broken)]
        raise ValueError(f"{where}: {reason}. To leave such rows out, pass --skip-broken.")
    for name, values in contents.columns.items():
        reasons = _find_broken_media(chunk, name, values, options)
        if options.skip_broken and not chunk.text and name not in chunk.types:
            reasons |= _find_broken_text(name, values) if array_of(values) is None else {}
        broken |= {row: Skipped(chunk.where(row), reason) for row, reason in reasons.items()}
    (contents, kept), locate = without_rows(contents, broken), chunk.where
    chunk = replace(chunk, locate=lambda row: locate(kept[row]))
    survey = ChunkSurvey(contents.length, {}, contents.ignored, chunk.types, contents.notes, broken)
    for name in contents.columns | declared:
        values = contents.columns[name] if name in contents.columns else [None] * contents.length
        first_rows: Mapping[Kind, int]
        if name in chunk.types:
            first_rows = _find_gap(values)
        elif chunk.text and (cells := as_cells(values)) is not None:
            first_rows = from_text.find_kinds(cells, options.decimal_comma)
        else:
            first_rows = from_values.find_kinds(values)
        survey.kinds[name] = {k: (kept[r], _shown(values, r)) for k, r in first_rows.items()}
        survey.layouts[name] = _find_layout(chunk.types.get(name, ""), first_rows, values)
        _try_encoding(chunk, name, values, options)
        if TypeName(type_name := _stated_type(chunk, name, options)).media:
            survey.forms[name] = decode_options.find_forms(type_name, values)
    return Outcome(survey, contents.in_python)


def _by_name(name: ColumnName, type_name: str) -> str:
    """Return the type of a column, which is `mask` for images whose name says so."""
    is_mask = TypeName(type_name).base == "image" and names_a_mask(naming.spelling(name))
    return str(TypeName(type_name).with_base("mask")) if is_mask else type_name


def _stated_type(chunk: Chunk, name: ColumnName, options: ImportOptions) -> str:
    """Return the type that the user chose, or else the one that the chunk declares, if any."""
    words = (naming.spelling(name), naming.to_keys([name])[name]) if options.types else ()
    chosen = next((options.types[word] for word in words if word in options.types), None)
    return chosen or chunk.types.get(name, "")


def _find_gap(values: Sequence[Any]) -> dict[Kind, int]:
    if (array := array_of(values)) is not None:
        gaps: Any = np.flatnonzero(~presence(array))
    else:
        gaps = [row for row, value in enumerate(values) if value is None]
    return {Value.MISSING: int(gaps[0])} if len(gaps) else {}


def _shown(values: Sequence[Any], row: int) -> str:
    array = array_of(values)
    return short_repr(values[row] if array is None else array[row].as_py())


def _find_layout(declared: str, kinds: Mapping[Kind, int], values: Sequence[Any]) -> Layout:
    """Look at the values, unless their type or their kinds already tell their form."""
    if (array := array_of(values)) is not None:  # All of its lists are of one form.
        is_filled = declared.startswith("array") and array.null_count < len(array)
        return Layout.of([numbers(array.flatten())] if is_filled and array.type.num_fields else [])
    nested = kinds.keys() & {Value.NESTED, Value.TREE, Value.NDARRAY}
    if nested or declared.startswith(("msgpack", "tree", "array", "int")):
        layout = Layout.of(values)
        arrays = (value for value in values if type(value) is np.ndarray and value.ndim > 1)
        layout.add_shapes({array.shape[1:] for array in arrays})
        return layout
    layout = Layout()
    if any(isinstance(kind, ListOf) and kind.rank > 1 for kind in kinds):
        layout.add_shapes({inner_shape(value) for value in values if type(value) is list and value})
    return layout


def _find_broken_text(name: ColumnName, values: Sequence[Any]) -> dict[int, str]:
    """Return the rows that have half of a surrogate pair, as of an emoji that was cut in two."""

    def is_broken(value: Any) -> bool:
        if isinstance(value, dict):
            return any(map(is_broken, value.items()))
        if isinstance(value, list | tuple):
            return any(map(is_broken, value))
        return isinstance(value, str) and not from_values.fits_utf8([value])

    reason = f"column {naming.spelling(name)!r}: it has half of a surrogate pair"
    return {row: reason for row, value in enumerate(values) if is_broken(value)}


def _try_encoding(
    chunk: Chunk, name: ColumnName, values: Sequence[Any], options: ImportOptions
) -> None:
    """Encode a column whose type may not fit it, so as to fail before anything is written."""
    if isinstance(name, str) and name in options.types:
        type_name, dtype = split_dtype(options.types[name])
        column = ColumnPlan(name, name, type_name.removesuffix("?") + "?", True, dtype)
        encode_column(chunk, column, values, options)
    elif chunk.types.get(name) == "msgpack":  # JSON has numbers that msgpack does not.
        encode_column(chunk, ColumnPlan(name, "", "msgpack?"), values, options)


def _find_broken_media(
    chunk: Chunk, name: ColumnName, values: Sequence[Any], options: ImportOptions
) -> dict[int, str]:
    """Decode a column's media files, if it has any, and return why each row that fails does so."""
    if not (media := media_type(_stated_type(chunk, name, options))):
        return {}
    check = find_encoder(media, encoders).encode  # Given a file's bytes, it decodes them.
    broken = {}
    for row, value in enumerate(values):
        try:
            for file in value if type(value) is list else [value]:
                if type(file) is bytes:
                    check(file)
        except ValueError as error:
            broken[row] = f"column {naming.spelling(name)!r}: {str(error).rstrip('.')}"
            if not options.skip_broken:
                raise ValueError(
                    f"{chunk.where(row)}, {broken[row]}. Repair or remove it, or pass "
                    "--skip-broken to leave such datapoints out."
                ) from None
    return broken


class Earlier(NamedTuple):
    """What the import that is appended to has settled."""

    words: Collection[str]  # Those of its `--keys` and `--type`, which new files need not have.
    keys: Mapping[ColumnName, str]


class Survey:
    """Adds up the surveys of all chunks, in order, into `plan`."""

    def __init__(self, options: ImportOptions, earlier: Earlier | None = None) -> None:
        self._earlier = earlier
        self.plan = Plan(cuts=CUTS)
        self._options = options
        self.columns: dict[ColumnName, ColumnFacts] = {}
        self._ignored: dict[ColumnName, None] = {}
        self._notes: dict[str, str] = {}
        self._point_may_group = False

    def add(self, chunk: Chunk, found: ChunkSurvey) -> None:
        """Count the next chunk."""
        plan = self.plan
        for row, skipped in sorted(found.broken.items()):
            plan.broken.setdefault(str(len(plan.counts)), []).append(row)
            plan.skip(skipped)
        plan.counts.append(found.length)
        plan.length += found.length
        plan.attrs = merge_attrs(plan.attrs, chunk.attrs)
        self._point_may_group |= chunk.point_may_group
        for topic, note in found.notes.items():
            self._notes.setdefault(topic, note)
        if len(self._ignored) < MAX_LISTED:
            self._ignored |= dict.fromkeys(found.ignored)
        for name, kinds in found.kinds.items():
            facts = self.columns.setdefault(name, ColumnFacts())
            facts.rows += found.length
            facts.forms |= found.forms.get(name, set())
            if chunk.exact and name in found.types:
                facts.exact_rows += found.length
            if name in found.layouts:
                facts.layout.merge(found.layouts[name])
            if name in chunk.class_names:
                facts.add_class_names(name, chunk.class_names[name], chunk.origin)
            if found.length and (name in found.types or kinds.keys() - {Value.MISSING}):
                facts.source_types.add(chunk.source_types.get(name))
            if name in found.types:
                facts.declared_types.setdefault(found.types[name], chunk.origin)
            for kind, (row, value) in kinds.items():
                if kind is Value.MISSING:
                    facts.has_missing = True
                elif kind not in facts.kinds:
                    facts.kinds[kind] = Example(chunk.where(row), value)
        require_few_columns(len(self.columns), chunk.origin)

    def finish(self) -> Plan:
        """Decide each key and its type."""
        plan, options, columns = self.plan, self._options, self.columns
        plan.notes = list(self._notes.values())
        # Spreadsheets save columns that were once touched, with no name and no value.
        keys = naming.to_keys(n for n in columns if naming.spelling(n) or not columns[n].is_blank)
        types = [*options.types.values(), *(t for c in columns.values() for t in c.declared_types)]
        is_export = all(facts.exact_rows == facts.rows > 0 for facts in columns.values())
        if is_export and naming.are_keys(keys, any(name.endswith("[]") for name in types)):
            keys = {name: naming.spelling(name) for name in keys}
        inherited, known = self._earlier or ((), {})
        # Which of two like names gets `_2` depends on their order, and on both being there.
        if len(set((same := {n: known.get(n, k) for n, k in keys.items()}).values())) == len(keys):
            keys = same
        if options.keys is not None:
            picked = naming.look_up(options.keys, keys, self._ignored, "--keys", inherited)
            keys = {name: key for name, key in keys.items() if name in picked}
        forced = naming.look_up(options.types, keys, (), "--type", inherited)
        for name, key in keys.items():
            facts = columns[name]
            facts.has_missing |= facts.rows < plan.length
            chosen = options.types[forced[name]] if name in forced else None
            plan.columns.append(plan_column(name, key, facts, chosen, plan.notes))
        refuse_doubtful_floats(plan.columns, columns, self._point_may_group)
        plan.attrs.pop("column_order", None)
        plan.attrs |= self._attrs()
        self._add_decode_options()
        return plan

    def _add_decode_options(self) -> None:
        """Have each column of unlike media read alike. An export's reads as its dataset did."""
        plan = self.plan
        exported, chosen = plan.attrs.pop(DECODE_OPTIONS, {}), {}
        for column in plan.columns:
            key, facts = column.key, self.columns[column.name]
            if column.forced or facts.exact_rows < facts.rows:
                if options := decode_options.common_options(column.type, facts.forms):
                    chosen[key] = options
                    plan.notes.append(decode_options.note(key, options))
            elif before := exported.get(key):  # The exports of several datasets may differ.
                chosen[key] = decode_options.widened(column.type, before, facts.forms)
        if chosen:
            plan.attrs[DECODE_OPTIONS] = chosen

    def _attrs(self) -> dict[str, Any]:
        """Return what a spec cannot say: the classes' names, narrow types, the columns' order."""
        facts = {column.key: self.columns[column.name] for column in self.plan.columns}
        types = {c.key: facts[c.key].source_types for c in self.plan.columns if not c.forced}
        attrs = {
            "class_names": {
                key: each.class_names for key, each in facts.items() if each.class_names
            },
            "source_types": {k: n for k, ns in types.items() if len(ns) == 1 for n in ns if n},
            "column_order": list(facts) if list(facts) != sorted(facts) else None,
        }
        return {name: value for name, value in attrs.items() if value}
