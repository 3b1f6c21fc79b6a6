import importlib.util

import numpy as np
import pytest

from granular import formats
from granular.codecs import decoders, encoders


@pytest.mark.parametrize("name", ["int", "array", "tree"])
def test_the_pairs_are_the_installed_codecs_own(name):
    assert getattr(formats, f"encode_{name}") is encoders[name]
    assert getattr(formats, f"decode_{name}") is decoders[name]


@pytest.mark.parametrize(
    ("value", "options", "record"),
    [
        (255, {"signed": False}, "ff"),
        (256, {"signed": False}, "0001"),
        (0, {"signed": False}, "00"),
        (258, {"endian": "big"}, "0102"),
        (-2, {"size": 3}, "feffff"),
        (np.uint8(1), {"size": 2, "signed": False, "endian": "big"}, "0001"),
    ],
)
def test_int_options(value, options, record):
    assert formats.encode_int(value, **options).hex() == record
    assert formats.decode_int(bytes.fromhex(record), **options) == value


def test_int_options_are_enforced():
    with pytest.raises(OverflowError, match="128 does not fit in 1 signed byte"):
        formats.encode_int(128, 1)
    with pytest.raises(OverflowError, match="unsigned"):
        formats.encode_int(-1, signed=False)
    with pytest.raises(ValueError, match="has 2 bytes, but this one has 1"):
        formats.decode_int(b"a", 2)


def test_images_need_their_package():
    image = np.arange(6, dtype=np.uint8).reshape(2, 3)
    if importlib.util.find_spec("granular_codecs"):
        assert (formats.decode_image(formats.encode_image(image, format="png")) == image).all()
        return
    with pytest.raises(KeyError, match="Install the package granular-codecs"):
        formats.encode_image(image)
    with pytest.raises(KeyError, match="Install the package granular-codecs"):
        formats.decode_image(b"")


def test_other_image_formats_are_refused():
    with pytest.raises(ValueError, match="Use 'jpg', 'png' or 'webp'"):
        formats.encode_image(np.zeros((2, 2), np.uint8), format="array")


def test_other_video_formats_are_refused():
    frames = np.zeros((1, 2, 2, 3), np.uint8)
    with pytest.raises(ValueError, match="Use 'mp4' or 'webm'"):
        formats.encode_video(frames, 20, "avi", "h264")
    with pytest.raises(ValueError, match="must be 'vp9'"):
        formats.encode_video(frames, 20, "webm", "h264")
