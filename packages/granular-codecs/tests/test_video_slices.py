"""A slice of a video equals that of a whole decode, which equals what PyAV plays."""

import functools
import io
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest

import granular
from granular.codecs import ByteRange, decoders, encoders, find_decoder
from granular_codecs.video.decoding import Decoder

CODEC = find_decoder("video", decoders)
FRAMES = 50
OPEN_264 = {"x264-params": "open-gop=1:keyint=10:min-keyint=10:scenecut=0:b-adapt=0"}
X265 = "log-level=none:pools=none:frame-threads=1:keyint=10:b-adapt=0:bframes=3:"
# By name: the container, the encoder, and the other arguments of `make`.
KINDS = {
    "h264": ("mp4", "libx264", {}),
    "h264 without B-frames": ("mp4", "libx264", {"options": {"bf": "0"}}),
    "h264, open GOP": ("mp4", "libx264", {"options": OPEN_264}),
    "h264, variable rate": ("mp4", "libx264", {"uneven": True}),
    "h264, turned": ("mp4", "libx264", {"degrees": 90}),
    "h264, edit list": ("mp4", "libx264", {"first": -13}),
    "h264 with sound": ("mp4", "libx264", {"sound": True}),
    "h264, fragments": ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    "h264, fragments after a first": ("mp4", "libx264", {"movflags": "frag_keyframe"}),
    "h264, DASH": ("mp4", "libx264", {"movflags": "dash+frag_keyframe"}),
    "h264, made-up times": ("mp4", "libx264", {"fake_times": True}),
    "h264 in mov": ("mov", "libx264", {"degrees": 180, "sound": True}),
    "h264 in mkv": ("matroska", "libx264", {"options": OPEN_264, "uneven": True, "sound": True}),
    "h264 in mkv, turned": ("matroska", "libx264", {"degrees": 270}),
    "h264 in avi": ("avi", "libx264", {}),
    "hevc, open GOP": ("mp4", "libx265", {"options": {"x265-params": X265 + "open-gop=1"}}),
    "hevc, layers": ("mp4", "libx265", {"options": {"x265-params": X265 + "temporal-layers=3"}}),
    "hevc, 10 bits": (
        "matroska",
        "libx265",
        {"options": {"x265-params": X265 + "open-gop=0"}, "layout": "yuv420p10le"},
    ),
    "vp8": ("webm", "libvpx", {}),
    "vp9": ("webm", "libvpx-vp9", {"uneven": True, "options": {"cpu-used": "8"}}),
    "vp9 in mp4": ("mp4", "libvpx-vp9", {"options": {"cpu-used": "8"}}),
    "av1": ("mp4", "libsvtav1", {"options": {"preset": "12"}}),
    "av1, edit list": ("mp4", "libsvtav1", {"options": {"preset": "12"}, "first": -3}),
    "av1 in webm": ("webm", "libsvtav1", {"options": {"preset": "12"}}),
    "mpeg4, open GOP": ("mp4", "mpeg4", {"options": {"bf": "2"}}),
    "mpeg4 in avi": ("avi", "mpeg4", {"sound": True}),
    "mpeg2": ("mov", "mpeg2video", {"options": {"bf": "2"}}),
    "msmpeg4": ("avi", "msmpeg4", {}),
    "mjpeg": ("avi", "mjpeg", {"layout": "yuvj420p"}),
    "prores": ("mov", "prores", {"layout": "yuv422p10le"}),
    "ffv1": ("matroska", "ffv1", {}),
}
# These can only be decoded from their start.
UNSEEKABLE = {
    "gif": ("gif", "gif", {"layout": "rgb8"}),
    "open GOP in avi": ("avi", "mpeg4", {"options": {"bf": "2"}}),
    "h264, open GOP in avi": ("avi", "libx264", {"options": OPEN_264}),
    "h264, cut inside an open GOP": ("matroska", "libx264", {"options": OPEN_264, "cut": True}),
    "gradual refresh": ("mp4", "libx264", {"options": {"intra-refresh": "1"}}),
    "cut inside an open GOP": (
        "matroska",
        "libx265",
        {"options": {"x265-params": X265 + "open-gop=1"}, "cut": True},
    ),
}


def make(
    container, encoder, options=(), layout="yuv420p", degrees=0, first=0, frames=FRAMES, **how
):
    """Film a moving pattern, with a key frame in every 10."""
    rng, file = np.random.default_rng(0), io.BytesIO()
    floor = rng.integers(0, 256, (16, 20, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    times = first + np.cumsum([0, *rng.integers(1, 5 if how.get("uneven") else 2, frames - 1)])
    flags = {"movflags": how["movflags"]} if "movflags" in how else {}
    with av.open(file, "w", container, flags) as output:
        stream = output.add_stream(encoder, 25, {"g": "10", **dict(options)})
        stream.height, stream.width, stream.pix_fmt = 64, 80, layout
        stream.codec_context.thread_count = 1
        if degrees:
            stream.set_display_rotation(degrees)
        if how.get("sound"):
            sound = output.add_stream("aac" if container != "avi" else "mp2", 32000, layout="mono")
            noise = av.AudioFrame.from_ndarray(rng.random((1, 64000), np.float32), "fltp", "mono")
            noise.sample_rate, noise.pts = 32000, 0
            output.mux([*sound.encode(noise), *sound.encode()])
        packets = []
        for number, time in enumerate(times.tolist()):
            frame = av.VideoFrame.from_ndarray(np.roll(floor, number, 1))
            frame.pts, frame.time_base = time, Fraction(1, 25)
            packets += stream.encode(frame)
        packets += stream.encode()
        if how.get("cut"):
            packets = packets[[at for at, p in enumerate(packets) if p.is_keyframe][1] :]
        for number, packet in enumerate(packets):
            if how.get("fake_times"):
                packet.pts = packet.dts = number
            output.mux(packet)
    return file.getvalue()


@functools.cache
def sample(kind):
    container, encoder, more = (KINDS | UNSEEKABLE)[kind]
    return make(container, encoder, **more)


def played(file, width=None, height=None):
    with av.open(io.BytesIO(file)) as container:
        convert = av.video.reformatter.VideoReformatter().reformat
        return np.stack(
            [
                np.rot90(convert(frame, width, height, "rgb24").to_ndarray(), frame.rotation // 90)
                for frame in container.decode(video=0)
            ]
        )


def random_slices(seed, length, count):
    dice = random.Random(seed)
    bounds = [None, *range(-length - 2, length + 2)]
    for _ in range(count):
        yield slice(dice.choice(bounds), dice.choice(bounds), dice.choice([1, 2, 7, 23, -1, -11]))


@pytest.mark.parametrize("kind", KINDS | UNSEEKABLE)
def test_slices_equal_the_whole(kind, monkeypatch):
    file = encoders["video"](sample(kind))
    content, whole = ByteRange.held(file), CODEC.decode(file)
    np.testing.assert_array_equal(whole, played(file), strict=True)
    header = CODEC.measure(content)
    assert header.length == len(whole) > 30
    assert CODEC.decode_slice(content, header, slice(0)).shape == whole[:0].shape
    if kind in KINDS:  # From now on the file is not opened again.
        monkeypatch.delattr(Decoder, "_from_start")
    windows = [slice(at, at + 1 + at % 4) for at in range(len(whole))]
    for index in [*windows, *random_slices(kind, len(whole), 12)]:
        part = CODEC.decode_slice(content, header, index)
        assert part.shape == whole[index].shape and (part == whole[index]).all(), index


@pytest.mark.parametrize("kind", ["h264", "h264, edit list", "h264, fragments", "av1"])
def test_an_mp4_is_measured_without_its_frames_and_a_window_reads_only_its_own(kind):
    file, read = sample(kind), []
    content = ByteRange(len(file), lambda a, b: read.append(range(a, b)) or file[a:b])
    with av.open(io.BytesIO(file)) as container:
        packets = [p for p in container.demux(video=0) if p.size]

    def touched():
        # The header of a box is read with a few bytes past it.
        found = [p for p in packets if any(p.pos + p.size - 1 in r and len(r) > 16 for r in read)]
        read.clear()
        return found

    header = CODEC.measure(content)
    assert not touched()
    CODEC.decode_slice(content, header, slice(0))
    assert touched() == packets[:1]
    CODEC.decode_slice(content, header, slice(33, 36))
    assert len(read) <= 2 and 3 <= len(touched()) <= 13


@pytest.mark.parametrize("kind", ["h264", "h264, turned", "vp9", "gif"])
@pytest.mark.parametrize("stride", [1, 3, 17])
def test_size_and_stride(kind, stride):
    file = sample(kind)
    codec = pickle.loads(
        pickle.dumps(find_decoder("video", decoders, {"size": [24, 40], "stride": stride}))
    )
    wanted = played(file, *((24, 40) if "turned" in kind else (40, 24)))[::stride]
    np.testing.assert_array_equal(codec.decode(file), wanted, strict=True)
    header = codec.measure(content := ByteRange.held(file))
    assert header.length == len(wanted)
    for index in random_slices(stride, len(wanted), 6):
        np.testing.assert_array_equal(codec.decode_slice(content, header, index), wanted[index])


def test_one_number_is_the_shorter_side():
    decode = find_decoder("video", decoders, {"size": 32}).decode
    assert decode(sample("h264")).shape == (FRAMES, 32, 40, 3)
    assert decode(sample("h264, turned")).shape == (FRAMES, 40, 32, 3)


@pytest.mark.parametrize(
    "options",
    [{"size": 0}, {"size": (8,)}, {"size": "88"}, {"size": (8, 1.5)}, {"stride": 0}, {"fps": 5}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        find_decoder("mp4", decoders, options)


def test_threads_share_a_header():
    file = sample("h264, turned")
    content, whole = ByteRange.held(file), CODEC.decode(file)
    part = functools.partial(CODEC.decode_slice, content, CODEC.measure(content))
    windows = [slice(at, at + 5) for at in range(0, FRAMES, 3)]
    with ThreadPoolExecutor(4) as pool:
        for window, frames in zip(windows, pool.map(part, windows), strict=True):
            np.testing.assert_array_equal(frames, whole[window])


def test_limits_count_what_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setenv("GRANULAR_MAX_PIXELS", str(10 * 64 * 80))
    with granular.DatasetWriter(tmp_path, {"clip": "mp4"}) as writer:
        writer.append({"clip": sample("h264")})
    reader = granular.open(tmp_path)
    assert len(reader[0, {"clip": slice(-10, None)}]["clip"]) == 10
    for mask in True, slice(11):
        with pytest.raises(granular.LimitError, match=r"limits\.pixels"):
            reader[0, {"clip": mask}]
    for options in {"stride": 5}, {"size": 16}:
        assert granular.open(tmp_path, options={"clip": options})[0]["clip"].size <= 30 * 64 * 80


def test_checking_a_file_holds_no_frames():
    file = make("mp4", "libx264", {"preset": "ultrafast"}, frames=400)
    tracemalloc.start()
    try:
        encoders["mp4"](file)
        assert tracemalloc.get_traced_memory()[1] < 400 * 64 * 80 * 3 / 10
    finally:
        tracemalloc.stop()
