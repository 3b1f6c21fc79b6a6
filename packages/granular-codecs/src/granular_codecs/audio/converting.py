"""Give a sound the rate, channels and dtype that a reader asks for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from granular_codecs.audio.track import Form, Samples, check_size
from granular_codecs.checks import check_integer, require_all

DTYPES = {"int16": 16, "int32": 32, "float32": 24, "float64": 53}  # With the bits that each holds.
_REACH = 64  # Well over the samples that FFmpeg's filter spans, at the lower of the two rates.
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Options:
    """A reader's options. None keeps what the file has."""

    rate: int | None = None
    channels: int | None = None
    dtype: str | None = None

    @classmethod
    def checked(cls, rate: Any, channels: Any, dtype: Any) -> "Options":
        """Refuse bad values, and give the rest their plain types."""
        if rate is not None:
            check_integer("A sound's rate", rate, 1, 768_000)
            require_all("the option 'rate' of a sound", "av")
        if channels is not None:
            check_integer("A sound's channels", channels, 1, 1024)
        if dtype is not None:
            names = [name for name in DTYPES if np.dtype(name) == _as_dtype(dtype)]
            if not names:
                raise ValueError(f"A sound's dtype is one of {', '.join(DTYPES)}, not {dtype!r}.")
            dtype = names[0]
        return cls(rate and int(rate), channels and int(channels), dtype)

    def target(self, form: Form) -> Form:
        """Return the form in which a file of some `form` is read."""
        channels = self.channels or form.channels
        if 1 < channels < form.channels:
            raise ValueError(
                f"Cannot mix {form.channels} channels into {channels}, as files differ in their "
                "order. Ask for 1, or leave the option out and choose some in a Transform."
            )
        return Form(self.rate or form.rate, channels, self.dtype or form.dtype, form.bits)


AS_STORED = Options()


def _as_dtype(value: Any) -> Any:
    try:
        return np.dtype(value)
    except (TypeError, ValueError):
        return np.dtype(object)


def resampled_length(length: int, old: Form, new: Form) -> int:
    """Return how many samples a sound has at the new rate."""
    return -(-length * new.rate // old.rate)


def convert(
    read: Callable[[int, int], Samples], length: int, old: Form, new: Form, start: int, stop: int
) -> Samples:
    """Return the converted samples from `start` to `stop`, of a sound of `length` stored ones."""
    check_size(stop - start, new.channels, new.dtype)
    if start == stop:
        return np.empty((0, new.channels), new.dtype)
    if old.rate == new.rate:
        samples = read(start, stop)
        if old.dtype != new.dtype or new.channels < old.channels:
            samples = _mixed(samples, new)
    else:
        # The filter's phase repeats after `period` stored samples, which give `step` new ones.
        # Started at such a place, and far enough back, it computes what it does for the whole.
        period, step = (rate // math.gcd(old.rate, new.rate) for rate in (old.rate, new.rate))
        reach = _REACH * -(-old.rate // new.rate)
        periods = max(start * period // step - reach, 0) // period
        end = -(-stop * period // step) + reach
        check_size(end - periods * period, 1, np.float32)
        samples = _mixed(read(periods * period, min(end, length)), new)
        if end > length:  # FFmpeg mirrors the end too, but then may give a sample too few.
            samples = np.pad(samples, [(0, end - length), (0, 0)], "symmetric")
        wanted = slice(start - periods * step, stop - periods * step)
        samples = np.stack([_resampled(one, old.rate, new.rate)[wanted] for one in samples.T], 1)
    return _widened(_cast(samples, new.dtype), new.channels)


def _mixed(samples: Samples, new: Form) -> Samples:
    """Return floats with a full scale of 1, and the mean of the channels if one is wanted."""
    single = {samples.dtype.name, new.dtype} <= {"int16", "float32"}
    floats: Samples = samples.astype(np.float32 if single else np.float64, copy=False)
    if samples.dtype.kind == "i":
        floats *= 2.0 ** (1 - 8 * samples.itemsize)
    if new.channels < floats.shape[1]:
        # One channel after another, so that the rounding does not depend on the array's size.
        floats = sum(floats.T[1:], floats.T[0])[:, None] / floats.shape[1]
    return floats


def _resampled(samples: Samples, old: int, new: int) -> Samples:
    """Resample one channel with FFmpeg, but for the last few samples, which it holds back."""
    import av

    kind = "flt" if samples.dtype == np.float32 else "dbl"
    resampler, parts = av.AudioResampler(kind, "mono", new), []
    try:
        for at in range(0, len(samples), _BLOCK):
            block = np.ascontiguousarray(samples[None, at : at + _BLOCK])
            frame = av.AudioFrame.from_ndarray(block, kind, "mono")
            frame.sample_rate = old
            parts += [part.to_ndarray()[0] for part in resampler.resample(frame)]
    except av.FFmpegError as error:
        raise ValueError(f"Cannot resample a sound from {old} to {new}: {error}.") from None
    return np.concatenate(parts)


def _cast(samples: Samples, dtype: str) -> Samples:
    """Turn floats with a full scale of 1 into another dtype. Integers are rounded and clipped."""
    if samples.dtype.kind == "f" and dtype.startswith("int"):
        top = 2.0 ** (DTYPES[dtype] - 1)
        samples = (np.nan_to_num(samples).clip(-1, 1 - 1 / top) * top).round()
    return samples.astype(dtype, copy=False)


def _widened(samples: Samples, channels: int) -> Samples:
    """Repeat a single channel, or add silent ones to several."""
    if samples.shape[1] == channels:
        return samples
    if samples.shape[1] == 1:
        return samples.repeat(channels, 1)
    return np.pad(samples, [(0, 0), (0, channels - samples.shape[1])])


def common_options(files: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the channels and dtype that hold all of some files. Resampling would lose samples."""
    dtypes = {file["dtype"] for file in files}
    bits = max(file.get("bits", DTYPES[file["dtype"]]) for file in files)
    if any(dtype.startswith("float") for dtype in dtypes):
        dtype = "float32" if bits <= DTYPES["float32"] else "float64"
    else:
        dtype = max(dtypes, key=DTYPES.__getitem__)
    return {"channels": max(file["channels"] for file in files), "dtype": dtype}
