"""Lengths, slices and options of sounds, against whole decodes."""

import functools
import io

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import granular
from granular.codecs import ByteRange, decoders, encoders, find_decoder


def signal(length, channels):
    """Tones and noise, with clicks and with pauses of pure silence, so that bit rates vary."""
    rng, time = np.random.default_rng(0), np.arange(length)[:, None]
    noise = rng.normal(0, 0.05, (length, channels)) * (time % 7000 < 3000) + (time % 4999 == 0) / 3
    tones = np.sin(time / (9 + np.arange(channels))) / 3
    return ((tones + noise) * (time % 50_000 < 40_000)).astype(np.float32)


def saved(format, subtype, rate=16000, channels=1, length=90_000, **options):
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", rate, channels, subtype, format=format, **options) as sound:
        for block in np.array_split(signal(length, channels), 20):  # Vorbis crashes on a long one.
            sound.write(block)
    return file.getvalue()


def muxed(container, codec, rate, channels=1, length=90_000, muxing=None, first=0, **options):
    file, layout = io.BytesIO(), ["mono", "stereo"][channels - 1]
    with av.open(file, "w", container, muxing) as output:
        stream = output.add_stream(codec, rate, {"strict": "-2", **options}, layout=layout)
        frame = av.AudioFrame.from_ndarray(signal(length, channels).T.copy(), "fltp", layout)
        frame.sample_rate, frame.pts = rate, first
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def remuxed(file, container, skip=0, tick=1):
    """Copy the packets but for the first few, with their times rounded down to a `tick`."""
    target = io.BytesIO()
    with av.open(io.BytesIO(file)) as old, av.open(target, "w", container) as new:
        stream = new.add_stream_from_template(old.streams[0])
        for packet in list(old.demux())[skip:-1]:
            packet.stream, packet.pts = stream, packet.pts - max(packet.pts, 0) % tick
            packet.dts = packet.pts
            new.mux(packet)
    return target.getvalue()


def piped(flac):
    return flac[:22] + bytes(4) + flac[26:]


MAKERS = {
    "wav": lambda: saved("WAV", "PCM_16"),
    "wav of 24 bits": lambda: saved("WAVEX", "PCM_24", 44100, 3),
    "wav of u-law": lambda: saved("WAV", "ULAW", 8000, 2),
    "wav of doubles": lambda: saved("WAV", "DOUBLE", 44101),
    "aiff": lambda: saved("AIFF", "PCM_24", 22050, 2),
    "aiff of little floats": lambda: saved("AIFF", "FLOAT"),
    "aiff, little-endian": lambda: saved("AIFF", "PCM_16", endian="LITTLE"),
    "flac": lambda: saved("FLAC", "PCM_16", length=400_000),
    "flac of 24 bits": lambda: saved("FLAC", "PCM_24", 44101, 2, compression_level=0),
    "flac of small frames": lambda: muxed("flac", "flac", 11025, frame_size="100"),
    "flac with a tag": lambda: b"ID3\4\0\0\0\0\1\0" + bytes(140) + saved("FLAC", "PCM_S8"),
    "flac cut out of another": lambda: piped(remuxed(saved("FLAC", "PCM_16"), "flac", skip=3)),
    "vorbis": lambda: saved("OGG", "VORBIS", length=400_000),
    "vorbis in stereo": lambda: saved("OGG", "VORBIS", 44100, 2, 200_000),
    "vorbis that starts late": lambda: muxed("ogg", "vorbis", 22050, 2, first=64_000),
    "vorbis with rounded times": lambda: remuxed(file_of("vorbis"), "ogg", tick=44),
    "vorbis in webm": lambda: remuxed(saved("OGG", "VORBIS", 44100), "webm"),
    "vorbis in mp4": lambda: muxed("mp4", "vorbis", 44100, 2),
    "opus": lambda: saved("OGG", "OPUS"),
    "opus in webm": lambda: muxed("webm", "libopus", 16000, length=30_000, frame_duration="60"),
    "opus in mp4": lambda: muxed("mp4", "libopus", 48000, 2),
    "mp3": lambda: muxed("mp3", "libmp3lame", 44100, 2),
    "mp3 of varying rate": lambda: saved("MP3", None, 22050, 2) + b"TAG" + bytes(125),
    "mp3 of a low rate": lambda: muxed("mp3", "libmp3lame", 24000, 2, b="8000"),
    "mp3 with no length": lambda: muxed("mp3", "libmp3lame", 8000, muxing={"write_xing": "0"}),
    "mp3 in mp4": lambda: muxed("mp4", "libmp3lame", 48000),
    "mp3 in mkv": lambda: muxed("matroska", "libmp3lame", 16000),
    "aac": lambda: muxed("ipod", "aac", 44100, 2, aac_pns="0", aac_coder="fast"),
    "aac with noise": lambda: muxed("ipod", "aac", 44100, b="32000"),
    "aac with noise in stereo": lambda: muxed("ipod", "aac", 32000, 2, 60_000, b="48000"),
    "aac with an edit": lambda: muxed("ipod", "aac", 16000, first=-5000, aac_coder="fast"),
    "aac in fragments": lambda: muxed(
        "mp4", "aac", 16000, muxing={"movflags": "empty_moov", "frag_size": "4000"}, aac_pns="0"
    ),
}
LOSSLESS = [name for name in MAKERS if name.startswith(("wav", "aiff", "flac"))]
SEEDED = {"derandomize": True, "deadline": None, "database": None}


@functools.cache
def file_of(name):
    return encoders["audio"](MAKERS[name]())


@functools.cache
def opened(name, **options):
    """Return a file's whole samples, and a function that decodes a slice of it."""
    codec, content = find_decoder("audio", decoders, options), ByteRange.held(file_of(name))
    whole, header = codec.decode(file_of(name)), codec.measure(content)
    assert header.length == len(whole["samples"])

    def part(index):
        sound = codec.decode_slice(content, header, index)
        assert sound["rate"] == whole["rate"]
        return sound["samples"]

    return whole["samples"], part


def assert_same(found, wanted):
    np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("name", MAKERS)
def test_slices_equal_the_whole(name):
    whole, part = opened(name)
    rng, length = np.random.default_rng(0), len(whole)
    edges = [0, 1, 575, 1151, 4095, 4096, length - 5000, length - 1200, length - 1, length]
    for start in [*edges, *rng.integers(length, size=25).tolist()]:
        index = slice(start, start + int(rng.choice([1, 700, 9000])))
        assert_same(part(index), whole[index])


@pytest.mark.parametrize("name", MAKERS)
def test_the_whole_is_what_the_library_gives(name):
    file, whole = file_of(name), opened(name)[0]
    if name in ("flac with a tag", "flac cut out of another"):
        plain = saved("FLAC", "PCM_S8" if "tag" in name else "PCM_16")
        wanted = soundfile.read(io.BytesIO(plain), dtype="int16")[0][
            0 if "tag" in name else 12288 :
        ]
    elif name in LOSSLESS or file.startswith(b"OggS"):
        wanted = soundfile.read(io.BytesIO(file), dtype=whole.dtype.name)[0]
    else:
        with av.open(io.BytesIO(file)) as container:
            wanted = np.hstack([frame.to_ndarray() for frame in container.decode()]).T.squeeze()
    assert_same(whole, wanted)


@settings(max_examples=60, **SEEDED)
@given(
    name=st.sampled_from(["wav of doubles", "wav of 24 bits", "flac", "mp3", "vorbis in stereo"]),
    rate=st.sampled_from([None, 8000, 16000, 22051, 48000]),
    form=st.sampled_from([(None, None), (1, "float32"), (3, "int16"), (1, "int32")]),
    start=st.floats(0, 1),
    size=st.integers(0, 3000),
)
def test_slices_equal_the_whole_with_options(name, rate, form, start, size):
    whole, part = opened(name, rate=rate, channels=form[0], dtype=form[1])
    first = int(start * len(whole))
    for index in slice(first, first + size), slice(-size - 1, None):
        assert_same(part(index), whole[index])


@pytest.mark.parametrize("name", ["wav", "flac of 24 bits"])
def test_any_index_of_the_samples(name):
    whole, part = opened(name)
    at = np.s_
    indices = [at[::-7], at[900:10:-3], at[5:2], at[2:5:-1], at[-4,], at[..., :1], at[3:9, ...]]
    for index in [*indices, (), *([at[10:20, 1], at[..., 5:9, -1]] if whole.ndim == 2 else [])]:
        assert_same(part(index), whole[index])
    for index in at[len(whole),], at[:, 0, 0], at[:, 2]:
        with pytest.raises(IndexError):
            part(index)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: saved("WAV", "PCM_16", length=2_000_000), 0.01),
        (lambda: saved("FLAC", "PCM_16", length=2_000_000), 0.1),
        (lambda: saved("OGG", "VORBIS", 44100, 2, 1_500_000), 0.8),
        (lambda: file_of("mp3"), 0.25),
        (lambda: file_of("aac"), 0.25),
    ],
)
def test_a_slice_reads_a_small_part_of_the_file(make, limit):
    file, codec = make(), find_decoder("audio", decoders)
    header, touched = codec.measure(ByteRange.held(file)), np.zeros(len(file), bool)

    def fetch(start, stop):
        touched[start:stop] = True
        return file[start:stop]

    start = header.length * 4 // 5
    codec.decode_slice(ByteRange(len(file), fetch), header, slice(start, start + 2000))
    assert touched.mean() < limit


def test_samples_that_look_like_the_header_of_a_flac_frame():
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, 4096 * 12, dtype=np.int16)
    plain = encoders["flac"]({"samples": samples, "rate": 16000})
    at = plain.index(b"\xff\xf8\xc5\x08\x06")  # Noise is stored as it is, so it can hold a copy.
    samples.reshape(-1, 512)[:, :3] = np.frombuffer(plain[at : at + 6], ">i2")
    codec = find_decoder("flac", decoders)
    content = ByteRange.held(encoders["flac"]({"samples": samples, "rate": 16000}))
    assert content.read().count(plain[at : at + 6]) > 50
    for start in range(0, len(samples), 1500):
        index = slice(start, start + 3000)
        found = codec.decode_slice(content, codec.measure(content), index)
        assert_same(found["samples"], samples[index])


@pytest.mark.parametrize("name", ["wav", "flac", "vorbis", "opus", "mp3", "aac with noise"])
def test_a_sound_over_the_limit_is_stored_measured_and_sliced(name, tmp_path, monkeypatch):
    whole = opened(name)[0]
    monkeypatch.setenv("GRANULAR_MAX_DECODED_BYTES", "50000")
    with granular.DatasetWriter(tmp_path, {"a": "audio"}) as writer:
        writer.append({"a": file_of(name)})
    reader = granular.open(tmp_path)
    assert reader.lengths([0], "a").tolist() == [len(whole)]
    assert_same(reader[0, {"a": slice(80_000, 81_000)}]["a"]["samples"], whole[80_000:81_000])
    for mask in {"a": True}, {"a": slice(10, None)}:
        with pytest.raises(granular.LimitError):
            reader[0, mask]


def decoded(samples, stored_rate=8000, **options):
    file = encoders["wav"]({"samples": samples, "rate": stored_rate})
    return find_decoder("wav", decoders, options).decode(file)["samples"]


@pytest.mark.parametrize(("old", "new"), [(44100, 16000), (8000, 16000), (48000, 22051)])
def test_resampling_is_ffmpegs(old, new):
    samples = signal(5001, 1)[:, 0]
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, resampler = old, av.AudioResampler("flt", "mono", new)
    wanted = np.hstack([f.to_ndarray()[0] for x in (frame, None) for f in resampler.resample(x)])
    assert_same(decoded(samples, old, rate=new)[: len(wanted)], wanted)
    for length in 0, 1, 2, 40, 5001:
        assert len(decoded(samples[:length], old, rate=new)) == -(-length * new // old)


def test_dtypes_keep_the_full_scale():
    ints = np.array([-32768, -1, 0, 32767], np.int16)
    assert_same(decoded(ints, dtype=np.float32), ints / np.float32(32768))
    assert_same(decoded(ints, dtype="int32"), ints.astype(np.int32) << 16)
    assert_same(decoded(np.array([-9, -1 / 32768, np.nan, 1], np.float32), dtype="int16"), ints)
    assert decoded(np.ones(1, np.float32), dtype="int32").tolist() == [2**31 - 1]


def test_channels():
    stereo = np.array([[2, 6], [32767, 32767]], np.int16)
    assert decoded(stereo, channels=1).tolist() == [4, 32767]
    assert decoded(stereo, channels=3).tolist() == [[2, 6, 0], [32767, 32767, 0]]
    assert decoded(stereo[0], channels=2).tolist() == [[2, 2], [6, 6]]
    with pytest.raises(ValueError, match="Cannot mix 3 channels into 2"):
        decoded(np.zeros((4, 3), np.int16), channels=2)


@pytest.mark.parametrize(
    "options", [{"rate": 0}, {"rate": 1.5}, {"channels": True}, {"dtype": "uint8"}, {"dtype": 3}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        find_decoder("audio", decoders, options)
