"""The names of types in a spec: a codec's name, then any suffixes."""

import re
from typing import Self

SEQUENCE, OPTIONAL, COMPRESSED = "[]", "?", "+zstd"
# The types that early releases had under another name.
RENAMED = {"jpeg": "jpg", "arraytree": "tree"}

_SUFFIX = re.compile(r"\[\]|\?|\+zstd")
_SUFFIXES = re.compile(f"(?:{_SUFFIX.pattern})*\\Z")
_MEDIA = {
    **dict.fromkeys(["image", "mask", "jpg", "jpeg", "png", "webp"], "image"),
    **dict.fromkeys(["audio", "wav", "flac"], "audio"),
    **dict.fromkeys(["video", "mp4", "webm"], "video"),
}


class TypeName(str):
    """A type's name, which is a `str` that knows its parts.

    >>> name = TypeName("jpg?[]")
    >>> name.base, name.is_sequence, name.item, name.media
    ('jpg', True, 'jpg?', 'image')
    """

    __slots__ = ()

    def _split(self) -> tuple[str, str]:
        stem = _SUFFIXES.sub("", self)
        return stem, self[len(stem) :]

    @property
    def base(self) -> str:
        """The codec's name: without suffixes, or the arguments that early releases gave it."""
        return self._split()[0].partition("(")[0]

    @property
    def is_sequence(self) -> bool:
        """Whether each item is a record of its own. A `T[]?` is not: it is one record."""
        return self.endswith(SEQUENCE)

    @property
    def item(self) -> Self:
        """The type of one record. Granular reads `T[][]` as `T[]`."""
        return type(self)(self.removesuffix(SEQUENCE)).item if self.is_sequence else self

    @property
    def media(self) -> str | None:
        """`"image"`, `"audio"` or `"video"` if the base type stores such files, or else None."""
        return _MEDIA.get(self.base)

    def with_base(self, base: str) -> Self:
        """Return another base type with the same suffixes."""
        return type(self)(base + self._split()[1])

    def without(self, *suffixes: str) -> Self:
        """Return the type without these suffixes, wherever they stand."""
        stem, ending = self._split()
        kept = [suffix for suffix in _SUFFIX.findall(ending) if suffix not in suffixes]
        return type(self)("".join([stem, *kept]))
