"""Describe a dataset, or one of its datapoints."""

import warnings
from collections.abc import Iterable
from typing import Any

from bagfile import as_path
from bagfile.storage import AnyPath
from granular import datasets
from granular.datasets import StoredDataset, missing_codec, unfinished
from granular.tools.plain_values import Progress, choose_keys, plain_decoders

# A key with more datapoints or bytes than this is measured on a sample.
MAX_ROWS = 100_000
MAX_BYTES = 32 << 20


def info(dataset: AnyPath, *, progress: Progress = None) -> dict[str, Any]:
    """Return a dataset's length, shards and size, and each key's type, size and lengths.

    The result is a dict that can be written as JSON. For a large key, the lengths come from a
    sample, and the result says so. Its entry `unfinished` is None, or the reason why the dataset is
    not finished. `progress` is called with the number of keys done and the total.
    """
    directory = as_path(dataset)
    notice = unfinished(directory)
    with StoredDataset.open(directory, strict=not notice) as stored:
        spec, keys = stored.spec, {}
        # Each key of a wide table gets less, so that the whole stays quick.
        share = min(16 / len(spec), 1)
        for done, (key, type_name) in enumerate(spec.items(), 1):
            lengths = stored.lengths(key, int(share * MAX_ROWS), int(share * MAX_BYTES))
            keys[key] = {
                "type": type_name,
                "bytes": stored.size(key),
                "installed": not missing_codec(key, type_name),
                "lengths": lengths.spread(),
                "missing": lengths.missing,
                "sample": lengths.sample,
            }
            if progress:
                progress(done, len(spec))
    return {
        "length": stored.length,
        "unfinished": notice,
        "shards": len(stored.folders),
        "sharded": str(stored.folders[0]) != str(directory),
        "layout": stored.layout,
        "bytes": stored.size(),
        "spec": spec,
        "keys": keys,
    }


def show(dataset: AnyPath, index: int, *, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """Return one datapoint of a dataset. A negative index counts from the end.

    Images, audio and video are returned as the bytes of their files. A value whose codec is not
    installed is returned as its stored bytes, with a warning.
    """
    notice = unfinished(dataset)
    stored = StoredDataset.open(dataset, strict=not notice)
    spec, length = stored.spec, stored.length
    if not -length <= index < length:
        fault = f"{as_path(dataset)} has no index {index}: its length is {length:,}."
        raise IndexError(f"{fault} {notice}" if notice else fault)
    if notice:
        warnings.warn(notice, stacklevel=2)
    chosen = choose_keys(spec, keys)
    decoders = plain_decoders(spec, chosen)
    with datasets.open(dataset, decoders, cache_index=False, strict=not notice) as reader:
        datapoint = reader[index % length, tuple(chosen)]
    return {key: datapoint[key] for key in chosen}
