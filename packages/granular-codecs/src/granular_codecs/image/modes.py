"""Convert pixels to a mode, and find the mode that holds all of a corpus's files."""

from typing import Any

import numpy as np

from granular_codecs.image import jpeg
from granular_codecs.image.decoding import decode_any, decode_mask
from granular_codecs.image.pixels import Pixels

_LAYOUTS = "L", "LA", "RGB", "RGBA"  # By their number of channels.
MODES = (*_LAYOUTS, *(f"{layout};16" for layout in _LAYOUTS))
NUMBER_MODES = "L", "I", "panoptic"  # Those in which a mask has one number for each pixel.
MASK_MODES = (*NUMBER_MODES, "RGB", "RGBA")
_PNG_MODES = {b"\x08\x00": "L", b"\x08\x02": "RGB"}  # By depth and colour type.
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # Pillow's weights, in 65,536ths.


def _channels(pixels: Pixels) -> int:
    return pixels.shape[2] if pixels.ndim == 3 else 1


def convert(pixels: Pixels, mode: str) -> Pixels:
    """Return pixels in one of `MODES`. White stays white, and alpha is dropped or made opaque."""
    from PIL import Image

    layout, _, deep = mode.partition(";")
    dtype = np.dtype(np.uint16 if deep else np.uint8)
    if pixels.dtype == np.bool_:
        pixels = pixels.astype(dtype) * dtype.type(0xFFFF if deep else 0xFF)
    elif pixels.dtype.kind != "u":
        raise ValueError(
            f"The image holds {pixels.dtype}, which has no fixed value for white. Read it without "
            f"mode={mode!r}, and scale it in a Transform."
        )
    elif pixels.itemsize < dtype.itemsize:
        pixels = pixels.astype(dtype) * np.uint16(257)
    elif pixels.itemsize > dtype.itemsize:
        pixels = ((pixels.astype(np.uint32) + 128) // 257).astype(dtype)
    own = _LAYOUTS[_channels(pixels) - 1]
    if own == layout:
        return pixels
    if not deep:
        return np.array(Image.fromarray(pixels).convert(layout))
    pixels = np.atleast_3d(pixels)  # Pillow has no mode for several channels of 16 bits.
    colour = pixels[..., :3] if "RGB" in own else pixels[..., :1]
    if "RGB" in own and "RGB" not in layout:
        colour = (colour @ _LUMA + 0x8000 >> 16)[..., None]
    out = np.empty((*pixels.shape[:2], len(layout)), dtype)
    out[..., : len(layout.rstrip("A"))] = colour
    if "A" in layout:
        out[..., -1] = pixels[..., -1] if "A" in own else 0xFFFF
    return out[..., 0] if layout == "L" else out


def _is_opaque(pixels: Pixels) -> bool:
    return _channels(pixels) % 2 == 1 or pixels[..., -1].min() == np.iinfo(pixels.dtype).max


def _is_grey(pixels: Pixels) -> bool:
    """Tell whether the first channel holds all that there is."""
    equal = _channels(pixels) < 3 or bool((pixels[..., 1:3] == pixels[..., :1]).all())
    return equal and _is_opaque(pixels)


def to_numbers(pixels: Pixels, mode: str) -> Pixels:
    """Return a mask in one of `NUMBER_MODES`, or refuse it if two classes would become one."""
    if mode == "panoptic":
        if pixels.dtype != np.uint8 or _channels(pixels) < 3:
            raise ValueError("The mode 'panoptic' is for 8-bit RGB masks. Use mode='I'.")
        return pixels[..., :3] @ np.array([1, 1 << 8, 1 << 16], np.int32)
    if not _is_grey(pixels):
        raise ValueError(
            f"The mask holds colours, which mode={mode!r} cannot keep apart. Read it with "
            "mode='RGB', or with mode='panoptic' for a number for each colour."
        )
    pixels = np.atleast_3d(pixels)[..., 0]
    numbers = np.ascontiguousarray(pixels, np.uint8 if mode == "L" else np.int32)
    if numbers.dtype != pixels.dtype and not np.array_equal(numbers, pixels):
        raise ValueError(f"The mask has numbers that mode={mode!r} cannot hold. Try another mode.")
    return numbers


def _mode_of(pixels: Pixels) -> str:
    if pixels.dtype.kind != "u":
        return {"b": "1", "i": "I", "f": "F"}[pixels.dtype.kind]
    return _LAYOUTS[_channels(pixels) - 1] + ";16" * (pixels.itemsize == 2)


def image_options(file: bytes) -> dict[str, Any]:
    """Return the mode that a file reads in, and note an alpha channel that holds nothing."""
    # The commonest files are told from a few bytes, as an import asks this of every file.
    if file.startswith(jpeg.START) and (channels := jpeg.channels(file)):
        return {"mode": "L" if channels == 1 else "RGB"}
    if file[12:16] == b"IHDR" and file[24:26] in _PNG_MODES:
        return {"mode": _PNG_MODES[file[24:26]]}
    pixels = decode_any(file)
    mode = _mode_of(pixels)
    return {"mode": mode} | ({"opaque": True} if "A" in mode and _is_opaque(pixels) else {})


def common_image_options(files: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the narrowest mode that holds all of these, if there is one."""
    modes = {file["mode"] for file in files}
    if modes & {"I", "F"}:
        return {}
    colour = "RGB" if any("RGB" in mode for mode in modes) else "L"
    alpha = any("A" in file["mode"] and not file.get("opaque") for file in files)
    return {"mode": colour + "A" * alpha + ";16" * any(";16" in mode for mode in modes)}


def mask_options(file: bytes) -> dict[str, Any]:
    """Return the mode that a mask reads in, and note one whose channels all say the same."""
    pixels = decode_mask(file)
    found: dict[str, Any] = {"mode": _mode_of(pixels)}
    if pixels.ndim == 3:
        found |= {"grey": _is_grey(pixels), "opaque": bool(_is_opaque(pixels))}
    return found


def common_mask_options(files: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a mode of numbers if no mask has colours, and otherwise one of colours."""
    modes = {file["mode"] for file in files}
    if "F" in modes:
        return {}
    if all(file.get("grey", file["mode"] not in _LAYOUTS[1:]) for file in files):
        return {"mode": "I" if any(mode == "I" or ";16" in mode for mode in modes) else "L"}
    common = common_image_options(files)
    return common if common.get("mode") in ("RGB", "RGBA") else {}
