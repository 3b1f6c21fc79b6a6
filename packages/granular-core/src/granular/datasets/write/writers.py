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
        """The size in bytes of this writer's data and indexes, including what is not flushed."""
        return self._output.size

    @property
    def closed(self) -> bool:  # type: ignore[override]
        """Whether the writer is closed. A writer also closes itself when an upload fails."""
        return self._output.closed

    def __len__(self) -> int:
        return len(self._output)

    def append(self, value: Mapping[str, Any], flush: bool = True) -> int:
        """Add a datapoint and return its index. If this raises an error, it was not added.

        With `flush=False`, datapoints wait in memory until they add up to about 256 KiB.
        """
        row, nbytes = self._encoder.encode(value)
        return self._add(row, nbytes, flush)

    def extend(self, datapoints: Iterable[Mapping[str, Any]], workers: int | None = None) -> None:
        """Append many datapoints in order, and flush. Media are encoded on several threads.

        If a datapoint is refused, the datapoints before it were added, and `len(writer)` is its
        index. Continue from that index. Your iterator is further ahead, because the threads read
        ahead.

        Args:
            datapoints: Any iterable of dicts.
            workers: The number of threads, or 0 for none. The default is one for each core. Your
                own encoding functions run on the threads only if you pass a number.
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
        """Append datapoints that are given as an `EncodedColumn` for each key, and flush."""
        self._output.append_columns(check_encoded(columns, self._encoder.spec))

    def flush(self, sync: bool = False) -> None:
        """Write the waiting datapoints, so that they are kept even if this process is killed.

        With `sync=True`, also wait for the disk, so that they are kept after a loss of power.
        """
        self._output.flush(sync)

    def close(self) -> None:
        """Flush, sync and finish the dataset. Closing again does nothing."""
        self._output.close(self.attrs, None)

    def __exit__(self, *details: object) -> None:
        error = next((each for each in details if isinstance(each, BaseException)), None)
        self._output.close(self.attrs, error)


class DatasetWriter(Writer):
    """Writes a dataset, one datapoint at a time. A datapoint is a dict with the keys of the spec.

    Flushed datapoints are kept even if the process is killed. But `granular.open` refuses the
    dataset of a writer that ended without `close`, or whose `with` block raised an error.

    For a bucket's URL, the dataset is built on the local disk and uploaded by `close`. After an
    interruption, `append=True` continues from that local copy. A dataset that is already in the
    bucket is refused.

    Args:
        directory: A path, a bucket's URL, or a path object. Missing folders are created.
        spec: The type of each key, such as `{"label": "int", "frames": "jpg[]"}`.
        encoders: A dict from type name to a function that returns bytes. The default is the
            installed codecs. With None, the values must be bytes already.
        options: For each key, how to encode it, such as `{"frames": {"quality": 90}}`.
        attrs: A dict of JSON values or arrays that describes the whole dataset. Readers find it in
            `reader.attrs`.
        append: Whether to continue a dataset that already has datapoints, finished or not.
            Otherwise such a dataset is refused.
        layout: `"refs"`, which Granular 0.21 reads and sequences need, or `"columns"`, which
            Granular 0.24 reads. The default is `"columns"`, unless the spec has a sequence.
        checksums: Whether to write the checksum files and the manifest.
        repair: Whether to drop data that another program or a loss of power left half written.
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
    """Writes a dataset as numbered subfolders, called shards, starting a new one as each fills.

    Several writers can share a dataset. Give each its own number as `shardstart`, and the number of
    writers as `shardstep`. With `append=True`, a writer continues in its last shard.

    For a bucket's URL, a shard is uploaded when it is full, and on `flush(sync=True)` or `close`. A
    writer that appends there starts a new shard.

    The arguments that are not listed here are those of `DatasetWriter`.

    Args:
        shardlen: Start a new shard after this many datapoints.
        shardstart: The number of this writer's first shard.
        shardstep: The difference between the numbers of this writer's shards.
        shardsize: Start a new shard after this many bytes. Without this or `shardlen`, the writer
            makes one shard.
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
