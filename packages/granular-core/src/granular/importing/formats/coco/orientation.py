"""Make a photo decode the way that it was annotated. Only some tools apply its EXIF orientation."""

import contextlib
import io
import struct

from granular.importing.importer import Option

ORIENTATION = Option(
    "orientation",
    "'apply' if photos were annotated as their EXIF orientation turns them, or else 'ignore'",
)
_TAG = 0x0112


def _turn_and_size(content: bytes) -> tuple[int, tuple[int, int]]:
    """Return the orientation and the stored width and height, or 0 for what cannot be read."""
    from PIL import Image

    with contextlib.suppress(Exception), Image.open(io.BytesIO(content)) as image:
        if image.format == "PNG" and b"eXIf" not in content and not image.info:
            return 1, image.size  # To look further, Pillow would decode it.
        turn = image.getexif().get(_TAG)
        return turn if isinstance(turn, int) and 2 <= turn <= 8 else 1, image.size
    return 0, (0, 0)


def as_annotated(
    content: bytes, size: tuple[object, object], has_shapes: bool, choice: str | None
) -> bytes:
    """Return an image's file, with its orientation reset if the annotations ignore that.

    Args:
        size: The width and height in the image's record.
        has_shapes: Whether it has boxes, outlines or points.
        choice: The user's `--orientation`, for when the size does not tell.
    """
    turn, stored = _turn_and_size(content)
    if turn < 2:
        return content
    if turn >= 5 and stored != stored[::-1] and size in (stored, stored[::-1]):
        choice = "ignore" if size == stored else "apply"
    if not choice and has_shapes:
        raise ValueError(
            f"it has the EXIF orientation {turn}, and its size does not tell whether it was turned "
            "when it was annotated. If so, pass --orientation apply, or else --orientation ignore"
        )
    if choice != "ignore":
        return content
    for order in "<>":
        old, new = (struct.pack(f"{order}HHIH", _TAG, 3, 1, value) for value in (turn, 1))
        if _turn_and_size(reset := content.replace(old, new, 1)) == (1, stored):
            return reset
    raise ValueError("it was annotated without its EXIF orientation. Remove that from the file")
