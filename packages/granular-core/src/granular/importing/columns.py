"""The work on one chunk: survey its columns, or turn them into records."""

import functools
import itertools
import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bagfile.columns import as_bytes, check_size
from granular.codecs import encoders, find_encoder, sequence_items
from granular.datasets.format.spec import is_sequence, item_type
from granular.importing import names, values
from granular.importing.cells import Spelling
from granular.importing.importer import Chunk, Name, Noted
from granular.importing.literals import EXACT, parse_json

MAX_COLUMNS = 10_000
# The types of files that are kept as they are. The survey decodes them, and the writing does not.
_MEDIA = ("image", "audio", "video")

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


@dataclass(frozen=True)
class Wishes:
    """What the user said about columns."""

    keys: Sequence[str] | None
    types: Mapping[str, str]
    spelling: Spelling
    skip_broken: bool = False


class Column(NamedTuple):
    """Where a key's values come from, and what they become. `forced` types are the user's."""

    name: Name
    key: str
    type: str
    forced: bool = False
    dtype: str | None = None
    rank: int = 1


@dataclass
class Survey:
    """A chunk's length, and for each column the first row and value of each kind.

    The rows that are `broken`, each with the reason, do not count towards the length.
    """

    length: int
    kinds: dict[Name, dict[str, tuple[int, str]]]
    notes: Mapping[str, str] = field(default_factory=dict)
    ignored: Sequence[Name] = ()
    broken: dict[int, str] = field(default_factory=dict)


def split_dtype(type_name: str) -> tuple[str, str | None]:
    """Take the dtype out of a type such as `array:int32?`."""
    match = re.fullmatch(r"array:(\w+)(.*)", type_name)
    if not match:
        return type_name, None
    try:
        if (dtype := np.dtype(match[1])).kind in "biuf":
            return f"array{match[2]}", dtype.name
    except TypeError:
        pass
    raise ValueError(f"In {type_name!r}, name a dtype of numbers, such as int32 or float32.")


def require_few(count: int, origin: str) -> None:
    """Refuse more columns than a dataset can sensibly have files for."""
    if count > MAX_COLUMNS:
        raise ValueError(
            f"{origin} brings the columns to more than {MAX_COLUMNS:,}, and each needs files of "
            "its own. Pick some with --keys."
        )


def _read(
    chunk: Chunk, wanted: Callable[[Name], bool]
) -> tuple[int, dict[Name, Sequence[Any]], list[Name], Mapping[str, str]]:
    """Return a chunk's length, the wanted columns, the others' names, and the importer's notes."""
    try:
        table = chunk.read()
        rows = None if isinstance(table, Mapping) else list(table)
    except Exception as error:
        if chunk.origin not in str(error):  # A plugin's error may not say where it was.
            error.add_note(f"(while reading {chunk.origin})")
        raise
    found: dict[Any, None] = dict.fromkeys(
        table if rows is None else itertools.chain.from_iterable(rows)
    )
    for name in found:
        if not isinstance(name[0] if isinstance(name, tuple) else name, str):
            raise TypeError(f"{chunk.origin}: a column's name must be text, not {name!r}.")
    kept = dict.fromkeys(filter(wanted, found))
    require_few(len(kept), chunk.origin)
    columns: dict[Name, Sequence[Any]]
    if isinstance(table, Mapping):
        lengths = set(map(len, table.values())) or {chunk.length or 0}
        columns = {name: table[name] for name in kept}
    else:
        lengths = {len(rows or ())}
        columns = {name: [row.get(name) for row in rows or ()] for name in kept}
    if len(lengths) > 1:
        raise ValueError(f"{chunk.where(0)}: the importer gave columns of different lengths.")
    others = [name for name in found if name not in kept]
    return lengths.pop(), columns, others[:50], table.notes if isinstance(table, Noted) else {}


def _is_media(chunk: Chunk, name: Name) -> bool:
    return chunk.types.get(name, "").rstrip("?[]") in _MEDIA


def _broken(chunk: Chunk, name: Name, cells: Sequence[Any], wishes: Wishes) -> dict[int, str]:
    """Decode a column's media files, and return why each row that fails does so."""
    if isinstance(name, str) and {name, *names.to_keys([name]).values()} & wishes.types.keys():
        return {}  # The user's type decides what is sound.
    check = find_encoder(chunk.types[name].rstrip("?[]"), encoders).encode
    broken = {}
    for row, cell in enumerate(cells):
        try:
            for file in cell if type(cell) is list else [cell]:
                if type(file) is bytes:
                    check(file)
        except ValueError as error:
            broken[row] = f"column {names.text(name)!r}: {str(error).rstrip('.')}"
            if not wishes.skip_broken:
                raise ValueError(
                    f"{chunk.where(row)}, {broken[row]}. Repair or remove it, or pass "
                    "--skip-broken to leave such datapoints out."
                ) from None
    return broken


def survey(chunk: Chunk, wishes: Wishes) -> Survey:
    """Find the kinds of value in each column, and try the types that the user chose."""

    def wanted(name: Name) -> bool:
        return wishes.keys is None or names.may_become(name, wishes.keys)

    declared = {name: {f"type {t}": (0, t)} for name, t in chunk.types.items() if wanted(name)}
    media = [name for name in declared if _is_media(chunk, name)]
    if chunk.length is not None and not media:
        return Survey(chunk.length, declared, {}, [n for n in chunk.types if n not in declared])
    length, columns, ignored, notes = _read(chunk, wanted)
    result = Survey(length, {name: {} for name in columns} | declared, notes, ignored)
    for name in result.kinds:
        cells = wishes.spelling.blanked(columns.get(name, [None] * length))
        if name in declared:
            gaps = [row for row, cell in enumerate(cells) if cell is None]
            found = {"none": gaps[0]} if gaps else {}
        else:
            found = wishes.spelling.kinds(cells) if chunk.text else values.kinds(cells)
        result.kinds[name] |= {kind: (row, _brief.repr(cells[row])) for kind, row in found.items()}
        if isinstance(name, str) and name in wishes.types:  # Fail before anything is written.
            type_name, dtype = split_dtype(wishes.types[name])
            trial = Column(name, name, type_name.removesuffix("?") + "?", True, dtype)
            _records(chunk, trial, cells, wishes.spelling, 0)
        elif chunk.types.get(name) == "msgpack":  # JSON has numbers that it does not.
            _records(chunk, Column(name, "", "msgpack?"), cells, wishes.spelling, 0)
        if name in media:
            result.broken |= _broken(chunk, name, cells, wishes)
    result.length -= len(result.broken)
    return result


def encode(
    chunk: Chunk,
    plan: Sequence[Column],
    spelling: Spelling,
    length: int,
    skip: int,
    broken: Sequence[int],
) -> tuple[list[list[Any]], list[int]]:
    """Return each key's records after the first `skip` rows, and the bytes that each row fills."""
    wanted = {column.name for column in plan}
    found, columns, _, _ = _read(chunk, wanted.__contains__)
    if broken:
        kept, where = sorted(set(range(found)).difference(broken)), chunk.where
        columns = {name: [cells[row] for row in kept] for name, cells in columns.items()}
        chunk, found = replace(chunk, locate=lambda row: where(kept[row])), len(kept)
    if found != length:
        raise ValueError(
            f"{chunk.where(0)} starts {found:,} rows where {length:,} were counted. If the file "
            "changed, delete the dataset and import it again."
        )
    sizes = np.zeros(length - skip, np.int64)
    result = []
    for column in plan:
        cells = spelling.blanked(columns.pop(column.name, [None] * length))
        records = _records(chunk, column, cells[skip:], spelling, skip)
        if is_sequence(column.type):
            sizes += np.array([sum(map(len, r)) + 8 * len(r) for r in records], np.int64)
        else:
            sizes += np.fromiter(map(len, records), np.int64, len(records)) + 8
        result.append(records)
    return result, sizes.tolist()


def _records(
    chunk: Chunk, column: Column, cells: Sequence[Any], spelling: Spelling, first: int
) -> list[Any]:
    convert = _converter(column, spelling, chunk.text)
    table: Mapping[str, Any] = encoders
    if not column.forced and _is_media(chunk, column.name):
        name = chunk.types[column.name].rstrip("?[]")
        table = {**table, name: lambda v: v if type(v) is bytes else encoders[name](v)}
    one = find_encoder(item_type(column.type), table).encode
    blank_is_missing = chunk.text and not holds_text(column.type)

    def run(cells: Sequence[Any]) -> list[Any]:
        if blank_is_missing and "" in cells:
            cells = [cell or None for cell in cells]
        if convert:
            cells = [None if cell is None else convert(cell) for cell in cells]
        if is_sequence(column.type):
            return [_checked(list(map(one, sequence_items(cell)))) for cell in cells]
        return _checked(list(map(one, cells)))

    try:
        return run(cells)
    except (MemoryError, ImportError):
        raise
    except Exception:
        for row, cell in enumerate(cells):
            try:
                run([cell])
            except Exception as error:
                raise ValueError(
                    f"{chunk.where(first + row)}, column {names.text(column.name)!r}: cannot store "
                    f"{_brief.repr(cell)} as {column.type.removesuffix('?')!r}. "
                    f"{str(error).rstrip('.')}. Repair it, or see --type, --missing and --keys."
                ) from None
        raise


def _checked(records: list[Any]) -> list[bytes]:
    if set(map(type, records)) != {bytes}:
        records = list(map(as_bytes, records))
    if (size := max(map(len, records), default=0)) > 65536:
        check_size(size, "this value")
    return records


def _base(type_name: str) -> str:
    return type_name.replace("?", "").replace("+zstd", "")


def holds_text(type_name: str) -> bool:
    """Tell whether a cell of `""` is a value of this type, and not a missing one."""
    return _base(type_name) in ("utf8", "bytes")


def _converter(column: Column, spelling: Spelling, text: bool) -> Callable[[Any], Any] | None:
    """Return what makes a value of the source into one that the column's codec takes."""
    base = _base(column.type)
    parse = spelling.parser(base, column.forced)
    array = functools.partial(
        values.to_array, dtype=column.dtype, rank=column.rank, check=column.forced
    )
    if not column.forced:
        return parse if text else array if column.dtype else None
    if base == "utf8":
        return values.to_text
    if base == "bytes":
        return lambda value: value.encode() if isinstance(value, str) else value
    if parse:
        return lambda value: parse(value) if isinstance(value, str) else _number(value, base)
    if base not in ("array", "msgpack", "tree") and not is_sequence(base):
        return None
    finish = array if base == "array" else values.without_decimals
    return (lambda cell: finish(_from_json(cell))) if text else finish


def _from_json(cell: str) -> Any:
    try:
        return parse_json(cell)
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not JSON, such as [1, 2]: {error}") from None


def _number(value: Any, base: str) -> Any:
    if base == "float":
        return values.without_decimals(value)
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= EXACT
    return int(value) if whole else value
