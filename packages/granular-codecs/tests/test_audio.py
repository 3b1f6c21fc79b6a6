import io
import wave

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import granular
from granular.codecs import ByteRange, decoders, encoders, find_decoder, find_encoder
from granular.testing import check_codec

decode = decoders["wav"]
both = pytest.mark.parametrize("name", ["wav", "flac"])


def sound(*shape, dtype="i2", rate=16000):
    rng = np.random.default_rng(0)
    if dtype[-2] == "f":
        return {"samples": rng.normal(0, 2, shape).astype(dtype), "rate": rate}
    samples = rng.integers(-(2**15), 2**15, shape) * (1 if dtype[-1] == "2" else 2**16 - 256)
    return {"samples": samples.astype(dtype), "rate": rate}


def foreign(samples, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, 8000, **options)
    return file.getvalue()


def assert_reads_as(file, samples):
    codec, content = find_decoder("audio", decoders), ByteRange.held(encoders["audio"](file))
    np.testing.assert_array_equal(codec.decode(file)["samples"], samples, strict=True)
    header = codec.measure(content)
    assert header.length == len(samples)
    end = codec.decode_slice(content, header, slice(-5, None))
    np.testing.assert_array_equal(end["samples"], samples[-5:])


@both
def test_the_codec_keeps_the_rules(name):
    check_codec(name, [sound(1), sound(300, 2, rate=44100), sound(50, dtype="i4")])


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(["wav i2", "wav >i4", "wav f4", "wav f8", "flac >i2", "flac i4"]),
    length=st.integers(1, 5000),
    channels=st.sampled_from([(), (2,), (8,)]),
    rate=st.integers(1, 65535) | st.just(192000),
)
def test_sounds_read_back_exactly(kind, length, channels, rate):
    name, dtype = kind.split()
    samples = sound(length, *channels, dtype=dtype)["samples"][::-1]
    found = decode(encoders[name]({"samples": samples, "rate": rate}))
    assert found["rate"] == rate and found["samples"].flags.carray
    np.testing.assert_array_equal(found["samples"], samples.astype(dtype[-2:]), strict=True)


def test_the_standard_library_reads_our_wav():
    value = sound(100, 2)
    with wave.open(io.BytesIO(encoders["wav"](value))) as file:
        assert (file.getframerate(), file.getnchannels()) == (16000, 2)
        assert file.readframes(200) == value["samples"].tobytes()


def test_an_empty_wav():
    check_codec("wav", [sound(0), sound(0, 2, dtype="f4")])


def test_a_float_wav_does_not_hold_the_time():
    file = encoders["wav"](sound(5, dtype="f4"))
    assert file[file.index(b"PEAK") + 12 :][:4] == bytes(4)


@pytest.mark.parametrize(
    ("name", "subtype", "dtype"),
    [
        ("wav", "PCM_U8", "i2"),
        ("wav", "ULAW", "i2"),
        ("wav", "PCM_24", "i4"),
        ("flac", "PCM_S8", "i2"),
    ],
)
def test_files_are_kept_and_read_at_full_scale(name, subtype, dtype):
    samples = np.linspace(-0.9, 0.9, 101)
    file = foreign(samples, format=name, subtype=subtype)
    assert encoders[name](memoryview(file)) == file
    found = decode(file)["samples"]
    assert found.dtype == dtype
    np.testing.assert_allclose(found / np.iinfo(dtype).max, samples, atol=0.02)
    with pytest.raises(ValueError, match="only if they are"):
        encoders["wav" if name == "flac" else "flac"](file)


@pytest.mark.parametrize(
    "stated",
    # Many programs; ffmpeg; sox; sox at 6 bytes a sample; arecord; lame; GStreamer.
    [0, 2**32 - 1, 0x7FFFF000, 0x7FFFEFFC, 2**31, 2**31 - 1, 0x7FFF0000],
)
@pytest.mark.parametrize("silent", [False, True])
def test_a_wav_written_to_a_pipe_is_read_to_its_end(stated, silent):
    value = sound(20, 3)
    value["samples"] *= not silent
    file = encoders["wav"](value)
    sizes = [min(size, 2**32 - 1).to_bytes(4, "little") for size in (stated + 36, stated)]
    assert_reads_as(file[:4] + sizes[0] + file[8:40] + sizes[1] + file[44:], value["samples"])


def test_an_empty_wav_with_tags_has_no_samples():
    file = encoders["wav"](sound(0)) + b"LIST\5\0\0\0INFOa\0"
    assert_reads_as(file, sound(0)["samples"])


@pytest.mark.parametrize("stated", [0, 0x7F000008])  # ffmpeg and sox.
def test_an_aiff_written_to_a_pipe_is_read_to_its_end(stated):
    samples = sound(20)["samples"]
    file = foreign(samples, format="AIFF")
    at = file.index(b"SSND") + 4
    assert_reads_as(file[:at] + stated.to_bytes(4) + file[at + 4 :], samples)


@pytest.mark.parametrize("stated", [0, 2**36 - 1, 0x7FFFF000 // 4])
@pytest.mark.parametrize("length", [1, 4096, 9000])
def test_a_flac_written_to_a_pipe_is_read_to_its_end(stated, length):
    samples = sound(length, 2)["samples"]
    file = foreign(samples, format="FLAC")
    fields = int.from_bytes(file[18:26]) >> 36 << 36 | stated
    piped = file[:12] + bytes(6) + fields.to_bytes(8) + bytes(16) + file[42:]
    assert_reads_as(piped, samples)
    assert_reads_as(piped + b"TAG" + bytes(125), samples)
    for cut in piped[:-1], piped[:-7], piped + b"\xff\xf8\xc4":
        with pytest.raises(ValueError, match="cut short"):
            encoders["flac"](cut)


def test_other_formats_are_not_read():
    with pytest.raises(ValueError, match="Not a readable"):
        decode(foreign(np.zeros(9), format="AIFF"))
    with pytest.raises(ValueError, match="IMA_ADPCM"):
        decode(foreign(np.zeros(9), format="WAV", subtype="IMA_ADPCM"))


@both
def test_a_cut_file_is_never_a_shorter_sound(name):
    file = encoders[name](sound(9000))
    for size in [*range(150), *range(150, len(file), 97), len(file) - 1]:
        with pytest.raises(ValueError, match="damaged"):
            decode(file[:size])


def test_a_flipped_bit_in_a_flacs_frames_is_noticed():
    file = encoders["flac"](sound(9000))
    for at in range(100, len(file), 211):
        with pytest.raises(ValueError, match="damaged"):
            decode(file[:at] + bytes([file[at] ^ 4]) + file[at + 1 :])


def test_the_flac_level_changes_the_size():
    tone = {"samples": (np.sin(np.arange(20000) / 3) * 9000).astype("i2"), "rate": 8000}
    fast, small = (find_encoder("flac", encoders, {"level": n}).encode(tone) for n in (0, 8))
    assert len(fast) > len(small)
    with pytest.raises(ValueError, match="from 0 to 8"):
        find_encoder("flac", encoders, {"level": 9})


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("wav", sound(4, 1), "squeeze"),
        ("wav", sound(2, 4000), "Transpose"),
        ("wav", sound(4, dtype="i8"), "int16"),
        ("wav", sound(4, rate=0), "rate"),
        ("wav", sound(4, rate=22050.5), "rate"),
        ("flac", sound(4, 9), "2 to 8"),
        ("flac", sound(0), "one or more"),
        ("flac", sound(4, dtype="f4"), "convert floats"),
        ("flac", sound(4, rate=10**7), "rate"),
        ("flac", {"samples": np.ones(4, "i4"), "rate": 8000}, "low 8 bits"),
    ],
)
def test_what_would_not_read_back_is_refused(name, value, advice):
    with pytest.raises(ValueError, match=advice):
        encoders[name](value)


@pytest.mark.parametrize("value", [np.zeros(4, "i2"), "a.wav", {**sound(4), "title": "a"}])
def test_a_sound_is_its_samples_and_rate(value):
    with pytest.raises(TypeError, match="'rate'"):
        encoders["wav"](value)


@both
def test_the_size_limit(name, monkeypatch):
    file = encoders[name](sound(100, 2))
    monkeypatch.setenv("GRANULAR_MAX_DECODED_BYTES", "400")
    assert decode(file)["samples"].nbytes == 400
    granular.limits.decoded_bytes = 399
    for function, value in [(decode, file), (encoders[name], sound(100, 2))]:
        with pytest.raises(granular.LimitError, match=r"limits\.decoded_bytes"):
            function(value)
