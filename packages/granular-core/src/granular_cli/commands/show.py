"""Print one datapoint.

Long values are shortened. --json gives one object from key to whole value.

example:
  granular show data/train 0
  granular show data/train -1 --json --keys label caption
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from typing import Any

import granular
from granular import tools
from granular.codecs import TypeName
from granular.utils import size_text
from granular_cli import terminal

_MAX_TEXT, _MAX_ITEMS, _MAX_DEPTH = 400, 8, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder or URL")
    parser.add_argument("index", metavar="INDEX", type=int, help="from 0; -1 is the last")
    parser.add_argument("--keys", nargs="+", metavar="KEY", help="read only these keys")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    datapoint = tools.show(args.dataset, args.index, keys=args.keys)
    if args.json:
        terminal.say(json.dumps(tools.jsonable(datapoint, lossy=True)))
    else:
        terminal.table([[key, _brief(value, 0)] for key, value in datapoint.items()])


def _brief(value: Any, depth: int) -> str:
    if hasattr(value, "dtype") and hasattr(value, "flat"):
        items = (str(item)[:40] for item in value.flat[: _MAX_ITEMS + 1])
        return f"{value.dtype} {value.shape} [{_some(items, value.size)}]"
    if isinstance(value, bytes):
        if hasattr(value, "type"):
            return _media(value, value.type)
        return f"{value[:40]!r}{'...' if len(value) > 40 else ''} ({size_text(len(value))})"
    if isinstance(value, dict):
        pairs = (f"{_brief(k, depth + 1)}: {_brief(v, depth + 1)}" for k, v in value.items())
        return f"{{{_some(pairs, len(value), depth)}}}"
    if isinstance(value, list | tuple):
        return f"[{_some((_brief(item, depth + 1) for item in value), len(value), depth)}]"
    text, most = str(value), _MAX_TEXT // 4 if depth else _MAX_TEXT
    shown = repr(text[:most]) if isinstance(value, str) else text[:most]
    return f"{shown}... ({len(text):,} characters)" if len(text) > most else shown


def _some(items: Iterator[str], total: int, depth: int = 0) -> str:
    """Join the first items, half as many at each depth, and say if there are more."""
    shown = list(itertools.islice(items, _MAX_ITEMS >> depth if depth < _MAX_DEPTH else 0))
    return ", ".join([*shown, f"... {total:,} in all"] if total > len(shown) else shown)


def _media(data: bytes, type_name: str) -> str:
    text = f"{type_name} file, {size_text(len(data))}"
    # A video, or a long sound, would take too long to decode for its shape alone.
    if TypeName(type_name).media == "video" or len(data) > 1 << 24:
        return text
    try:
        value = granular.decoders[type_name](bytes(data))
    except (KeyError, ImportError):
        return text
    except ValueError as error:
        return f"{text}, which does not decode: {error}"
    if isinstance(value, dict):
        return f"{text}, {len(value['samples']) / value['rate']:.2f} s at {value['rate']} Hz"
    return f"{text}, {value.dtype} {value.shape}"
