"""Read one datapoint, with media left as files."""

from collections.abc import Iterable
from typing import Any

from bagfile.columns import AnyPath, as_path
from granular import sharded
from granular.tools.values import choose_keys, plain_decoders


def show(dataset: AnyPath, index: int, *, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """Return a datapoint. A negative index counts from the end.

    Images, audio and video come as the bytes of their files. So do the records of a type that has
    no codec here, with a warning.
    """
    with sharded.open(dataset, None, cache_index=False) as reader:
        spec, length = reader.spec, len(reader)
    if not -length <= index < length:
        raise IndexError(f"{as_path(dataset)} has no index {index}: its length is {length:,}.")
    chosen = choose_keys(spec, keys)
    with sharded.open(dataset, plain_decoders(spec, chosen), cache_index=False) as reader:
        datapoint = reader[index % length, tuple(chosen)]
    return {key: datapoint[key] for key in chosen}
