"""The types `image`, `audio` and `video`."""

import io

import av
import numpy as np
import pytest
import soundfile
from PIL import Image

import granular
from granular import decoders, encoders
from granular.testing import check_codec

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
TONE = (np.sin(np.arange(16000) / 9) / 2).astype(np.float32)
FRAMES = np.broadcast_to(np.arange(40, 160, 20, np.uint8)[:, None, None, None], (6, 16, 32, 3))


def picture(format, pixels=RGB, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def sound(format, subtype=None, samples=TONE):
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, subtype, format=format)
    return file.getvalue()


def muxed(container, codec, samples=TONE, rate=16000, **options):
    file = io.BytesIO()
    with av.open(file, "w", container, options) as output:
        stream = output.add_stream(codec, rate, layout="mono")
        if codec == "libmp3lame":
            stream.codec_context.qscale = 2  # A varying bit rate.
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def movie(container, codec, layout="yuv420p"):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 25, height=16, width=32, pix_fmt=layout)
        for pixels in FRAMES:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.copy())))
        output.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_an_image_file_is_kept_and_gives_pillows_pixels(format):
    file = picture(format)
    assert encoders["image"](file) == file
    assert np.array_equal(decoders["image"](file), Image.open(io.BytesIO(file)).convert("RGB"))
    with pytest.raises(ValueError, match="damaged"):
        encoders["image"](file[: len(file) - 30])


def test_mixed_formats_decode_as_one_batch(tmp_path):
    with granular.DatasetWriter(tmp_path, {"a": "image"}) as writer:
        writer.extend({"a": a} for a in [RGB, picture("BMP"), picture("TIFF"), picture("JPEG")])
    batch = granular.open(tmp_path).take(range(4))["a"]
    assert batch.shape == (4, 6, 9, 3) and (batch[:3] == RGB).all()
    check_codec("image", [RGB, RGB[..., 0].astype(np.uint16) * 257])


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiff_is_turned_upright_once(compression):
    file = picture("TIFF", tiffinfo={274: 6}, compression=compression)
    assert np.array_equal(decoders["image"](file), np.rot90(RGB, -1))


@pytest.mark.parametrize(
    ("format", "dtype"), [("TIFF", ">u2"), ("TIFF", "i4"), ("TIFF", "f4"), ("PPM", "u2")]
)
def test_deep_grey_keeps_its_values(format, dtype):
    pixels = (RGB[..., 0].astype(int) * 200).astype(dtype)
    found = decoders["image"](picture(format, pixels))
    assert found.dtype == pixels.dtype.newbyteorder("=") and (found == pixels).all()


def test_images_that_would_change_or_run_a_program_are_refused(monkeypatch):
    for file in b"P6 1 1 65535\n123456", picture("TIFF", RGB[..., 0], tiffinfo={339: 2}):
        with pytest.raises(ValueError, match="would change"):
            encoders["image"](file)
    with pytest.raises(ValueError, match="starts with b'%!PS"):
        decoders["image"](picture("EPS"))
    file = picture("BMP")
    monkeypatch.setenv("GRANULAR_MAX_PIXELS", "50")
    with pytest.raises(granular.LimitError):
        decoders["image"](file)


@pytest.mark.parametrize(
    ("format", "subtype", "dtype"),
    [
        ("WAV", "PCM_16", "int16"),
        ("FLAC", "PCM_24", "int32"),
        ("AIFF", "PCM_16", "int16"),
        ("OGG", "VORBIS", "float32"),
        ("OGG", "OPUS", "float32"),
        ("MP3", None, "float32"),
    ],
)
def test_an_audio_file_is_kept_and_gives_libsndfiles_samples(format, subtype, dtype):
    file = sound(format, subtype, np.stack([TONE, -TONE / 2], 1))
    assert encoders["audio"](file) == file
    wanted, rate = soundfile.read(io.BytesIO(file), dtype=dtype)
    for start in b"", b"ID3\4\0\0\0\0\1\0" + bytes(128):
        found = decoders["audio"](start + file)
        assert found["rate"] == rate and found["samples"].dtype == dtype
        np.testing.assert_allclose(found["samples"], wanted, atol=1e-4)
    with pytest.raises(ValueError, match="damaged"):
        encoders["audio"](file[: len(file) * 3 // 4])


@pytest.mark.parametrize(("container", "codec"), [("ipod", "aac"), ("webm", "libopus")])
def test_sound_in_a_video_container(container, codec):
    found = decoders["audio"](muxed(container, codec, rate=48000))
    assert found["rate"] == 48000 and 0 <= len(found["samples"]) - len(TONE) < 1024
    assert np.abs(found["samples"][: len(TONE)] - TONE).mean() < 0.05


def test_an_mp3_that_states_no_length_is_read_to_its_end():
    noise = np.random.default_rng(0).uniform(-1, 1, 4000).astype(np.float32)
    file = muxed("mp3", "libmp3lame", np.append(noise, TONE * 0), write_xing="0")
    assert len(decoders["audio"](file)["samples"]) >= 20000


def test_audio_limits_and_refusals(monkeypatch):
    check_codec("audio", [{"samples": TONE[:50], "rate": 8000}])
    with pytest.raises(ValueError, match="several streams"):
        encoders["audio"](sound("OGG") * 2)
    with pytest.raises(ValueError, match="no sound"):
        encoders["audio"](movie("mp4", "mpeg4"))
    monkeypatch.setenv("GRANULAR_MAX_DECODED_BYTES", "9000")
    with pytest.raises(granular.LimitError):
        decoders["audio"](sound("MP3"))


@pytest.mark.parametrize(
    "form",
    [
        ("mp4", "libx264"),
        ("mov", "prores", "yuv422p10le"),
        ("matroska", "ffv1"),
        ("matroska", "mpeg2video"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("avi", "msmpeg4"),
        ("avi", "mjpeg", "yuvj420p"),
    ],
)
def test_a_video_file_is_kept(form, tmp_path):
    file = movie(*form)
    with granular.DatasetWriter(tmp_path, {"a": "video"}) as writer:
        writer.append({"a": file})
        with pytest.raises(ValueError, match="damaged"):
            writer.append({"a": file[:-40]})
    assert granular.DatasetReader(tmp_path, None)[0] == {"a": file}
    reader = granular.open(tmp_path)
    np.testing.assert_allclose(reader[0]["a"], FRAMES, atol=4)
    assert np.array_equal(reader[0, {"a": slice(2, 4)}]["a"], reader[0]["a"][2:4])


def test_frames_become_an_mp4_and_playlists_are_refused():
    assert encoders["video"](FRAMES, fps=5) == encoders["mp4"](FRAMES, fps=5)
    for name in "video", "audio":
        with pytest.raises(ValueError, match="starts with b'ffconcat"):
            decoders[name](b"ffconcat version 1.0\nfile other.mp4\n")
