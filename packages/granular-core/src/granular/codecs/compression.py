"""Types spelt `name+zstd`: each record of another codec, as one Zstandard frame."""

import numbers
from dataclasses import dataclass
from typing import Any

from bagfile import Records
from bagfile.columns import as_bytes
from bagfile.format import zstd
from granular.codecs.codec import Codec, Derived

SUFFIX = "+zstd"
OPTION = "zstd_level"


@dataclass(frozen=True)
class _Frames:
    inner: Codec
    level: int

    def encode(self, value: Any) -> bytes:
        return zstd.compress(as_bytes(self.inner.encode(value)), self.level)

    def decode(self, frame: bytes) -> Any:
        return self.inner.decode(zstd.decompress(frame))

    def decode_many(self, frames: Records) -> Any:
        records = [zstd.decompress(frame) for frame in frames]
        values = self.inner.decode_many(Records.of(records)) if self.inner.decode_many else None
        # To decline now would have every frame decompressed again.
        return list(map(self.inner.decode, records)) if values is None else values

    def decode_part(self, frame: memoryview, index: Any) -> Any:
        record = zstd.decompress(frame)
        if self.inner.decode_part is None:
            return self.inner.decode(record)[index]
        return self.inner.decode_part(memoryview(record), index)


def compressed(inner: Codec, level: Any = 3) -> Codec:
    """Return `inner` with compression, and with each of its fast paths."""
    if (
        isinstance(level, bool)
        or not isinstance(level, numbers.Integral)
        or not 0 < int(level) < 23
    ):
        raise ValueError(f"The option {OPTION} must be an integer from 1 to 22, not {level!r}.")
    zstd.library()
    frames = _Frames(inner, int(level))
    return Derived(
        inner.name + SUFFIX,
        encode=frames.encode,
        decode=frames.decode,
        decode_many=inner.decode_many and frames.decode_many,
        decode_part=inner.decode_part and frames.decode_part,
        releases_gil=inner.releases_gil,
        inner=inner,
    )
