"""Write shards in Ray's tasks."""

import itertools
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from bagfile.columns import FOLDER_LOCK, AnyPath, StorePath, as_bytes, concurrently
from granular.arguments import whole
from granular.datasets.format.manifest import Home
from granular.datasets.format.opening import find
from granular.datasets.format.spec import base_type, check_keys, check_spec
from granular.datasets.write.encoding import Encoders, Options, RowEncoder
from granular.datasets.write.folder import Layout, wants_refs
from granular.ray.blocks import rows
from granular.ray.staging import Staged, Staging
from granular.sharded import ShardedDatasetWriter


class _TaskWriter(ShardedDatasetWriter):
    _scratch = True  # Ray runs a task that died again, in another folder.


class Sink:
    """What a job's tasks and its driver do. Bad arguments are refused before any task runs."""

    def __init__(
        self,
        directory: AnyPath,
        spec: Mapping[str, str],
        encoders: Encoders,
        options: Options,
        encoded: Iterable[str],
        shardlen: int | None,
        shardsize: int | None,
        layout: Layout | None,
    ) -> None:
        self._spec = check_spec(spec)
        self._layout, self._options = layout, options
        self._limits = {"shardlen": shardlen, "shardsize": shardsize}
        self._encoders, self._encoded = encoders, check_keys(encoded, self._spec)
        wants_refs(self._spec, layout)
        for name, limit in self._limits.items():
            whole(name, 1 if limit is None else limit, 1)
        self._row_encoder()
        self.staging = Staging(directory)

    def _row_encoder(self) -> RowEncoder:
        spec, table = dict(self._spec), self._encoders
        if table is not None and self._encoded:
            # No codec can have this name. The suffixes stay, as they add to the bytes.
            table = {**table, "(encoded)": as_bytes}
            for key in self._encoded:
                spec[key] = spec[key].replace(base_type(spec[key]), "(encoded)", 1)
        return RowEncoder(spec, table, self._options)

    def write(self, blocks: Iterable[Any], task: int, always: bool = False) -> list[Staged]:
        """Stage the rows of some blocks. With no rows, there is a shard only if `always`."""
        datapoints = (row for block in blocks for row in rows(block, self._spec))
        first = list(itertools.islice(datapoints, 1))
        if not first and not always:
            return []
        place, encoder = f"{task}-{secrets.token_hex(8)}", self._row_encoder()
        folder = self.staging.folder / place
        arguments: dict[str, Any] = {**self._limits, "layout": self._layout}
        with _TaskWriter(folder, self._spec, None, **arguments) as writer:
            for datapoint in itertools.chain(first, datapoints):
                records = encoder.encode(datapoint)[0]
                writer.append(dict(zip(self._spec, records, strict=True)), flush=False)

        def describe(number: int) -> Staged:
            shard = home.folder(number)
            if isinstance(shard, StorePath):
                sizes = {name: version.size for name, version in shard.listing().items()}
            else:
                sizes = {path.name: path.stat().st_size for path in shard.iterdir()}
            for name in FOLDER_LOCK, home.path().name:
                sizes.pop(name, None)
            return Staged(f"{place}/{shard.name}", sizes, shards[number])

        home = Home(folder, True)
        shards = find(home, 0, 1, True).shards
        return concurrently(describe, range(len(shards)))

    def commit(self, results: Iterable[tuple[int, list[Staged]]], length: int) -> None:
        """Make a dataset of what each task returned, in the order of the tasks."""
        ordered = sorted(results, key=lambda result: result[0])
        staged = [each for _, shards in ordered for each in shards] or self.write([], 0, True)
        if (found := sum(each.shard.length for each in staged)) != length:
            raise RuntimeError(f"Ray counted {length} rows, but its tasks stored {found}.")
        self.staging.commit(staged)


def datasink(sink: Sink) -> Any:
    """Return Ray's view of a sink. The class is made here, so that importing us needs no Ray."""
    from ray.data import Datasink

    class GranularDatasink(Datasink):  # type: ignore[misc]
        def write(self, blocks: Iterable[Any], ctx: Any) -> Any:
            return ctx.task_idx, sink.write(blocks, ctx.task_idx)

        def on_write_complete(self, write_result: Any) -> None:
            sink.commit(write_result.write_returns, write_result.num_rows)

    return GranularDatasink()
