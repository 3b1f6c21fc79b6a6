"""Write datapoints as JSON Lines."""

import json
from typing import IO

from granular.tools.exporting.source import Source, not_plain
from granular.tools.plain_values import jsonable


def write_lines(source: Source, file: IO[bytes]) -> None:
    keys = list(source.spec)
    # Non-ASCII text is escaped only for a terminal, where some of it would be obeyed.
    ascii = getattr(file, "isatty", bool)()
    encode = json.JSONEncoder(ensure_ascii=ascii, check_circular=False).encode
    for index, row in enumerate(source.read(keys)):
        plain = {}
        for key, value in zip(keys, row, strict=True):
            try:
                plain[key] = jsonable(value)
            except TypeError as error:
                raise not_plain(index, key, error) from None
        line = encode(plain)
        if not line.isascii():  # Some readers take these for the end of a line.
            for mark in "\x85\u2028\u2029":
                line = line.replace(mark, f"\\u{ord(mark):04x}")
        file.write(f"{line}\n".encode(errors="backslashreplace"))
