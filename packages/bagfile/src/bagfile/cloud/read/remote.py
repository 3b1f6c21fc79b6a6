"""Read bags in an object store, with all the requests of a batch in flight at once."""

import bisect
import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from bagfile.cloud.client.scheduler import Rounds, run_together
from bagfile.cloud.read.cache_entries import CacheEntries
from bagfile.cloud.read.objects import RemoteBag
from bagfile.cloud.read.pages import GAP, PageSet, merge, pages
from bagfile.cloud.read.read_ahead import ReadAhead
from bagfile.errors import CorruptBagError
from bagfile.format.checksums import BLOCK, DATA, TABLE, Read
from bagfile.format.view import GROUP, check_size
from bagfile.read.bags import Bags, Take
from bagfile.read.snapshot import Bag
from bagfile.records import Ints, Records, join_padded
from bagfile.settings import network
from bagfile.storage import concurrently

# Records up to this size on average, such as labels and references, are kept like tables.
SMALL_RECORD = 128
# A request takes in no more neighbours once it has this size.
REQUEST_BYTES = 16 << 20


class _Damage(Exception):
    """What was read of a bag seems damaged."""

    def __init__(self, number: int, which: str, fault: str) -> None:
        self.number, self.which, self.fault = number, which, fault


@contextlib.contextmanager
def _reading(number: int, records: Ints) -> Iterator[None]:
    try:
        yield
    except CorruptBagError as error:
        first, last = records[0], records[-1]
        which = f"record {first}" if first == last else f"records between {first} and {last}"
        raise _Damage(number, which, str(error)) from None


def _runs(values: Ints) -> list[slice]:
    """Return the places of each value of a sorted array."""
    if len(values) and values[0] == values[-1]:
        return [slice(0, len(values))]
    edges = np.flatnonzero(np.diff(values, prepend=-1, append=-1)).tolist()
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


class RemoteBags(Bags):
    """Several bags in a store. Nothing is requested for one until a record of it is needed."""

    remote = True

    def __init__(self, bags: Sequence[Bag], cache_index: bool) -> None:
        self.bags = bags
        self._keep, self._token = cache_index, object()
        self._opened: dict[int, RemoteBag] = {}
        self._confirmed: set[str] = set()  # Damage that a second look has found too.
        records, nbytes = sum(bag.records for bag in bags), sum(bag.nbytes for bag in bags)
        self._small = cache_index and nbytes <= SMALL_RECORD * records
        tables = 8 * records + nbytes // 512 + nbytes * self._small
        self._mean = nbytes // max(records, 1)
        self._fits = tables <= network.table_bytes
        self._entries = CacheEntries(bags) if network.cache_dir else None
        self.cached = self._entries is not None
        weakref.finalize(self, pages.release, self._token)

    def rows_in(self, nbytes: int) -> int:
        return nbytes // (self._mean + 2 * BLOCK) + 1

    def take(self, bags: Ints | int, records: Ints) -> Records:
        return run_together([self.rounds(bags, records)])[0]

    def take_all(self, takes: Sequence[Take]) -> list[Records]:
        works = {
            at: source.rounds(bags, records)
            for at, (source, bags, records) in enumerate(takes)
            if isinstance(source, RemoteBags)
        }
        fetched = dict(zip(works, run_together(list(works.values())), strict=True))
        return [
            fetched[at] if at in fetched else source.take(bags, records)
            for at, (source, bags, records) in enumerate(takes)
        ]

    def heads(self, bags: Ints | int, records: Ints, size: int) -> tuple[Records, Ints]:
        if self._entries:  # The rest is probably needed soon, and then costs no second request.
            return super().heads(bags, records, size)
        return self._cut(np.broadcast_to(bags, records.shape), records, 0, size)

    def parts(self, bags: Ints, records: Ints) -> list[tuple[int, Read]]:
        if self._entries:  # Whole records are cached, so that later reads need no request.
            return super().parts(bags, records)

        def fetch(row: slice, start: int, stop: int) -> memoryview:
            return next(iter(self._cut(bags[row], records[row], start, stop)[0]))

        return [
            (size, ReadAhead(functools.partial(fetch, slice(row, row + 1)), size))
            for row, size in enumerate(self._cut(bags, records, 0, 0)[1].tolist())
        ]

    def _cut(self, owners: Ints, records: Ints, start: int, stop: int) -> tuple[Records, Ints]:
        return run_together([self._checked(owners, records, (start, stop))])[0]

    def rounds(self, bags: Ints | int, records: Ints) -> Rounds[Records]:
        """Do what `take` does, in rounds of requests that `run_together` makes."""
        if self._entries and (found := self._entries.recall(bags, records)) is not None:
            return found
        owners = np.full(len(records), bags) if isinstance(bags, int) else bags
        if self._entries and len(records):
            if unknown := self._entries.unknown(owners):
                yield from self._open(unknown)
                for number in unknown:
                    self._entries.name(number, self._opened[number].identity())
            # The cache fetches neighbours too, and their damage must not reach these records.
            with contextlib.suppress(_Damage):
                return (yield from self._entries.rounds(owners, records, self._fetch))
        return (yield from self._checked(owners, records, None))[0]

    def _checked(
        self, owners: Ints, records: Ints, cut: tuple[int, int] | None
    ) -> Rounds[tuple[Records, Ints]]:
        """Report damage only after ruling out a changed object, or a fault on the way."""
        doubted = set()
        while True:
            try:
                return (yield from self._fetch(owners, records, cut))
            except _Damage as damage:
                number, which, fault = damage.number, damage.which, damage.fault
            if number in doubted or fault in self._confirmed:
                self._confirmed.add(fault)
                raise CorruptBagError(f"Cannot read {which}: {fault}")
            doubted.add(number)
            self._opened[number].require_unchanged()
            self._opened[number] = RemoteBag.look(self._token, self.bags[number])

    def _open(self, numbers: list[int]) -> Rounds[None]:
        new = [number for number in numbers if number not in self._opened]
        assumed, token = {}, self._token
        for number in new:
            bag = self.bags[number]
            if bag.seen and (bag.seen.slot or bag.seen.table is not bag.files.data):
                self._opened.setdefault(number, RemoteBag(token, bag, bag.seen))
            elif not (bag.seen or self._entries):  # The cache needs every object's version.
                assumed[number] = RemoteBag.assume(token, bag)
        attempts = [opened.attempts() for opened in assumed.values()]
        answers = iter((yield list(itertools.chain.from_iterable(attempts))))
        for (number, opened), own in zip(assumed.items(), attempts, strict=True):
            if opened.confirm([next(answers) for _ in own]):
                self._opened.setdefault(number, opened)
        if rest := [number for number in new if number not in self._opened]:
            found = concurrently(lambda number: RemoteBag.look(token, self.bags[number]), rest)
            for number, opened in zip(rest, found, strict=True):
                self._opened.setdefault(number, opened)

    def _fetch(
        self, owners: Ints, records: Ints, cut: tuple[int, int] | None = None
    ) -> Rounds[tuple[Records, Ints]]:
        """Return some records, or the range `cut` of each, and their whole sizes."""
        order = np.lexsort((records, owners))
        owners, records = owners[order], records[order]
        places = {int(owners[rows.start]): rows for rows in _runs(owners)}
        yield from self._open(list(places))
        opened = {number: self._opened[number] for number in places}
        held = PageSet(self._keep, self._fits)
        starts, stops = yield from _locate(opened, places, records, held)
        whole = stops - starts
        if cut:
            starts, stops = np.minimum(stops, starts + cut[0]), np.minimum(stops, starts + cut[1])
        elif len(whole):
            check_size(int(whole.max()), self.bags[owners[whole.argmax()]].files.data)
        buffer, offsets = yield from self._data(opened, places, records, starts, stops, held)
        back = order.argsort()
        return Records(buffer, offsets[back], (stops - starts)[back]), whole[back]

    def _data(
        self,
        opened: dict[int, RemoteBag],
        places: dict[int, slice],
        records: Ints,
        starts: Ints,
        stops: Ints,
        held: PageSet,
    ) -> Rounds[tuple[np.typing.NDArray[np.uint8], Ints]]:
        """Return a buffer with these checked ranges of the data, and where each starts in it."""
        pairs = list(zip(starts.tolist(), stops.tolist(), strict=True))
        spans, requests, attempts = {}, {}, []
        for number, rows in places.items():
            bag, filled = opened[number], [pair for pair in pairs[rows] if pair[0] < pair[1]]
            # A span has no whole block between its records, so damage there does not reach them.
            spans[number] = list(merge(sorted(filled), BLOCK - 1, REQUEST_BYTES))
            blocks = [(a - a % BLOCK, b + -b % BLOCK) for a, b in spans[number]]
            for span in blocks:
                bag.want_hashes(held, DATA, *span)
                if self._small:
                    held.want(bag.data, *span)
            requests[number] = [] if self._small else list(merge(blocks, GAP, REQUEST_BYTES))
            attempts += [functools.partial(bag.data.attempt, *span) for span in requests[number]]
        results = yield [*attempts, *held.attempts()]
        held.add(results[len(attempts) :])
        answers, parts, size = iter(results), [], 0
        offsets = [0] * len(pairs)
        for number, rows in places.items():
            found = _reader(requests[number], [next(answers) for _ in requests[number]])
            data = opened[number].view(held, None if self._small else found).data
            firsts, shifts = [start for start, _ in spans[number]], []
            with _reading(number, records[rows]):
                for start, stop in spans[number]:
                    parts.append(data.read(start, stop))
                    shifts.append(size - start)
                    size += stop - start
            for row in range(rows.start, rows.stop):
                start, stop = pairs[row]
                if start < stop:
                    offsets[row] = start + shifts[bisect.bisect_right(firsts, start) - 1]
        return join_padded(parts), np.array(offsets, np.int64)


def _locate(
    opened: dict[int, RemoteBag], places: dict[int, slice], records: Ints, held: PageSet
) -> Rounds[tuple[Ints, Ints]]:
    """Return where sorted records start and stop in their bags."""
    groups = {}
    for number, rows in places.items():
        bag, runs = opened[number], _runs(records[rows] // GROUP)
        groups[number] = [slice(rows.start + run.start, rows.start + run.stop) for run in runs]
        for group in groups[number]:
            span = 8 * max(int(records[group.start]) - 1, 0), 8 * int(records[group.stop - 1]) + 8
            held.want(bag.table, *span)
            bag.want_hashes(held, TABLE, *span)
    held.add((yield held.attempts()))
    starts, stops = np.empty((2, len(records)), np.int64)
    for number, rows in places.items():
        view = opened[number].view(held)
        with _reading(number, records[rows]):
            for group in groups[number]:
                first = int(records[group.start])
                bounds = view.bounds(first, int(records[group.stop - 1]) + 1)
                within = records[group] - first
                starts[group], stops[group] = bounds[within], bounds[within + 1]
    return starts, stops


def _reader(spans: list[tuple[int, int]], answers: list[memoryview]) -> Read:
    """Return a function that gives a range of one of these spans."""
    lasts = [stop for _, stop in spans]

    def read(start: int, stop: int) -> memoryview:
        at = bisect.bisect_left(lasts, stop)
        return answers[at][start - spans[at][0] : stop - spans[at][0]]

    return read
