"""A write to a tensor that, for some examples, another name holds too."""

from matchbox.masked import MaskedBatch
from matchbox.mutation import plain, writes
from matchbox.tracking import aliases


def write(x: MaskedBatch, new: MaskedBatch) -> None:
    """`writes.write`, for the twins of `x` too. It refuses if one only overlaps with `x`."""
    root, lanes = aliases.root_of(x), new._lanes
    found = aliases.identical_twins(root, lanes.bits)
    if not found or not isinstance(root, MaskedBatch):
        writes.write(x, new)
        return
    twins = [(plain.make_batch(twin), lanes.some(bits)) for twin, bits in found]
    links = [(batch, batch._twins) for batch in (root, *(twin for twin, _ in twins))]
    try:
        for batch, _ in links:
            batch._twins = None
        writes.write(x, new)
        for twin, part in twins:
            writes.write(twin, root._narrow(part))
    finally:
        for batch, own in links:
            batch._twins = own
