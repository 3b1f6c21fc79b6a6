"""Write a dataset as JSON Lines or Parquet."""

import contextlib
import functools
import gzip
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, Literal

from bagfile import CorruptBagError, LimitError
from bagfile.columns import (
    AnyPath,
    StorePath,
    as_path,
    is_local,
    make_folder,
    replacing,
    sync_folder,
    write_file,
)
from bagfile.extras import require
from granular.datasets.format.spec import is_sequence
from granular.tools import rows
from granular.tools.jsonform import jsonable
from granular.tools.shards import Shards, require_finished
from granular.tools.values import Progress, choose_keys, find_codec, plain_decoders

Format = Literal["jsonl", "parquet"]

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}


class Source:
    """The datapoints to export. They can be read more than once."""

    def __init__(
        self, dataset: AnyPath, keys: Iterable[str] | None, raw: Iterable[str], progress: Progress
    ) -> None:
        self._shards, self._progress = Shards.open(dataset), progress
        spec = self._shards[0].spec
        self.raw = choose_keys(spec, raw) if raw else []
        self.spec = {key: spec[key] for key in choose_keys(spec, keys)}
        self._decoders = plain_decoders(spec, [key for key in self.spec if key not in self.raw])
        self.length = self._shards.length

    def read(self, keys: Sequence[str], turn: int = 0, turns: int = 1) -> Iterator[tuple[Any, ...]]:
        """Yield some keys' values for each datapoint. This is pass number `turn` of `turns`."""
        index = 0
        for shard in self._shards:
            decode = {
                key: find_codec(key, self.spec[key], self._decoders, bag.leading_zero).decode
                for key, bag in shard.bags.items()
                if key in keys and key not in self.raw
            }
            for start, stop in rows.windows(shard.length, len(keys)):
                columns = []
                for key, spans in rows.read_spans(shard, keys, start, stop).items():
                    bag, many = shard.bags[key], is_sequence(self.spec[key])
                    values = rows.values(bag, spans, many, decode.get(key), len(keys))
                    columns.append(_blaming(values, key, index))
                for row in zip(*columns, strict=True):
                    yield row
                    index += 1
                    if self._progress:
                        self._progress((turn * self.length + index) // turns, self.length)


def _blaming(values: Iterator[Any], key: str, first: int) -> Iterator[Any]:
    for index in itertools.count(first):
        try:
            value = next(values)
        except StopIteration:
            return
        except (OSError, ImportError, MemoryError):
            raise
        except Exception as error:
            kind = LimitError if isinstance(error, LimitError) else CorruptBagError
            raise kind(f"Datapoint {index}, key {key!r}: {error}") from error
        yield value


def not_plain(index: int, key: str, error: TypeError) -> ValueError:
    """Return the error for a value that only its plugin understands."""
    return ValueError(
        f"Cannot export datapoint {index}, key {key!r}: {error}. Export that key's stored bytes "
        "with --raw, or leave it out with --keys."
    )


def export(
    dataset: AnyPath,
    target: AnyPath | IO[bytes],
    *,
    format: Format | None = None,
    keys: Iterable[str] | None = None,
    raw: Iterable[str] = (),
    overwrite: bool = False,
    progress: Progress = None,
) -> int:
    """Write a dataset as one JSON Lines or Parquet file, and return its number of rows.

    An unfinished dataset is refused, as the file would pass for all of it.

    Args:
        target: A path, which gets the file once it is whole, or an open binary file.
        format: `"jsonl"` or `"parquet"`. By default the path's suffix tells. JSON Lines under a
            name that ends in `.gz` are gzipped.
        keys: The keys to write, in order. By default all.
        raw: Keys to write as their stored bytes, undecoded.
        overwrite: Replace a file that exists.
        progress: Called with the rows done, and their total.
    """
    is_open = hasattr(target, "write") and not hasattr(target, "exists")
    path: AnyPath = None if is_open else as_path(target)
    name = "" if is_open else path.name.lower()
    format = format or next((f for end, f in _SUFFIXES.items() if name.endswith(end)), None)
    if format not in ("jsonl", "parquet"):
        raise ValueError(
            f"Cannot tell the format of {path or target}. End its name in .jsonl, .jsonl.gz or "
            ".parquet, or set --format to jsonl or parquet."
        )
    write = _write_lines
    if format == "parquet":
        require("pyarrow.parquet", "export Parquet")
        from granular.tools.parquet import write_table as write
    require_finished(dataset)
    source = Source(dataset, keys, raw, progress)
    with contextlib.ExitStack() as stack:
        file: Any = target if is_open else stack.enter_context(_whole_file(path, overwrite))
        if format == "jsonl" and name.endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        write(source, file)
    return source.length


def _write_lines(source: Source, file: IO[bytes]) -> None:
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


def _require_free(path: AnyPath, overwrite: bool) -> None:
    if not path.exists():
        return
    if is_local(path) and not path.is_file():
        raise FileExistsError(f"{path} exists and is not a file. Name a file to write.")
    if not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


@contextlib.contextmanager
def _whole_file(path: AnyPath, overwrite: bool) -> Iterator[IO[bytes]]:
    _require_free(path, overwrite)
    if is_local(path):
        real = path.resolve()
        make_folder(real.parent)
        with replacing(real) as file:
            yield file
            _require_free(path, overwrite)
        sync_folder(real.parent)
        return
    if isinstance(path, StorePath):
        with path.open("wb") as upload:  # Stored on closing, unless there was an error.
            yield upload
            _require_free(path, overwrite)
        return
    with tempfile.TemporaryFile() as spool:
        yield spool
        spool.seek(0)
        write_file(path, iter(functools.partial(spool.read, 1 << 23), b""))
