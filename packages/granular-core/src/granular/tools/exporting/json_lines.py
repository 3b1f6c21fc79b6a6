"""Write datapoints as JSON Lines."""

import functools
import json
from collections.abc import Iterator
from typing import IO, Any

from granular import codecs
from granular.interchange.batches import RecordColumn
from granular.interchange.json_forms import Media, Places
from granular.tools.exporting.source import Source

# The types that an import infers from JSON alone.
_INFERRED = frozenset(["utf8", "int", "float", "bool"])


def write_lines(source: Source, file: IO[bytes]) -> tuple[dict[str, Any], bool]:
    """Write all rows. Return their description, and whether an import needs it."""
    types = source.table.types
    # JSON shows text, integers and booleans as they are.
    places = {k: Places() for k, name in types.items() if name.base not in ("utf8", "int", "bool")}
    media = {n.base: functools.partial(Media, type=n.base) for n in types.values() if n.media}
    decoders: dict[str, Any] = {**codecs.decoders, **media}
    decode = {key: codecs.find_decoder(name.item, decoders).decode for key, name in types.items()}
    is_plain = source.length > 0 and set(source.table.spec.values()) <= _INFERRED

    def forms(column: RecordColumn) -> Iterator[Any]:
        nonlocal is_plain
        key, index = column.key, column.first
        if types[key] == "int" and column.records.sizes.max() > 8:
            is_plain = False  # An import would add a `?`.
        if key not in places:
            yield from column.each(decode[key])
            return
        try:
            for value in column.each(decode[key]):
                yield places[key].write(value)
                index += 1
        except TypeError as error:  # Only its plugin understands the value.
            raise ValueError(
                f"Cannot export datapoint {index}, key {key!r}: {error}. Export that key's "
                "stored bytes with --raw, or leave it out with --keys."
            ) from None

    # Non-ASCII text is escaped only for a terminal, where some of it would be obeyed.
    ascii = getattr(file, "isatty", bool)()
    encode = json.JSONEncoder(ensure_ascii=ascii, check_circular=False).encode
    for batch in source.batches():
        for row in zip(*(forms(batch[key]) for key in types), strict=True):
            line = encode(dict(zip(types, row, strict=True)))
            if not line.isascii():  # Some readers take these for the end of a line.
                for mark in "\x85\u2028\u2029":
                    line = line.replace(mark, f"\\u{ord(mark):04x}")
            file.write(f"{line}\n".encode(errors="backslashreplace"))
    described = {key: found.as_json() for key, found in places.items()}
    # Finite floats are never tagged, so an import need not look at each.
    described = {k: found for k, found in described.items() if found or types[k].base != "float"}
    is_needed = not is_plain or any(described.values()) or source.attrs.keys() - {"column_order"}
    return source.description() | {"length": source.length, "places": described}, bool(is_needed)
