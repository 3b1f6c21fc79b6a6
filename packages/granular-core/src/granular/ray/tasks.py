"""Read a dataset in Ray's tasks, and write shards there."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from bagfile.storage import AnyPath
from granular.codecs import TypeName
from granular.datasets import Decoders, Reader, StagedDataset, check_keys
from granular.datasets import open as open_dataset
from granular.ray.blocks import ColumnType, rows

_SAMPLES = 8
# The most that a task decodes at once. Ray joins such pieces into blocks of its target size.
_PIECE_BYTES, _PIECE_ROWS = 16 << 20, 1024


class Source:
    """Some keys of a dataset as it was on opening, so that a retried task reads the same."""

    def __init__(
        self,
        path: AnyPath,
        keys: Iterable[str] | None,
        decoders: Decoders,
        encoded: Iterable[str],
        objects: Iterable[str],
    ) -> None:
        raw = open_dataset(path, None)
        spec, self.length = raw.spec, len(raw)
        self.keys = list(spec) if keys is None else check_keys(keys, spec)
        if not self.keys:
            raise ValueError(f"There is no key to read from {path}. It has {list(spec)}.")
        encoded, objects = check_keys(encoded, spec), check_keys(objects, spec)
        decoded = [key for key in self.keys if key not in encoded]
        # Keys that are not decoded need no codec.
        as_bytes = {TypeName(type_name).base: bytes for type_name in spec.values()}
        self._readers: list[tuple[Reader, tuple[str, ...]]] = []
        if decoded:
            needed = {TypeName(spec[key]).base for key in decoded}
            idle = {name: bytes for name in as_bytes if name not in needed}
            table = None if decoders is None else {**decoders, **idle}
            self._readers.append((open_dataset(path, table), tuple(decoded)))
        if rest := tuple(key for key in self.keys if key in encoded):
            self._readers.append((open_dataset(path, as_bytes), rest))
        count = min(self.length, _SAMPLES)
        samples = self._fetch([n * (self.length - 1) // max(count - 1, 1) for n in range(count)])
        self.row_bytes = _weigh(samples) // max(count, 1)
        for key in encoded:
            spec[key] = TypeName(spec[key]).with_base("bytes")
        self._types = [
            ColumnType(key) if key in objects else ColumnType.choose(key, spec[key], samples[key])
            for key in self.keys
        ]

    def _fetch(self, indices: Any) -> dict[str, list[Any]]:
        parts = (reader[indices, keys] for reader, keys in self._readers)
        return {key: values for part in parts for key, values in part.items()}

    def pieces(self, start: int, stop: int, block_bytes: int | None) -> Iterator[Any]:
        """Yield a range of datapoints as tables, each sized by the rows of the last."""
        import pyarrow as pa

        budget = min(block_bytes or _PIECE_BYTES, _PIECE_BYTES)
        row_bytes, most = self.row_bytes, 16
        while start < stop:
            count = max(min(budget // max(row_bytes, 1), most, stop - start), 1)
            columns = self._fetch(range(start, start + count))
            table = pa.table({t.key: t.column(columns[t.key], start) for t in self._types})
            yield table
            start, row_bytes = start + count, table.nbytes // count
            most = min(4 * count, _PIECE_ROWS)


def _weigh(value: Any) -> int:
    """Estimate the bytes of a value in a block."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_weigh, value))
    if isinstance(value, np.ndarray):
        return value.nbytes
    return len(value) if isinstance(value, str | bytes) else 8


def _read(shared: Any, start: int, stop: int, block_bytes: int | None) -> Iterator[Any]:
    import ray

    yield from ray.get(shared).pieces(start, stop, block_bytes)


def datasource(source: Source) -> Any:
    """Return Ray's view of a source. The class is made here, so that importing us needs no Ray."""
    import ray
    from ray.data import DataContext, Datasource, ReadTask
    from ray.data.block import BlockMetadata

    # One copy of the shards' description serves all tasks.
    shared, length, row_bytes = ray.put(source), source.length, source.row_bytes

    class GranularDatasource(Datasource):  # type: ignore[misc]
        def estimate_inmemory_data_size(self) -> int:
            return length * row_bytes

        def get_read_tasks(
            self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
        ) -> list[ReadTask]:
            block_bytes = (data_context or DataContext.get_current()).target_max_block_size
            count = max(min(parallelism, length), 1)
            tasks = []
            for start, stop in itertools.pairwise(n * length // count for n in range(count + 1)):
                facts = BlockMetadata(
                    num_rows=stop - start,
                    size_bytes=(stop - start) * row_bytes,
                    input_files=None,
                    exec_stats=None,
                )
                work = functools.partial(_read, shared, start, stop, block_bytes)
                tasks.append(ReadTask(work, facts, per_task_row_limit=per_task_row_limit))
            return tasks

    return GranularDatasource()


def datasink(staged: StagedDataset, spec: Mapping[str, str]) -> Any:
    """Return Ray's view of a dataset. The class is made here, so that importing us needs no Ray."""
    from ray.data import Datasink

    class GranularDatasink(Datasink):  # type: ignore[misc]
        def write(self, blocks: Iterable[Any], ctx: Any) -> tuple[int, list[Any]]:
            return ctx.task_idx, staged.write(row for block in blocks for row in rows(block, spec))

        def on_write_complete(self, write_result: Any) -> None:
            by_task = sorted(write_result.write_returns, key=lambda result: result[0])
            shards = [shard for _, written in by_task for shard in written]
            if (stored := sum(map(len, shards))) != write_result.num_rows:
                raise RuntimeError(
                    f"Ray counted {write_result.num_rows} rows, but its tasks stored {stored}."
                )
            staged.commit(shards)

    return GranularDatasink()
