"""The writers that programs use. Each encodes datapoints, and hands their records to an output."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from bagfile import as_path
from bagfile.storage import AnyPath, storage_of
from granular import codecs
from granular.arguments import whole
from granular.datasets.format.manifest import root_of
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.spec import Spec
from granular.datasets.write.encoding import (
    EncodedColumn,
    Encoders,
    Options,
    RowEncoder,
    check_encoded,
)
from granular.datasets.write.in_place import ShardSeries, SingleShard
from granular.datasets.write.manifest_writer import as_json
from granular.datasets.write.shard_writer import Layout, ShardOptions
from granular.datasets.write.uploaded import UploadedDataset, UploadedSeries
from granular.utils import Closing

Output = ShardSeries | UploadedDataset


def open_series(directory: AnyPath, options: ShardOptions, append: bool) -> ShardSeries:
    """Return the output of a sharded dataset."""
    kind = ShardSeries if storage_of(directory).writes_in_place else UploadedSeries
    return kind(DatasetRoot(directory, sharded=True), options, append)


def _open_plain(directory: AnyPath, options: ShardOptions, append: bool) -> Output:
    root, number = root_of(directory)
    if storage_of(directory).writes_in_place:
        return SingleShard(root, replace(options, start=number), append)
    if root.sharded:
        raise ValueError(
            f"{directory} would be a shard that the manifest of {root.directory} lacks. "
            f"Use ShardedDatasetWriter there, with shardstart={number}."
        )
    return UploadedDataset(directory, options, append)


class Writer(Closing):
    """The base class of dataset writers. What one has flushed survives a kill.

    Attributes:
        attrs: The dataset's attributes, such as class names. `close` stores them as they are then.
    """

    def __init__(self, encoder: RowEncoder, output: Output, attrs: dict[str, Any]) -> None:
        self.attrs = output.attrs | attrs
        self._encoder, self._output, self._add = encoder, output, output.append

    @property
    def spec(self) -> Spec:
        """The type of each key."""
        return dict(self._encoder.spec)

    @property
    def size(self) -> int:
        """The bytes of this writer's records and of their tables, with those not yet flushed."""
        return self._output.size

    @property
    def closed(self) -> bool:  # type: ignore[override]
        """Whether the writer has closed, as it also does when an upload has failed."""
        return self._output.closed

    def __len__(self) -> int:
        return len(self._output)

    def append(self, value: Mapping[str, Any], flush: bool = True) -> int:
        """Add a datapoint and return its index. If this raises, it was not added.

        With `flush=False`, datapoints wait in memory until about 256 KiB of them is there.
        """
        row, nbytes = self._encoder.encode(value)
        return self._add(row, nbytes, flush)

    def extend(self, datapoints: Iterable[Mapping[str, Any]], workers: int | None = None) -> None:
        """Append many datapoints in order, encoding media and compressing on threads, and flush.

        If one is refused, those before it were added, and `len(writer)` is its index. Threads
        read ahead, so go on from that index, and not from where an iterator stands.

        Args:
            workers: The number of threads: by default one for each core, and with 0 none. Your
                own encoders run on them only if you give a number.
        """
        with contextlib.closing(self._encoder.encode_all(datapoints, workers)) as rows:
            for row, nbytes in rows:
                self._add(row, nbytes, False)
        self.flush()

    def append_batch(self, columns: Mapping[str, Any]) -> int:
        """Add datapoints that are given as columns, flush, and return the index of the first.

        A column is a list, an array or a `Ragged`, as `reader.take` gives them. The files are
        those that `append` would write. If a value is refused, none of the batch is added.
        """
        return self._output.append_columns(self._encoder.encode_batch(columns))

    def extend_encoded(self, columns: Mapping[str, EncodedColumn]) -> None:
        """Append datapoints that were encoded elsewhere, given a column for each key, and flush."""
        self._output.append_columns(check_encoded(columns, self._encoder.spec))

    def flush(self, sync: bool = False) -> None:
        """Make the datapoints survive this process and, with `sync`, a loss of power."""
        self._output.flush(sync)

    def close(self) -> None:
        """Flush, sync and finish the dataset. Closing again does nothing."""
        self._output.close(self.attrs, None)

    def __exit__(self, *details: object) -> None:
        error = next((each for each in details if isinstance(each, BaseException)), None)
        self._output.close(self.attrs, error)


class DatasetWriter(Writer):
    """Appends datapoints to a dataset. What it has flushed survives a kill.

    Only `close`, or the end of a `with` block that did not raise, finishes the dataset.

    At a URL, only `close` stores the dataset, and a dataset that exists is refused. Until then it
    is on the local disk, where `append=True` finds it after a kill or an exception.

    Args:
        directory: A path, a bucket's URL, or a path object of your own. Missing folders are made.
        spec: The type of each key, such as `{"label": "int", "frames": "jpg[]"}`.
        encoders: From type name to a function that gives bytes. By default the installed
            codecs; None takes values that are bytes already.
        options: Each key's options for its encoder, such as `{"frames": {"quality": 90}}`.
        attrs: Attributes for `reader.attrs`, of JSON's types or arrays.
        append: Continue a dataset that has datapoints, or finish one whose writer stopped.
        layout: `"refs"`, which Granular 0.21 reads and sequences need, or `"columns"`, which
            Granular 0.24 reads. By default, columns unless the spec has a sequence.
        checksums: Write a checksum file beside each bag, and the manifest.
        repair: Drop what another program's interrupted write, or a loss of power, left half done.
    """

    def __init__(
        self,
        directory: AnyPath,
        spec: Mapping[str, str],
        encoders: Encoders = codecs.encoders,
        *,
        options: Options = None,
        attrs: Mapping[str, Any] | None = None,
        append: bool = False,
        layout: Layout | None = None,
        checksums: bool = True,
        repair: bool = False,
    ) -> None:
        new_attrs, encoder = as_json(dict(attrs or {})), RowEncoder(spec, encoders, options)
        shard = ShardOptions(encoder.spec, layout, checksums, repair)
        super().__init__(encoder, _open_plain(as_path(directory), shard, append), new_attrs)


class ShardedDatasetWriter(Writer):
    """Appends datapoints to shard `shardstart`, and moves on by `shardstep` as each fills.

    Several writers can share a folder, each with its own `shardstart` below a common
    `shardstep`. A writer that finds shards of its own continues in the last of them.

    At a URL, a shard is uploaded once it is full, or on `flush(sync=True)` or `close`, and
    a writer that continues starts a new one.

    Args:
        shardlen: The number of datapoints that fills a shard.
        shardsize: The number of bytes that fills a shard. With neither, there is one shard.

    The other arguments are those of `DatasetWriter`.
    """

    _output: ShardSeries

    def __init__(
        self,
        directory: AnyPath,
        spec: Mapping[str, str],
        encoders: Encoders = codecs.encoders,
        shardlen: int | None = None,
        shardstart: int = 0,
        shardstep: int = 1,
        *,
        shardsize: int | None = None,
        options: Options = None,
        attrs: Mapping[str, Any] | None = None,
        append: bool = False,
        layout: Layout | None = None,
        checksums: bool = True,
        repair: bool = False,
    ) -> None:
        new_attrs, encoder = as_json(dict(attrs or {})), RowEncoder(spec, encoders, options)
        start, step = whole("shardstart", shardstart, 0), whole("shardstep", shardstep, 1)
        spec = encoder.spec
        shard = ShardOptions(spec, layout, checksums, repair, shardlen, shardsize, start, step)
        super().__init__(encoder, open_series(as_path(directory), shard, append), new_attrs)

    @property
    def shards(self) -> int:
        """The number of this writer's shards."""
        return self._output.count

    @property
    def shardnum(self) -> int:
        """The number of the shard that the next datapoint goes to."""
        return self._output.next_number
