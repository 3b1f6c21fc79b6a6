"""Decode some frames of a video from the key frames before them, without opening the file again."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bagfile import Ints
from granular.codecs import ByteRange
from granular_codecs.video.index import Decoding, Table

# Packets are fetched in pieces of up to this size, unless more than `_GAP` lies between them.
_PIECE, _GAP = 8 << 20, 1 << 20
# Takes a frame's number, and the frame.
Deliver = Callable[[int, Any], None]


def seek(content: ByteRange, table: Table, decoding: Decoding, wanted: Ints, to: Deliver) -> bool:
    """Deliver some frames, given in rising order. Return False if the table has not held."""
    import av

    keys = np.maximum(table.key_numbers.searchsorted(wanted, "right") - 1, 0)
    # One run of packets serves frames until it is quicker to jump to the next one's key frame.
    reached = np.maximum.accumulate(table.packets[wanted])
    jumps = np.flatnonzero(table.keys[keys[1:]] > reached[:-1] + 1) + 1
    run = _by_times if table.ordered else _by_counting
    for first, stop in itertools.pairwise([0, *jumps.tolist(), len(wanted)]):
        # The frames that an open GOP shows before its key frame lack a reference, and are not used.
        decoder = decoding.decoder(strict=False)
        with contextlib.suppress(av.FFmpegError):
            if run(content, table, decoder, int(table.keys[keys[first]]), wanted[first:stop], to):
                continue
        return False
    return True


def read_packets(content: ByteRange, table: Table, first: int, stop: int) -> Iterator[Any]:
    """Yield a run of packets. Each has its place in the table as its time, as will its frame."""
    import av

    starts = table.starts[first:stop].tolist()
    ends = (table.starts[first:stop] + table.sizes[first:stop]).tolist()
    data, low, high = memoryview(b""), 0, 0
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if start < low or end > high:
            low, high = start, end
            for later in range(at + 1, len(starts)):
                if not 0 <= starts[later] - high <= _GAP or ends[later] - low > _PIECE:
                    break
                high = ends[later]
            data = memoryview(content.read(low, high))
        packet: Any = av.Packet(end - start)  # Unlike bytes, it has the padding that decoders read.
        packet.update(data[start - low : end - low])
        packet.pts = first + at
        yield packet


def _is_intra(frame: Any) -> bool:
    """Some files call every packet a key frame."""
    return bool(frame.key_frame or frame.pict_type == 1)


def _by_times(
    content: ByteRange, table: Table, decoder: Any, key: int, wanted: Ints, deliver: Deliver
) -> bool:
    """Decode up to the last packet that is wanted, and no frame that nothing depends on."""
    left = dict(zip(table.packets[wanted].tolist(), wanted.tolist(), strict=True))
    # HEVC's "non-reference" frames may still serve those of a higher temporal layer.
    skips, started = decoder.name == "h264", False
    for packet in itertools.chain(read_packets(content, table, key, max(left) + 1), [None]):
        if skips and packet is not None:
            decoder.skip_frame = "DEFAULT" if packet.pts in left else "NONREF"
        for frame in decoder.decode(packet):
            started = started or (frame.pts == key and _is_intra(frame))
            if frame.pts in left:
                if frame.is_corrupt or not started:
                    return False
                deliver(left.pop(frame.pts), frame)
    return not left


def _by_counting(
    content: ByteRange, table: Table, decoder: Any, key: int, wanted: Ints, deliver: Deliver
) -> bool:
    """Number frames as they come out, which is right if the decoder has dropped none.

    That is plain while they come in the order of their packets. Otherwise the group of pictures
    must be decoded to its end, to count them.
    """
    left, last = set(wanted.tolist()), int(table.packets[wanted[-1]])
    stop = int(next(iter(table.keys[table.keys > last]), len(table.sizes)))
    # Fetch little more than is wanted, until the rest turns out to be needed.
    spans = itertools.pairwise([key, min(last + 4, stop), stop])
    packets = itertools.chain.from_iterable(read_packets(content, table, *span) for span in spans)
    number = int(table.key_numbers[table.keys.searchsorted(key)])
    expected, in_order = key, True
    for packet in itertools.chain(packets, [None]):
        for frame in decoder.decode(packet):
            if frame.is_corrupt or frame.pts is None or (expected == key and not _is_intra(frame)):
                return False
            in_order = in_order and frame.pts == expected
            expected += 1
            if table.numbers[frame.pts] >= 0:
                if number in left:
                    deliver(number, frame)
                number += 1
            # If the decoder holds frames back, only the next one shows that none was dropped.
            if in_order and frame.pts >= last + bool(decoder.reorder_depth):
                return True
    return expected == stop
