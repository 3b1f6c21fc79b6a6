import io
import json
import multiprocessing
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

import granular
from granular import formats
from granular.codecs import ByteRange, decoders, encoders, find_decoder, find_encoder
from granular.testing import check_codec

SAMPLES = Path(__file__).resolve().parents[3].parent / "shared" / "data" / "upstream"
decode = decoders["mp4"]
both = pytest.mark.parametrize("name", ["mp4", "webm"])


def part(file, index):
    codec, content = find_decoder("mp4", decoders), ByteRange.held(file)
    return codec.decode_slice(content, codec.measure(content), index)


def clip(frames=6, height=16, width=24):
    """Smooth, and different along every axis."""
    t, y, x = np.ogrid[:frames, :height, :width]
    channels = np.broadcast_arrays(40 + 12 * t, 50 + 4 * y, 200 - 3 * x)
    return np.stack(channels, -1).astype(np.uint8)


def close(wanted, found):
    same_form = (found.shape, found.dtype) == (wanted.shape, np.uint8)
    return same_form and np.abs(found.astype(int) - wanted).mean() < 5


def foreign(frames, container="mp4", codec="libx264", setup=None, first=0, path=None, **options):
    """A file from another writer than ours."""
    file = io.BytesIO()
    with av.open(str(path) if path else file, "w", container, options) as output:
        stream = output.add_stream(codec, 20)
        stream.height, stream.width = frames.shape[1:3]
        if setup:
            setup(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = first + number, Fraction(1, 20)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path.read_bytes() if path else file.getvalue()


def pyav(file):
    with av.open(io.BytesIO(file)) as container:
        # The converter that `to_ndarray` shares keeps threads, which would hang a later fork.
        convert = av.video.reformatter.VideoReformatter().reformat
        frames = container.decode(video=0)
        return np.stack([convert(frame, format="rgb24").to_ndarray() for frame in frames])


def describe(file):
    with av.open(io.BytesIO(file)) as container:
        stream = container.streams.video[0]
        return stream.codec_context.name, stream.average_rate


@both
def test_the_codec_keeps_the_rules(name):
    check_codec(name, [clip(), clip(1, 5, 7)], equal=close)


@both
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 2), (3, 15, 16), (3, 16, 15), (9, 17, 33)])
def test_any_size_reads_back_and_zeros_are_exact(name, shape):
    file = encoders[name](clip(*shape))
    frames = decode(file)
    assert close(clip(*shape), frames) and close(frames, pyav(file))
    assert type(frames) is np.ndarray and frames.flags.carray
    zeros = np.zeros((*shape, 3), np.uint8)
    np.testing.assert_array_equal(decode(encoders[name](zeros)), zeros, strict=True)


@both
def test_equal_frames_give_equal_bytes(name):
    frames = clip()[::-1]
    assert encoders[name](frames) == encoders[name](list(frames.copy()))


@both
def test_options_change_the_file(name):
    def encode(**options):
        return find_encoder(name, encoders, options).encode(frames)

    frames = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    assert len(encode(crf=5)) > len(encode()) > len(encode(crf=50))
    with av.open(io.BytesIO(encoders[name](clip(4), gop=2))) as container:
        assert [frame.key_frame for frame in container.decode()] == [True, False] * 2
    assert describe(encode(fps=12.5))[1] == 12.5
    assert len(decode(encode(fps=1000))) == len(decode(encode(fps=0.01))) == 4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mp4", {"fps": 0}),
        ("mp4", {"fps": float("nan")}),
        ("mp4", {"crf": 52}),
        ("mp4", {"gop": 0}),
        ("mp4", {"codec": "gif"}),
        ("mp4", {"codec": "mpeg4", "crf": 3}),
        ("webm", {"crf": 64}),
        ("webm", {"codec": "h264"}),
    ],
)
def test_bad_options_are_refused_ahead(name, options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        find_encoder(name, encoders, options)


@pytest.mark.parametrize(
    ("arguments", "keywords", "start", "codec", "fps"),
    [
        ((), {}, b"ftyp", "h264", 20),
        ((10, "webm", "vp9"), {}, b"\x1aE\xdf\xa3", "vp9", 10),
        ((), {"format": "mp4", "codec": "mpeg4"}, b"ftyp", "mpeg4", 20),
        ((10, "vp9"), {}, b"ftyp", "vp9", 10),
        ((), {"codec": "libx264", "fps": 5}, b"ftyp", "h264", 5),
    ],
)
def test_both_eras_signatures(arguments, keywords, start, codec, fps):
    frames = clip(4, 15, 17)
    file = formats.encode_video(frames, *arguments, **keywords)
    assert start in file[:8] and describe(file) == (codec, fps)
    assert close(frames, formats.decode_video(file, "ignored"))


@pytest.mark.parametrize(
    "release", ["0.6.0", "0.7.0", "0.8.1", "0.16.4", "0.19.0", "0.21.0", "0.22.0", "0.24.2"]
)
def test_upstreams_clips(release, tmp_path):
    if not (SAMPLES / release).is_dir():
        pytest.skip("Upstream's sample files are not here.")
    expected = json.loads((SAMPLES / release / "expected.json").read_bytes())["datasets"]["video"]
    keys = [key for key in expected["spec"] if key.startswith("clip")]
    assert keys and expected["datapoints"]
    with granular.DatasetReader(shutil.copytree(SAMPLES / release / "video", tmp_path / "v")) as r:
        for number, datapoint in enumerate(expected["datapoints"]):
            for key, frames in r[number, keys].items():
                assert list(frames.shape) == datapoint[key]["shape"]
                assert abs(frames.mean() - datapoint[key]["$lossy"]) <= 3


@pytest.mark.parametrize(
    ("name", "codec"),
    [("mp4", "libx264"), ("mp4", "libx265"), ("webm", "libvpx"), ("webm", "libsvtav1")],
)
def test_files_are_kept_as_they_are(name, codec):
    file = foreign(clip(4, 64, 64), name, codec)
    assert encoders[name](bytearray(file)) == file
    np.testing.assert_array_equal(decode(file), pyav(file))
    with pytest.raises(ValueError, match="only if they are"):
        encoders["webm" if name == "mp4" else "mp4"](file)


def test_a_tag_that_is_not_utf8_does_no_harm():
    file = foreign(clip(), setup=lambda stream: stream.metadata.update(handler_name="cafe"))
    assert file.count(b"cafe") == 1
    np.testing.assert_array_equal(decode(file.replace(b"cafe", b"caf\xe9")), pyav(file))


def test_frames_that_an_edit_list_hides_are_left_out():
    file = foreign(clip(10), first=-3)
    frames = decode(file)
    assert close(clip(10)[3:], frames)
    for index in np.s_[5:, 6:9, 8:, -2:]:
        np.testing.assert_array_equal(part(file, index), frames[index], strict=True)
    with pytest.raises(IndexError, match="size 7"):
        part(file, (7,))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirror", [False, True])
def test_frames_come_upright(degrees, mirror):
    file = foreign(clip(2), setup=lambda s: s.set_display_rotation(degrees, hflip=mirror))
    turned = np.rot90(pyav(file), degrees // 90, (1, 2))
    np.testing.assert_array_equal(decode(file), turned[:, :, ::-1] if mirror else turned)


def test_a_files_colour_matrix_is_followed():
    def tag(stream):
        stream.codec_context.colorspace = 1  # BT.709, on samples made for BT.601.

    green = np.full((1, 16, 16, 3), (30, 200, 30), np.uint8)
    assert close(green, decode(foreign(green)))
    assert not close(green, decode(foreign(green, setup=tag)))


def test_a_cut_file_is_never_a_shorter_clip(tmp_path):
    streamable = foreign(clip(), path=tmp_path / "a.mp4", movflags="faststart")
    for file in (encoders["mp4"](clip()), encoders["webm"](clip()), streamable):
        for size in range(len(file)):
            with pytest.raises(ValueError, match="damaged"):
                decode(file[:size])
            with pytest.raises(ValueError, match="damaged"):
                part(file[:size], slice(1))
    at = streamable.index(b"mdat")
    open_ended = streamable[: at - 4] + bytes(4) + streamable[at:]
    assert close(clip(), decode(open_ended))
    for size in range(at, len(open_ended)):
        with pytest.raises(ValueError, match="damaged"):
            decode(open_ended[:size])
        with pytest.raises(ValueError, match="damaged"):
            part(open_ended[:size], slice(1))
    with pytest.raises(ValueError, match="cut short"):
        encoders["mp4"](streamable[:-1])


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("other.mp4").write_bytes(encoders["mp4"](clip()))
    playlist = b"ffconcat version 1.0\nfile other.mp4\n"
    assert close(clip(), pyav(playlist))
    for record in (playlist, b"\0\0\0\x08ftyp\n" + playlist, b"\x1aE\xdf\xa3\x80\n" + playlist):
        with pytest.raises(ValueError, match="Not a readable MP4"):
            decode(record)


def test_other_codecs_are_not_run():
    with pytest.raises(ValueError, match="Cannot read video in mpeg2video"):
        decode(foreign(clip(), codec="mpeg2video"))


@both
def test_the_pixel_limit_counts_every_frame(name, monkeypatch):
    file = encoders[name](clip())
    monkeypatch.setenv("GRANULAR_MAX_PIXELS", str(6 * 16 * 24))
    assert close(clip(), decode(file))
    granular.limits.pixels -= 1
    with pytest.raises(granular.LimitError, match=r"limits\.pixels"):
        decode(file)
    granular.limits.pixels = 16 * 24 - 1
    for function, value in [(decode, file), (encoders[name], file), (encoders[name], clip())]:
        with pytest.raises(granular.LimitError, match=r"limits\.pixels"):
            function(value)


@both
def test_one_frame_past_the_limit_is_named_as_that(name, monkeypatch):
    file = encoders[name](np.zeros((1, 1100, 1100, 3), np.uint8))
    monkeypatch.setenv("GRANULAR_MAX_PIXELS", "100")
    with pytest.raises(granular.LimitError, match=r"limits\.pixels"):
        decode(file)


@pytest.mark.parametrize(
    "value", [clip()[0], clip()[..., 0], clip()[:0], clip() / 255, np.zeros((1, 4, 4, 4), "u1"), []]
)
def test_what_would_not_read_back_is_refused(value):
    with pytest.raises(ValueError, match=r"\(T, H, W, 3\)"):
        encoders["mp4"](value)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_decodes_too():
    file = encoders["mp4"](clip(2, 40, 40))
    frames = decode(file)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(decode, [file]).get(30), frames)
