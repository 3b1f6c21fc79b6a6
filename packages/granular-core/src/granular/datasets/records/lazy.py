"""Find single records, and read only the bytes that are asked for. No table is fetched whole."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from bagfile import CorruptBagError
from granular.codecs import ByteRange
from granular.codecs.lazy_values import Unwrapper
from granular.datasets.format.key_codecs import find_codec
from granular.datasets.format.references import REFS
from granular.datasets.format.shard import Shard
from granular.datasets.records.locate import Locator

_MAX_OPEN_BAGS = 16


class LazyRecords:
    """Keeps a few bags of one shard open. What it returns is valid until it opens another bag."""

    def __init__(self, locator: Locator, decoders: Mapping[str, Any]) -> None:
        self.locator, self.decoders = locator, decoders
        self._codec = functools.cache(functools.partial(find_codec, decoders=decoders))
        self._shard: Shard | None = None
        self._files = contextlib.ExitStack()
        self._views: dict[str, Any] = {}

    def close(self) -> None:
        self._views.clear()
        self._files.close()

    def run(self, shard: Shard, name: str, first: int, stop: int) -> tuple[ByteRange, list[int]]:
        """Return the bytes of some consecutive records of a bag, and their bounds in those."""
        no_room = len(self._views) >= _MAX_OPEN_BAGS and name not in self._views
        if no_room or shard is not self._shard:
            self.close()
            self._shard = shard
        bag = shard.bags[name]
        if stop > bag.records:
            raise CorruptBagError(f"A reference points past the records of {bag.files.data}.")
        if name not in self._views:
            self._views[name] = self._files.enter_context(bag.open_view())
        bounds = self._views[name].bounds(first, stop)
        start = int(bounds[0])
        content = ByteRange(int(bounds[-1]) - start, self._views[name].data.read, start)
        return content, (bounds - start).tolist()

    def read(self, shard: int, row: int) -> bytes:
        """Return one record of `refs.bag`, for the locator."""
        return self.run(self.locator.shards[shard], REFS, row, row + 1)[0].read()

    def unwrapper(self, shard: Shard, key: str) -> Unwrapper:
        early = shard.bags[key].leading_zero
        return Unwrapper(self.decoders, functools.partial(self._codec, key, early=early))
