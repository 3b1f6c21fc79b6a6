"""What a process knows of a bag in a store, once it has needed one of its records."""

import contextlib
import functools

from xxhash import xxh3_128_intdigest

from bagfile.cloud.client.scheduler import Attempt
from bagfile.cloud.read.pages import ObjectView, PageSet
from bagfile.errors import CorruptBagError
from bagfile.format import checksums, digests
from bagfile.format.checksums import BLOCK, DATA, TABLE, Hashes, Read, Slot, read_from
from bagfile.format.layout import RemoteLayout
from bagfile.format.view import Stream, View
from bagfile.read.snapshot import Bag
from bagfile.storage.files import require_version


class RemoteBag:
    """A bag's objects, and what its checksums vouch for."""

    __slots__ = ("bag", "data", "slot", "sums", "table")

    def __init__(self, owner: object, bag: Bag, seen: RemoteLayout) -> None:
        self.bag, self.slot = bag, seen.slot
        self.data = ObjectView(owner, bag.files.data, 0, seen.versions[0])
        self.table = ObjectView(owner, seen.table, seen.table_at, seen.versions[1])
        self.sums = ObjectView(owner, bag.files.sums, 0, seen.versions[2])

    @classmethod
    def assume(cls, owner: object, bag: Bag) -> "RemoteBag":
        """Expect the files that a writer leaves on closing. `confirm` must follow."""
        files, unknown = bag.files, (None, None, None)
        if files.layout == "idx":
            return cls(owner, bag, RemoteLayout(None, files.index, 0, unknown))
        return cls(
            owner, bag, RemoteLayout(None, files.data, bag.nbytes + 8 * bag.leading_zero, unknown)
        )

    def attempts(self) -> list[Attempt]:
        """Return the requests that `confirm` needs. The last ends with the copy of the digest."""
        stop = digests.place(self.bag.nbytes) + 8 if self.bag.digest else checksums.HEADER
        near = stop <= checksums.HEAD
        ranges = [(0, stop)] if near else [(0, checksums.HEADER), (stop - 8, stop)]
        return [functools.partial(_read, self.sums, *each) for each in ranges]

    def confirm(self, answers: list[bytes]) -> bool:
        """Tell whether the checksums are those of the records that the manifest names.

        Every byte is checked against them later, so nothing else needs a look.
        """
        bag = self.bag
        with contextlib.suppress(CorruptBagError):
            slot: Slot = checksums.parse_slot(answers[0][: checksums.HEADER], "")
            if bag.digest and slot[:2] == (bag.records, bag.nbytes):
                self.slot = slot
                return answers[-1][-8:].hex() == bag.digest
            # A last block that is whole has its hash among the others.
            same = bag.nbytes % BLOCK or not bag.nbytes
            if slot[:2] == (bag.records, bag.nbytes) and same:
                self.slot = slot
                return slot.data_tail.hex() == bag.fingerprint
        return False

    @classmethod
    def look(cls, owner: object, bag: Bag) -> "RemoteBag":
        """Look at all the files, as for a local bag."""
        with bag.open() as files:
            if files.table_is_a_guess and bag.strict:
                table = files.read_table(0, 8 * files.records) if files.records < 1 << 19 else b""
                bag.view(files, table=read_from(table) if table else None)  # Checks its order.
            return cls(owner, bag, files.seen())

    def require_unchanged(self) -> None:
        """Raise if one of the objects has been replaced since it was first read."""
        for part in (self.sums, self.table, self.data):
            if part.version:
                require_version(part.path, part.version, part.path.version())

    def identity(self) -> int | None:
        """Return 128 bits that name these very bytes, or None if the server gives no ETags."""
        bag, versions = self.bag, [part.version for part in (self.data, self.table, self.sums)]
        if not all(version.etag for version in versions if version):
            return None
        path = bag.files.data
        facts = path.store.identity, path.key, bag.records, bag.fingerprint, self.slot, versions
        return xxh3_128_intdigest(repr((*facts, self.table.at)).encode())

    def view(self, held: PageSet, data: Read | None = None) -> View:
        """Return checked access to the pages that are held, or to `data`."""
        hashes: list[Hashes | None] = [None, None]
        if self.slot:
            sums = held.reader(self.sums)
            hashes = [Hashes(self.sums.path, sums, self.slot, stream) for stream in (DATA, TABLE)]
        return View(
            Stream(self.data.path, "data", data or held.reader(self.data), hashes[0]),
            Stream(self.table.path, "table", held.reader(self.table), hashes[1]),
            self.bag.records,
            self.bag.nbytes,
        )

    def want_hashes(self, held: PageSet, stream: int, start: int, stop: int) -> None:
        """Note the hashes of the blocks that a range of the data or the table touches."""
        if self.slot:
            size = 8 * self.slot.records if stream == TABLE else self.slot.nbytes
            last = min(-(-stop // BLOCK), size // BLOCK)
            for span in checksums.hash_ranges(stream, start // BLOCK, last):
                held.want(self.sums, *span)


def _read(sums: ObjectView, start: int, stop: int) -> bytes:
    try:
        return bytes(sums.attempt(start, stop))
    except FileNotFoundError:
        return b""
