"""A bag as it was at one moment, to be opened again later or elsewhere."""

from dataclasses import dataclass, field, replace
from typing import Self

from bagfile.checked import RESTORE
from bagfile.errors import CorruptBagError, StoreError
from bagfile.layout import BagFiles, OpenBag, Seen


def _extent(bag: OpenBag, records: int) -> tuple[int, str]:
    nbytes = bag.end_of(records)
    return nbytes, bag.view().data.fingerprint(nbytes)


@dataclass(frozen=True, slots=True)
class Bag:
    """The records that a bag had when it was measured. Holds no open file, and pickles."""

    files: BagFiles
    records: int
    nbytes: int
    fingerprint: str
    leading_zero: bool
    local: bool
    strict: bool = True
    seen: Seen | None = field(default=None, compare=False)

    @classmethod
    def measure(cls, files: BagFiles, strict: bool = True) -> Self:
        """Look at the bag's files now."""
        with OpenBag(files, strict) as bag:
            zero, local = bag.layout == "tail-zero", bag.data.descriptor is not None
            seen = bag.seen() if files.remote else None
            return cls(files, bag.records, *_extent(bag, bag.records), zero, local, strict, seen)

    @property
    def size(self) -> int:
        """The bytes of the records and of their table."""
        return self.nbytes + 8 * (self.records + self.leading_zero)

    def prefix(self, records: int) -> Self:
        """Keep only the first records."""
        if records >= self.records:
            return self
        with OpenBag(self.files, self.strict) as bag:
            nbytes, fingerprint = _extent(bag, min(records, bag.records))
        return replace(self, records=records, nbytes=nbytes, fingerprint=fingerprint)

    def open(self) -> OpenBag:
        """Open the files, which may have grown or been sealed since they were measured."""
        bag = OpenBag(self.files, self.strict)
        try:
            if self.files.remote and self.seen:
                paths = self.files.data, self.seen.table, self.files.sums
                versions = self.seen.versions, bag.seen().versions
                for path, before, now in zip(paths, *versions, strict=True):
                    path.require(before, now)
            extent = self.nbytes, self.fingerprint
            if bag.records < self.records or _extent(bag, self.records) != extent:
                alike = (bag.records, bag.nbytes) == (self.records, self.nbytes)
                found = "others" if alike else f"{bag.records} of {bag.nbytes}"
                raise (StoreError if self.files.remote else CorruptBagError)(
                    f"{bag.data.name} no longer starts with the {self.records} records of "
                    f"{self.nbytes} bytes that it had when it was opened or listed; it has "
                    f"{found}. If it was replaced on purpose, open it again, "
                    f"with strict=False if it is a shard's. Otherwise: {RESTORE}"
                )
        except BaseException:
            bag.close()
            raise
        return bag
