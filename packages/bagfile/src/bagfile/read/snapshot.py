"""A bag as it was at one moment, to be opened again later or elsewhere."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from bagfile.errors import CorruptBagError, StoreError
from bagfile.format import digests
from bagfile.format.checksums import Read, Slot
from bagfile.format.layout import OpenBag, RemoteLayout
from bagfile.format.names import BagFiles
from bagfile.format.view import RESTORE, View
from bagfile.storage import local_path
from bagfile.storage.files import require_version
from bagfile.storage.outputs import LocalOutput


def _extent(bag: OpenBag, records: int) -> tuple[int, str]:
    nbytes = bag.end_of(records)
    return nbytes, bag.view().data.fingerprint(nbytes)


@dataclass(frozen=True, slots=True)
class Bag:
    """The records that a bag had when it was measured. Holds no open file, and pickles.

    Attributes:
        fingerprint: The hash of the data's last block.
        leading_zero: Whether its table starts with a zero, as in the `tail-zero` layout.
        digest: The hash of all of it. It is empty if unknown, and None without checksums.
        local: Whether the operating system has its files, so that they can be mapped.
        strict: Whether damage is refused. If not, the records before it count.
        checked: How many records its checksums covered.
        seen: Where a remote bag's parts were found.
        recovered: The slot of the records that survived a loss of power, if some did not.
    """

    files: BagFiles
    records: int
    nbytes: int
    fingerprint: str
    leading_zero: bool
    digest: str | None
    local: bool
    strict: bool = True
    checked: int = field(default=0, compare=False)
    seen: RemoteLayout | None = field(default=None, compare=False)
    recovered: Slot | None = field(default=None, compare=False)

    @classmethod
    def measure(cls, files: BagFiles, strict: bool = True, before: "Bag | None" = None) -> Self:
        """Look at the bag's files now. They must still start with the records of `before`."""
        with OpenBag(files, strict) as bag:
            zero, local = bag.layout == "tail-zero", bag.data.descriptor is not None
            digest, checked = ("", bag.slot.records) if bag.slot else (None, 0)
            if before and (strict or (bag.slot and checked >= before.records)):
                before._require_in(bag)
                digest = before.digest or digest if bag.records == before.records else digest
            seen, extent = bag.seen() if files.storage.remote else None, _extent(bag, bag.records)
            facts = zero, digest, local, strict, checked, seen, bag.recovered
            return cls(files, bag.records, extent[0], extent[1], *facts)

    @property
    def size(self) -> int:
        """The size in bytes of the records and their index."""
        return self.nbytes + 8 * (self.records + self.leading_zero)

    def prefix(self, records: int) -> Self:
        """Keep only the first records."""
        if records >= self.records:
            return self
        with self._look() as bag:
            nbytes, fingerprint = _extent(bag, min(records, bag.records))
        digest = self.digest and ""
        return replace(self, records=records, nbytes=nbytes, fingerprint=fingerprint, digest=digest)

    def digested(self) -> Self:
        """Find the digest, and store its copy. The caller keeps writers away from the bag."""
        if self.digest != "":
            return self
        with self.open() as bag:
            digest = digests.compute(bag, self.records)
            known = not digest or digest == digests.stored(bag, self.nbytes)
            whole = bag.records == self.records
        if not known and whole and (path := local_path(self.files.sums)):
            with contextlib.closing(LocalOutput(path)) as sums:
                sums.write(bytes.fromhex(digest), digests.place(self.nbytes))
        # Without the copy, each reader of a store would have to fetch all the hashes.
        return replace(self, digest=digest) if known or not self.files.storage.remote else self

    def _look(self) -> OpenBag:
        return OpenBag(self.files, self.strict, scan=False, recovered=self.recovered)

    def open(self) -> OpenBag:
        """Open the files, which may have grown or been sealed since they were measured."""
        bag = self._look()
        try:
            if self.seen:
                paths = self.files.data, self.seen.table, self.files.sums
                versions = self.seen.versions, bag.seen().versions
                for path, before, now in zip(paths, *versions, strict=True):
                    require_version(path, before, now)
            self._require_in(bag)
        except BaseException:
            bag.close()
            raise
        return bag

    def view(
        self,
        files: OpenBag,
        data: Read | None = None,
        table: Read | None = None,
        sums: Read | None = None,
    ) -> View:
        """Return checked access to these records, in their files or in copies of those."""
        view = replace(files.view(data, table, sums), records=self.records, nbytes=self.nbytes)
        if files.table_is_a_guess and self.strict:
            view.check_order()
        return view

    @contextlib.contextmanager
    def open_view(self) -> Iterator[View]:
        """Give checked access to parts of records, which fetches only the blocks they touch."""
        with self.open() as files:
            recent = functools.lru_cache(4)  # Neighbouring records share blocks.
            sums = recent(files.sums.read) if files.sums else None
            yield self.view(files, recent(files.read_data), recent(files.read_table), sums)

    def _require_in(self, bag: OpenBag) -> None:
        kind = StoreError if self.files.storage.remote else CorruptBagError
        if self.digest is not None and self.strict and not bag.slot:
            raise kind(
                f"{self.files.sums} is missing, so {bag.data.name} cannot be checked. Restore it "
                "or, to read without checksums, pass strict=False."
            )
        extent, digest = (self.nbytes, self.fingerprint), self.digest if self.strict else ""
        same = bag.records >= self.records
        if same and not (digest and digest == digests.stored(bag, self.nbytes)):
            same = _extent(bag, self.records) == extent
            same = same and (not digest or digest == digests.compute(bag, self.records))
        if not same:
            alike = (bag.records, bag.nbytes) == (self.records, self.nbytes)
            found = "others" if alike else f"{bag.records} of {bag.nbytes}"
            raise kind(
                f"{bag.data.name} no longer starts with the {self.records} records of "
                f"{self.nbytes} bytes that it had when it was opened or listed; it has {found}. "
                f"{RESTORE} If it was replaced on purpose, open it again, after `granular index` "
                "if it belongs to a dataset."
            )
