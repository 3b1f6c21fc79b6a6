"""The second half of an audit: read and decode a folder's records, and go on past damage."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagfile import Ints, Records
from bagfile.lowlevel import Fault, Piece, scan
from granular.codecs import Codec
from granular.datasets.audit.check_files import AuditedFolder
from granular.datasets.audit.report import Damage, Report
from granular.datasets.format.key_codecs import try_codec
from granular.datasets.format.references import REFS
from granular.datasets.format.shard import bag_files
from granular.datasets.records import in_order
from granular.datasets.records.locate import Spans, locate_rows
from granular.workers import cores

# A range of records, as its first and its stop, and what is wrong with them.
_BadRecords = tuple[int, int, Fault]


class RecordChecker:
    """Adds the damage in a folder to a report, in which its datapoints start at `offset`."""

    def __init__(
        self,
        folder: AuditedFolder,
        offset: int,
        report: Report,
        decoders: Mapping[str, Any] | None,
        pool: Executor,
        advance: Callable[[int], None],
    ) -> None:
        self._folder, self._offset, self._report = folder, offset, report
        self._pool, self._advance = pool, advance
        self._files = bag_files(folder.path, folder.spec, folder.refs)
        self._referred = dict.fromkeys(folder.spec, 0)  # Where each key's spans end so far.
        self._reported: set[Fault] = set()
        self._codecs: dict[str, Codec] = {}
        for key, type_name in folder.spec.items():
            if decoders is not None and (bag := folder.bags[key].bag):
                codec = try_codec(key, type_name, decoders, bag.leading_zero)
                if isinstance(codec, str):
                    report.undecoded[key] = codec
                else:
                    self._codecs[key] = codec

    def check(self) -> Iterator[Spans]:
        """Check everything, and yield the records of the datapoints that are sound."""
        folder = self._folder
        present = min(folder.length, max(folder.bags[name].records for name in folder.leaders))
        for rows in in_order.windows(present, len(folder.spec)):
            sound = np.ones(len(rows), np.bool_)
            spans = self._locate(rows, sound)
            for key, (firsts, counts) in spans.items():
                if (used := counts > 0).any():
                    low, high = int(firsts[used].min()), int((firsts + counts)[used].max())
                    self._referred[key] = max(self._referred[key], high)
                    if bad := self._bad_records(key, low, high):
                        sound &= ~self._blame(key, rows.start, firsts, counts, bad)
            self._report.damaged += int((~sound).sum())
            yield {key: (firsts[sound], counts[sound]) for key, (firsts, counts) in spans.items()}
        if present < folder.length:
            self._report.damaged += folder.length - present
            for name in folder.leaders:
                self._add(name, range(present, folder.length), self._shortage(name))
        elif folder.refs and not self._reported:
            self._check_leftovers()
        for owner, fault in folder.faults:
            if fault not in self._reported:
                self._add(owner, range(0), fault)

    def _add(self, name: str | None, which: range, fault: Fault) -> None:
        key = name if name in self._folder.spec else None
        indices = range(which.start + self._offset, which.stop + self._offset)
        self._report.add(Damage(indices or range(0), key, self._folder.number, *fault))
        if not self._reported or any(fault == known for _, known in self._folder.faults):
            self._reported.add(fault)

    def _shortage(self, name: str) -> Fault:
        """Say why a bag has too few records."""
        found, files = self._folder.bags[name], self._files[name]
        table = files.data if self._folder.refs else files.index
        known = (fault for key, fault in self._folder.faults if key == name)
        reason = f"{table} has only {found.records} records."
        return found.fault or next(known, Fault(str(table), reason))

    def _check_leftovers(self) -> None:
        """Without checksums, only records that nothing refers to show that references are lost."""
        folder, path = self._folder, self._files[REFS].data
        if folder.bags[REFS].promised is None and not folder.locked and not folder.faults:
            for key in folder.spec:
                if folder.bags[key].records > self._referred[key]:
                    reason = (
                        f"{path} is cut short, or its writer's last append failed: nothing refers "
                        f"to the last records of {self._files[key].data}."
                    )
                    self._add(None, range(0), Fault(str(path), reason))
                    return

    def _scan(self, name: str, first: int, stop: int) -> Iterator[Piece]:
        """Yield some records of a bag, and count those that are sound as progress."""
        bag = self._folder.bags[name].bag
        for piece in scan(bag, first, stop, in_order.BUDGET) if bag else ():
            yield piece
            if not isinstance(records := piece[2], Fault):
                self._advance(int(records.sizes.sum()) + 8 * len(records))

    def _locate(self, rows: range, sound: NDArray[np.bool_]) -> Spans:
        """Return the spans of some datapoints. Those with a damaged reference get no records."""
        spec, path = self._folder.spec, str(self._folder.path / f"{REFS}.bag")

        def lose(damaged: range, fault: Fault) -> None:
            self._add(None, damaged, fault)
            sound[damaged.start - rows.start : damaged.stop - rows.start] = False

        references = (path, self._scan(REFS, rows.start, rows.stop)) if self._folder.refs else None
        spans = locate_rows(spec, spec, rows, references, lose)
        # Writers only append, so where two datapoints overlap, one of them is wrong.
        tangled = np.zeros(len(rows), np.bool_)
        for firsts, counts in spans.values() if references else ():
            used = np.flatnonzero(counts)
            overlaps = firsts[used[1:]] < (firsts + counts)[used[:-1]]
            tangled[used[1:][overlaps]] = tangled[used[:-1][overlaps]] = True
        for row in (rows.start + np.flatnonzero(tangled)).tolist():
            reason = f"Record {row} of {path} overlaps its neighbour."
            lose(range(row, row + 1), Fault(path, reason))
            for _, counts in spans.values():
                counts[row - rows.start] = 0
        return spans

    def _bad_records(self, key: str, low: int, high: int) -> list[_BadRecords]:
        """Read and decode some records, and return those that fail, in order."""
        found, codec = self._folder.bags[key], self._codecs.get(key)
        bad: list[_BadRecords] = []
        for first, stop, records in self._scan(key, low, min(high, found.records)):
            if isinstance(records, Fault):
                bad.append((first, stop, records))
                continue
            for at, error in self._failures(codec, records) if codec else ():
                path = str(self._files[key].data)
                reason = f"Record {first + at} of {path} does not decode: {error}"
                bad.append((first + at, first + at + 1, Fault(path, reason)))
        if high > found.records:
            bad.append((found.records, high, self._shortage(key)))
        return bad

    def _failures(self, codec: Codec, records: Records) -> list[tuple[int, str]]:
        """Return the position and the error of each record that does not decode."""

        def singly(first: int, stop: int) -> list[tuple[int, str]]:
            failures = []
            for at, record in enumerate(records[first:stop].tolist(), first):
                try:
                    codec.decode(record)
                except ImportError:
                    raise
                except Exception as error:
                    failures.append((at, f"{str(error) or type(error).__name__:.300}"))
            return failures

        if codec.releases_gil:
            step = -(-len(records) // (4 * cores()))
            firsts = range(0, len(records), step)
            parts = self._pool.map(lambda first: singly(first, first + step), firsts)
            return list(itertools.chain.from_iterable(parts))
        # Compressed records could fill the memory if all were decoded at once.
        if codec.decode_many and "+zstd" not in codec.name:
            with contextlib.suppress(Exception):
                if codec.decode_many(records) is not None:
                    return []
        return singly(0, len(records))

    def _blame(
        self, key: str, start: int, firsts: Ints, counts: Ints, bad: list[_BadRecords]
    ) -> NDArray[np.bool_]:
        """Report the datapoints from `start` that have any of the bad records, and return which."""
        lows, highs = np.array([each[:2] for each in bad]).T
        nearest = np.minimum(np.searchsorted(highs, firsts, "right"), len(bad) - 1)
        hit = (counts > 0) & (highs[nearest] > firsts) & (lows[nearest] < firsts + counts)
        for which, run in itertools.groupby(np.where(hit, nearest, -1).tolist()):
            stop = start + len(list(run))
            if which >= 0:
                self._add(key, range(start, stop), bad[which][2])
            start = stop
        return np.asarray(hit)
