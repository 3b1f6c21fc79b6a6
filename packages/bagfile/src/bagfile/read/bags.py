"""The interface through which records are read, wherever their bags are."""

import abc
import sys
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from bagfile.format.checksums import Read, read_from
from bagfile.read.snapshot import Bag
from bagfile.records import Ints, Records

# The arguments of one `take`, after the `Bags` to call it on.
Take: TypeAlias = tuple["Bags", Ints | int, Ints]


class Bags(abc.ABC):
    """Several bags, such as one key's in all shards. Callers check that the records exist.

    Attributes:
        remote: Whether reads wait for round trips.
        cached: Whether reading a record a second time needs no round trip.
        in_memory: Whether records are read without a system call.
    """

    bags: Sequence[Bag]
    remote = False
    cached = True
    in_memory = False

    @abc.abstractmethod
    def take(self, bags: Ints | int, records: Ints) -> Records:
        """Return record `records[i]` of bag `bags[i]`, checked."""

    def read(self, bag: int, record: int) -> bytes:
        """Return one record."""
        return self.take(bag, np.array([record])).tolist()[0]

    def heads(self, bags: Ints | int, records: Ints, size: int) -> tuple[Records, Ints]:
        """Return the first `size` bytes of some records, or more, and their whole sizes."""
        whole = self.take(bags, records)
        return whole, whole.sizes

    def parts(self, bags: Ints, records: Ints) -> list[tuple[int, Read]]:
        """Return each record's size, and a function that fetches and checks a range of it."""
        return [(len(view), read_from(view)) for view in self.take(bags, records)]

    def rows_in(self, nbytes: int) -> int:
        """Return how many records to `take` at a time, to stay within about so much memory."""
        return sys.maxsize

    def load(self) -> None:  # noqa: B027
        """Bring the bags into memory now, if that is where they are read from."""

    def take_all(self, takes: Sequence[Take]) -> list[Records]:
        """Do the work of `take_together`."""
        return [source.take(bags, records) for source, bags, records in takes]


def take_together(takes: Sequence[Take]) -> list[Records]:
    """Take records from several `Bags`, with the requests of all in flight at once."""
    sources = [source for source, _, _ in takes]
    return max(sources, key=lambda source: source.remote).take_all(takes) if takes else []
