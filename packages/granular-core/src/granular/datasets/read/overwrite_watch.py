"""Notice a dataset that is being overwritten in place, as by `cp -r`, under an open reader.

A mapped block is checked only once, so its new bytes would pass for the old. A file that is
replaced needs no watch: a mapping keeps the old file, and an unmapped bag is compared with its
digest when it is first read.
"""

import contextlib
import math
import os
import time
from collections.abc import Collection

from bagfile.storage import local_path
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import SPEC_FILE

_SHARE = 0.01  # The share of the time that looking may take.
_SETTLING_SECONDS = 60  # How long after the spec a copy may still be overwriting bags.


class OverwriteWatch:
    """Checks now and then whether the first `spec.json` has changed, and if so reopens each bag.

    The reader calls `look` once the clock has passed `due`. Keys `in_memory` cannot be affected.
    """

    def __init__(self, shards: list[Shard], in_memory: Collection[str]) -> None:
        self._shards, self._in_memory, self._cost, self.due = shards, in_memory, 1.0, math.inf
        if shards and (folder := local_path(shards[0].folder)):
            self._path = str(folder / SPEC_FILE)
            self._seen, self.due = self._stamp(), 0.0

    def _stamp(self) -> tuple[int, float] | None:
        try:
            found = os.stat(self._path)
        except OSError:
            return None
        return found.st_ino, found.st_ctime

    def look(self) -> None:
        start = time.monotonic()
        seen, stamp = self._seen, self._stamp()
        cost = self._cost = min(self._cost, time.monotonic() - start)
        if seen and stamp and stamp[0] == seen[0] and stamp != seen:
            bags = (each for shard in self._shards for each in shard.bags.items())
            for bag in (bag for name, bag in bags if name not in self._in_memory):
                with contextlib.suppress(FileNotFoundError):
                    bag.open().close()
            cost = time.monotonic() - start
            self._seen = stamp if time.time() - stamp[1] > _SETTLING_SECONDS else seen
        self.due = time.monotonic() + cost / _SHARE
