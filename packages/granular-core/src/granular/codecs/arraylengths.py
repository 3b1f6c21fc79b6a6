"""The lengths of many array records, from their headers alone."""

import numpy as np

from bagfile import Records
from granular.codecs.arraybatch import _DIMENSION, Ints


def first_dimensions(records: Records) -> Ints | None:
    """Return each array's first dimension, or None if one has none or an unusual header."""
    if records.sizes.min() < 8:
        return None
    # An array of three items, a dtype's name of three or four letters, then a shape.
    start = records.words().view(np.uint8).reshape(-1, 8)
    letters = start[:, 1].astype(np.int64) - 0xA0
    if (start[:, 0] != 0x93).any() or letters.min() < 3 or letters.max() > 4:
        return None
    ranks = start[np.arange(len(start)), 2 + letters]
    if ranks.min() < 0x91 or ranks.max() > 0x9F:
        return None
    found = _DIMENSION.read(records.skip(3 + letters))
    return found[0] if found else None
