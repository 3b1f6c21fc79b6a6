"""Reading images with `mode`, `size` and `lazy`, against Pillow, and the type `mask`."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps

import granular
from bagfile import Records
from granular.codecs import ByteRange, find_decoder
from granular.testing import check_codec

NOISE = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
PHOTO = Image.fromarray(NOISE[..., :3]).resize((421, 303), Image.Resampling.BICUBIC)


def codec(name="image", **options):
    return pickle.loads(pickle.dumps(find_decoder(name, granular.decoders, options)))


def saved(image, format="PNG", orientation=1, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(
        file := io.BytesIO(), format, **options | ({"exif": exif} if orientation > 1 else {})
    )
    return file.getvalue()


def opened(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file)))


def error(ours, theirs):
    assert ours.shape == np.shape(theirs)
    return np.abs(ours.astype(float) - theirs).mean()


def with_palette(numbers):
    image = Image.fromarray(numbers)
    image.putpalette([value for at in range(256) for value in (at, 255 - at, 7)])
    return image


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_modes_are_those_of_pillow(mode):
    images = [Image.fromarray(NOISE).convert(own) for own in ("1", "L", "LA", "RGB", "RGBA")]
    files = [*map(saved, images), saved(with_palette(NOISE[..., 0]))]
    jpegs = [saved(images[3].convert(own), "JPEG") for own in ("L", "RGB", "CMYK")]
    for batch in files + jpegs, jpegs[:2]:
        expected = np.stack([opened(file).convert(mode) for file in batch])
        assert np.array_equal(codec(mode=mode).decode_many(Records.of(batch)), expected)
        deep = codec(mode=f"{mode};16").decode_many(Records.of(batch))
        assert deep.dtype == np.uint16
        assert np.abs(deep / 257 - expected).max() <= 0.51


def test_sixteen_bits_are_scaled_and_not_clipped():
    file = granular.encoders["png"](np.array([[0, 1000, 65535]], np.uint16))
    assert codec(mode="L").decode(file).tolist() == [[0, 4, 255]]
    with pytest.raises(ValueError, match="no fixed value for white"):
        codec(mode="L").decode(saved(Image.new("F", (2, 2)), "TIFF"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "own"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "L"), ("TIFF", "RGB")]
)
def test_size_and_crops_are_of_the_upright_image(format, own, orientation):
    file = saved(PHOTO.convert(own), format, orientation)
    whole = Image.fromarray(codec().decode(file))
    assert codec().measure(ByteRange.held(file)).length == whole.height
    for size in 30, 70, 303, (100, 50), 400:
        pixels = (sized := codec(size=size)).decode(file)
        header = sized.measure(ByteRange.held(file))
        assert (header.length, header.area) == (len(pixels), len(pixels) * pixels.shape[1])
        assert size in (min(pixels.shape[:2]), pixels.shape[:2])
        assert error(pixels, whole.resize(pixels.shape[1::-1], Image.Resampling.BILINEAR)) < 3
    lazy = codec(lazy=True).decode(file)
    assert (lazy.width, lazy.height) == whole.size
    assert np.array_equal(lazy, whole)
    assert np.array_equal(lazy.crop(11, 23, 90, 160), np.array(whole)[11:101, 23:183])
    expected = whole.resize((40, 20), Image.Resampling.BILINEAR, (23, 11, 183, 101))
    assert error(lazy.crop(11, 23, 90, 160, (20, 40)), expected) < 3


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}]
)
@pytest.mark.parametrize("factor", [1, 2, 4, 8])
def test_a_crop_equals_that_of_pillows_draft(options, factor):
    noise = np.random.default_rng(0).integers(0, 256, (403, 197, 3), np.uint8)
    file = saved(Image.fromarray(noise), "JPEG", **options)
    lazy, draft = codec(lazy=True).decode(file), Image.open(io.BytesIO(file))
    draft.draft(None, (197 // factor, 403 // factor))
    for top in range(0, 300, 23):
        box = np.array([16, top, 112, top + 96]) / factor
        side = 80 // factor
        expected = draft.resize((side, side), Image.Resampling.BILINEAR, tuple(box))
        assert np.abs(lazy.crop(top, 16, 96, 96, side).astype(int) - expected).max() <= 1


def test_a_cut_file_is_refused_even_for_a_crop():
    file = saved(PHOTO, "JPEG")
    with pytest.raises(ValueError, match="damaged"):
        codec(lazy=True).decode(file[: len(file) // 4]).crop(150, 0, 50, 50)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_hidden_colours_do_not_bleed(dtype):
    white = np.iinfo(dtype).max
    file = granular.encoders["png"](np.array([[[white, 0, 0, white], [0, white, 0, 0]]], dtype))
    pixels = codec(size=(1, 1)).decode(file)
    assert pixels.dtype == dtype
    assert pixels.tolist() == [[[white, 0, 0, white // 2 + 1]]]


@pytest.mark.parametrize(
    "options",
    [{"mode": "rgb"}, {"size": 0}, {"size": (1, 2, 3)}, {"size": 2.5}, {"size": 8, "lazy": True}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        codec(**options)


@pytest.mark.parametrize("box", [(-1, 0, 2, 2), (0, 0, 6, 2), (0, 6, 2, 2), (0.5, 0, 2, 2)])
def test_a_crop_must_lie_within_the_image(box):
    with pytest.raises(ValueError, match="height 5 and width 7"):
        codec(lazy=True).decode(saved(Image.fromarray(NOISE))).crop(*box)


def test_measuring_decodes_nothing(tmp_path):
    files = [saved(PHOTO)[:200], saved(PHOTO.crop((0, 0, 9, 4)), "JPEG", 6)[:-5]]
    with granular.DatasetWriter(tmp_path, {"image": "image"}, None) as writer:
        writer.extend({"image": file} for file in files)
    assert granular.open(tmp_path).lengths([0, 1], "image").tolist() == [303, 9]
    assert granular.open(tmp_path).lengths([0, 1], "image", area=True).tolist() == [303 * 421, 36]


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP", "TIFF"])
def test_a_mask_keeps_its_numbers(format):
    numbers = NOISE[..., 0]
    image = with_palette(numbers)
    file = saved(image, format, **{"optimize": False} if format == "GIF" else {})
    for value in file, image, numbers:
        assert np.array_equal(codec("mask").decode(granular.encoders["mask"](value)), numbers)
    assert np.array_equal(codec("mask", mode="RGB").decode(file), image.convert("RGB"))
    nearest = image.resize((3, 11), Image.Resampling.NEAREST)
    assert np.array_equal(codec("mask", size=(11, 3)).decode(file), nearest)


def test_no_mode_merges_a_masks_classes():
    check_codec("mask", [NOISE[..., 0], NOISE[..., 0] * np.uint16(200)])
    colours = granular.encoders["mask"](np.array([[[1, 2, 3]]], np.uint8))
    assert codec("mask", mode="panoptic").decode(colours).tolist() == [[0x030201]]
    for file in colours, granular.encoders["mask"](np.array([[300]], np.uint16)):
        with pytest.raises(ValueError, match="cannot"):
            codec("mask", mode="L").decode(file)
    with pytest.raises(ValueError, match="astype"):
        granular.encoders["mask"](np.zeros((2, 2), np.int64))
