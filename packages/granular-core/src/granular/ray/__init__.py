"""Read datasets into Ray Data, and write its datasets as shards. See docs/reference/ray.md."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from bagfile import as_path, require
from bagfile.storage import AnyPath
from granular import codecs
from granular.datasets import Decoders, StagedDataset
from granular.ray import blocks
from granular.ray.tasks import Source, datasink, datasource

__all__ = ["read", "transform", "write"]


def _require_ray() -> None:
    require("ray.data", "use granular.ray", '"ray[data]"')


def read(
    directory: AnyPath,
    keys: Iterable[str] | None = None,
    *,
    encoded: Iterable[str] = (),
    objects: Iterable[str] = (),
    decoders: Decoders = codecs.decoders,
    **ray_options: Any,
) -> Any:
    """Return a `ray.data.Dataset` of the datapoints that a dataset has now.

    Args:
        directory: A URL, or a folder that every node has at this path.
        keys: The keys to read, by default all. The others are not fetched.
        encoded: Keys to give as their stored bytes, such as a JPEG file, and not to decode.
        objects: Keys to give as Python objects. Arrays whose dtype or rank varies need this.
        decoders: As for `granular.open`.
        ray_options: For `ray.data.read_datasource`, such as `override_num_blocks`.
    """
    _require_ray()
    import ray.data

    source = Source(as_path(directory), keys, decoders, encoded, objects)
    return ray.data.read_datasource(datasource(source), **ray_options)


def transform(
    dataset: Any, function: Callable[[dict[str, Any]], Mapping[str, Any]], **ray_options: Any
) -> Any:
    """Return `dataset.map(function)`, but with every value exactly as the function gave it.

    Ray's `map` fits the values to one Arrow type for each key, which changes dicts and casts
    arrays. This keeps them as Python objects. `ray_options` are for `dataset.map_batches`.
    """
    _require_ray()
    work = functools.partial(blocks.map_rows, function)
    work.__name__ = getattr(function, "__name__", "transform")  # type: ignore[attr-defined]
    return dataset.map_batches(work, batch_format="pyarrow", **{"batch_size": 64, **ray_options})


def write(
    dataset: Any,
    directory: AnyPath,
    spec: Mapping[str, str],
    *,
    encoded: Iterable[str] = (),
    shardlen: int | None = None,
    shardsize: int | None = 1 << 30,
    encoders: Mapping[str, Any] | None = codecs.encoders,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    layout: Literal["columns", "refs"] | None = None,
    **ray_options: Any,
) -> None:
    """Run a `ray.data.Dataset`, and store each row once, in order, in a new sharded dataset.

    If this raises, there is no dataset at `directory`, or only the one that was there before.

    Args:
        directory: A URL, or a folder that every node has at this path.
        encoded: Keys whose values are the bytes to store, as `read` gives them.
        shardlen, shardsize: What fills a shard. Each of Ray's tasks also ends one.
        ray_options: For `dataset.write_datasink`, such as `concurrency`.

    The other arguments are those of `granular.DatasetWriter`.
    """
    _require_ray()
    staged = StagedDataset(
        directory,
        spec,
        encoders,
        options=options,
        encoded=encoded,
        shardlen=shardlen,
        shardsize=shardsize,
        layout=layout,
    )
    execution = dataset.context.execution_options
    with staged:
        # Without this, Ray numbers the write tasks as their inputs happen to finish.
        before, execution.preserve_order = execution.preserve_order, True
        try:
            dataset.write_datasink(datasink(staged, dict(spec)), **ray_options)
        finally:
            execution.preserve_order = before
