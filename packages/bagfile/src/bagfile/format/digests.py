"""One hash of all of a bag, which tells it from every other version of itself.

It is made from the block hashes. A copy lies in the checksum file, in the place that the next
block's hash will take, so that comparing it is one small read however large the bag is.
"""

import struct

from xxhash import xxh3_64

from bagfile.format import checksums
from bagfile.format.checksums import BLOCK, DATA, TABLE
from bagfile.format.layout import OpenBag


def place(nbytes: int) -> int:
    """Return where the checksum file of a bag with so much data has the copy."""
    return checksums.hash_offset(DATA, nbytes // BLOCK)


def stored(bag: OpenBag, nbytes: int) -> str:
    """Return the copy. It may be any bytes, such as the hash that has taken its place."""
    return bag.sums.read(place(nbytes), place(nbytes) + 8).hex() if bag.sums else ""


def compute(bag: OpenBag, records: int) -> str:
    """Return the digest of a bag's first records, or nothing if some have no checksums."""
    if not (bag.sums and bag.slot and bag.slot.records >= records):
        return ""
    view, nbytes = bag.view(), bag.end_of(records)
    streams = (DATA, view.data, nbytes), (TABLE, view.table, 8 * records)
    total, read = xxh3_64(struct.pack("<QQ", records, nbytes)), bag.sums.read
    for number, stream, size in streams:
        part, held, at = xxh3_64(), b"", 0
        for start, stop in checksums.hash_ranges(number, 0, size // BLOCK):
            if stop > at + len(held):  # Many pages at a time, since a read may be a request.
                held, at = read(start, start + (4 << 20)), start
            part.update(held[start - at : stop - at])
        if size % BLOCK:
            part.update(bytes.fromhex(stream.fingerprint(size)))
        total.update(part.digest())
    return total.hexdigest()
