import io
import pickle
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from bagfile import LimitError, Records, limits
from granular import formats
from granular.codecs import decoders, encoders, find_decoder, find_encoder
from granular.ragged import Ragged
from granular.testing import check_codec

decode = decoders["jpg"]


def noise(*shape, dtype="u1", seed=0):
    top = 2 if dtype == "?" else np.iinfo(dtype).max + 1
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def save(image, format, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, format, **options
    )
    return file.getvalue()


def pillow(file):
    return Image.open(io.BytesIO(file))


def many(files):
    return find_decoder("jpg", decoders).decode_many(Records.of(files))


def check(file, expected):
    """The file decodes to these pixels, alone and in a batch."""
    expected = np.asarray(expected)
    for pixels in (decode(file), many([file, file])[1]):
        assert type(pixels) is np.ndarray
        assert pixels.flags.writeable and pixels.flags.c_contiguous
        np.testing.assert_array_equal(pixels, expected, strict=True)


@pytest.mark.parametrize("name", ["jpg", "png", "webp"])
def test_found_through_the_entry_point(name):
    codec = find_decoder(name, decoders)
    assert codec.name == name and codec.installed and codec.releases_gil
    assert pickle.loads(pickle.dumps(codec)).decode is codec.decode


@pytest.mark.parametrize("shape", [(1, 1), (9, 17), (1, 1, 3), (2, 3, 3), (33, 18, 3)])
@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}],
)
def test_jpegs_decode_to_pillows_pixels(shape, options):
    file = save(noise(*shape), "JPEG", **options)
    check(file, pillow(file))


@pytest.mark.parametrize("subsampling", ["444", "422", "420", "440", "411", "Gray"])
def test_every_subsampling_decodes_to_pillows_pixels(subsampling):
    for shape in [(2, 2, 3), (35, 41, 3)]:
        file = simplejpeg.encode_jpeg(noise(*shape), colorsubsampling=subsampling)
        check(file, pillow(file))


def test_a_jpeg_with_stray_bytes_decodes_to_pillows_pixels():
    file = save(noise(16, 16, 3), "JPEG")
    for marker in (b"\xff\xdb", b"\xff\xd9"):
        flawed = file.replace(marker, b"stray bytes here" + marker, 1)
        check(flawed, pillow(flawed))


@pytest.mark.parametrize(("name", "format"), [("jpg", "JPEG"), ("png", "PNG")])
def test_files_are_those_of_pillows_defaults(name, format):
    image = noise(8, 12, 3)
    assert encoders[name](image) == save(image, format)
    assert encoders[name](image[::-1].swapaxes(0, 1)) == save(image[::-1].swapaxes(0, 1), format)


def test_quality_is_honoured():
    image = noise(32, 32)
    files = [formats.encode_image(image, quality) for quality in (5, 50, 100)]
    errors = [np.abs(formats.decode_image(file).astype(int) - image).mean() for file in files]
    assert len(files[0]) < len(files[1]) < len(files[2])
    assert errors[0] > errors[1] > errors[2]
    assert formats.encode_image(image, format="JPEG") == files[2]
    for quality in (0, 101, 0.9):
        with pytest.raises(ValueError, match="from 1 to 100"):
            formats.encode_image(image, quality)


def test_encode_image_can_stand_in_for_the_codec_that_it_calls(monkeypatch):
    monkeypatch.setitem(encoders, "jpg", formats.encode_image)
    assert encoders["jpg"](noise(8, 8)) == save(noise(8, 8), "JPEG", quality=100)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (5, 7, 2), (1, 1, 3), (5, 7, 3), (5, 7, 4)])
def test_png_is_lossless(shape, dtype):
    image = noise(*shape, dtype=dtype)
    for view in (image, image.swapaxes(0, 1)):
        check(encoders["png"](view), view.astype(dtype[-2:]))


def test_bool_png():
    mask = noise(5, 11, dtype="?")
    file = encoders["png"](mask)
    check(file, mask)
    assert decode(file).tobytes() == mask.tobytes()


def test_pillow_reads_the_high_bytes_of_a_16_bit_colour_png():
    image = noise(5, 7, 3, dtype="u2")
    np.testing.assert_array_equal(pillow(encoders["png"](image)), image >> 8)


def png(width, height, depth, colour_type, lines):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def test_a_16_bit_colour_png_from_another_writer():
    file = png(2, 1, 16, 2, bytes.fromhex("01 010203040506 101010101010"))  # Filter 1: Sub.
    check(file, np.array([[[0x0102, 0x0304, 0x0506], [0x1112, 0x1314, 0x1516]]], np.uint16))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_images_come_upright_however_they_were_passed(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = save(noise(8, 16, 3), format, exif=exif)
    expected = ImageOps.exif_transpose(pillow(file))
    check(file, expected)
    check(encoders["png"](pillow(file)), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0\1"])
def test_unreadable_exif_leaves_an_image_as_it_is_stored(format, exif):
    file = save(noise(8, 16, 3), format, exif=exif)
    check(file, pillow(file))


def test_palettes_become_rgb_or_rgba():
    image = Image.fromarray(noise(6, 5, 3)).quantize(4)
    for options, mode in [({}, "RGB"), ({"transparency": 1}, "RGBA")]:
        file = save(image, "PNG", **options)
        check(file, pillow(file).convert(mode))
        check(encoders["png"](pillow(file)), pillow(file).convert(mode))


def test_cmyk_becomes_rgb():
    file = save(Image.fromarray(noise(8, 8, 3)).convert("CMYK"), "JPEG")
    check(encoders["jpg"](file), pillow(file).convert("RGB"))
    check(encoders["png"](pillow(file)), pillow(file).convert("RGB"))


@pytest.mark.parametrize(("name", "format"), [("jpg", "JPEG"), ("png", "PNG"), ("webp", "WEBP")])
def test_encoded_files_are_kept_if_they_are_sound(name, format):
    file = save(noise(32, 32, 3), format, optimize=True)
    for kind in (bytes, bytearray, memoryview):
        record = encoders[name](kind(file))
        assert type(record) is bytes and record == file
    with pytest.raises(ValueError, match=f"only if they are a {name} file"):
        encoders[name](save(noise(4, 4), "BMP"))
    with pytest.raises(ValueError, match="damaged"):
        encoders[name](file[: len(file) * 3 // 4])


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("jpg", noise(4, 4, 4)),
        ("jpg", noise(4, 4, 1)),
        ("jpg", noise(4, 4, dtype="u2")),
        ("jpg", noise(4, 4, dtype="?")),
        ("jpg", noise(1, 65501)),
        ("jpg", Image.new("RGBA", (4, 4))),
        ("webp", noise(4, 4)),
        ("webp", noise(4, 4, 3, dtype="u2")),
        ("webp", noise(1, 16384, 3)),
        ("png", noise(4, 4, 1)),
        ("png", noise(3, 8, 8)),
        ("png", noise(4, 4, dtype="i4")),
        ("png", np.zeros((4, 4), "f4")),
        ("png", Image.new("F", (4, 4))),
        ("png", noise(4)),
        ("png", noise(0, 4)),
    ],
)
def test_what_would_not_read_back_is_refused(name, image):
    with pytest.raises(ValueError, match=r"but got .*'array'"):
        encoders[name](image)


@pytest.mark.parametrize("value", ["cat.jpg", [[0]], np.ma.array(noise(2, 2))])
def test_other_kinds_of_value_are_refused(value):
    with pytest.raises(TypeError, match="An image is"):
        encoders["png"](value)


def test_cpu_tensors():
    torch = pytest.importorskip("torch")
    image = noise(3, 4, 5)
    check(encoders["png"](torch.from_numpy(image).permute(1, 2, 0)), image.transpose(1, 2, 0))


@pytest.mark.parametrize("name", ["jpg", "png"])
@pytest.mark.parametrize(
    ("shapes", "kind"),
    [
        ([(8, 9, 3)] * 3, np.ndarray),
        ([(8, 9)] * 3, np.ndarray),
        ([(8, 9, 3), (9, 8, 3), (1, 20, 3)], Ragged),
        ([(8, 9), (3, 3)], Ragged),
        ([(8, 9, 3), (8, 9)], list),
    ],
)
def test_batches_equal_single_images(name, shapes, kind):
    files = [encoders[name](noise(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    batch = many(files)
    assert type(batch) is kind
    for pixels, file in zip(batch, files, strict=True):
        np.testing.assert_array_equal(pixels, np.asarray(pillow(file)), strict=True)


def test_threads_decode_the_same_pixels():
    files = [encoders["jpg"](noise(40, 40, 3, seed=seed)) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for batch in pool.map(many, [files] * 16):
            np.testing.assert_array_equal(batch, [np.asarray(pillow(file)) for file in files])


@pytest.mark.parametrize("name", ["jpg", "png", "webp"])
def test_a_cut_file_gives_its_pixels_or_an_error(name):
    file = encoders[name](noise(16, 16, 3))
    refused = 0
    for size in range(len(file)):
        try:
            pixels = decode(file[:size])
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
        else:
            np.testing.assert_array_equal(pixels, decode(file))
    assert refused > len(file) - 30
    with pytest.raises(ValueError, match="damaged"):
        many([file, file[:-40]])


def test_huge_claimed_sizes_are_refused():
    jpg, webp = encoders["jpg"](noise(8, 8, 3)), encoders["webp"](noise(8, 8, 4))
    at = jpg.index(b"\xff\xc0") + 5
    for bomb in (
        jpg[:at] + b"\xf0\0\xf0\0" + jpg[at + 4 :],
        png(2**16, 2**16, 8, 2, b""),
        webp[:24] + b"\0\xf0\0" * 2 + webp[30:],
    ):
        for read in (decode, lambda file: many([file])):
            with pytest.raises(LimitError, match=r"limits\.pixels"):
                read(bomb)


@pytest.mark.parametrize("name", ["jpg", "png", "webp"])
def test_the_pixel_limit_is_adjustable_and_holds_on_writing(name, monkeypatch):
    monkeypatch.setenv("GRANULAR_MAX_PIXELS", "64")
    file = encoders[name](noise(8, 8, 3))
    check(file, pillow(file))
    limits.pixels = 63
    for function, value in [(decode, file), (encoders[name], noise(8, 8, 3))]:
        with pytest.raises(LimitError, match=r"limits\.pixels"):
            function(value)


def test_pillows_own_limit_holds_for_webp_alone(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    check(encoders["png"](noise(8, 8)), noise(8, 8))
    with pytest.raises(LimitError, match="MAX_IMAGE_PIXELS"):
        encoders["webp"](noise(8, 8, 3))


@pytest.mark.parametrize("alpha", [None, 0, 255])
def test_webp_keeps_alpha_even_if_it_is_opaque(alpha):
    image = noise(5, 7, 4)
    if alpha is not None:
        image[..., 3] = alpha
    check(encoders["webp"](image, lossless=True), image)
    file = encoders["webp"](image)
    check(file, pillow(file))
    np.testing.assert_array_equal(decode(file)[..., 3], image[..., 3])


def test_an_animated_webp_gives_its_first_frame():
    later = [Image.fromarray(noise(4, 4, 3, seed=1))]
    file = save(noise(4, 4, 3), "WEBP", lossless=True, save_all=True, append_images=later)
    np.testing.assert_array_equal(decode(file)[..., :3], noise(4, 4, 3))


@pytest.mark.parametrize(
    ("name", "dtype", "larger", "smaller"),
    [
        ("jpg", "u1", {"quality": 95}, {}),
        ("webp", "u1", {}, {"quality": 5}),
        ("png", "u1", {"level": 0}, {}),
        ("png", "u2", {"level": 0}, {}),
    ],
)
def test_options_change_the_size(name, dtype, larger, smaller):
    image = noise(32, 32, 3, dtype=dtype) & 0xC0
    big, small = (find_encoder(name, encoders, o).encode(image) for o in (larger, smaller))
    assert len(big) > len(small)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("jpg", {"quality": True}, "from 1 to 100"),
        ("png", {"quality": 5}, "Its options are: level"),
        ("webp", {"lossless": "no"}, "True or False"),
        ("webp", {"lossless": True, "quality": 5}, "has no quality"),
    ],
)
def test_bad_options_are_refused_ahead(name, options, message):
    with pytest.raises(ValueError, match=message):
        find_encoder(name, encoders, options)


def test_the_codecs_keep_the_rules():
    images = [noise(8, 8, 3), noise(1, 5, 3)]
    check_codec("png", [*images, noise(3, 3, 2, dtype="u2")])
    check_codec("webp", images, options={"lossless": True})
    for name in ("jpg", "webp"):
        flat = np.full((9, 9, 3), (200, 90, 10), np.uint8)
        check_codec(name, [flat, flat[:4]], equal=lambda a, b: np.allclose(a, b, atol=4))
