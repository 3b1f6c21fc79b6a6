"""Shuffled 2 s windows of long FLAC files, against soundfile's seek in torch's DataLoader.

The peer reads the same files from a folder, knows their lengths, and may keep them open.
"""

import functools
import itertools
import warnings

import loading
import numpy as np
import soundfile
import torch
from loading import CORES, Contender, compare, fastest, publish, require

import granular
from granular import sources

RATE, BATCH = 16000, 32
WINDOW = 2 * RATE
FILES, SECONDS, PASSES = 16, 300, 256


def make_sounds():
    """Noise that is coloured like speech, and swells and fades, so that the bit rate varies."""
    rng, length = np.random.default_rng(0), SECONDS * RATE
    frequencies = np.fft.rfftfreq(length, 1 / RATE)
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) / (1 + (frequencies / 500) ** 2))
    noise, knots = noise / noise.std(), 4 * SECONDS
    for _ in range(FILES):
        loudness = np.interp(np.arange(length) * 4 / RATE, range(knots), rng.random(knots) ** 3)
        yield (np.roll(noise, rng.integers(length)) * (30 + 4000 * loudness)).astype(np.int16)


class Windows(torch.utils.data.Dataset):
    def __init__(self, paths, keep_open):
        self.paths, self.keep_open, self.files = paths, keep_open, {}

    def __len__(self):
        return PASSES * FILES

    def __getitem__(self, index):
        number, start = index % FILES, np.random.randint(SECONDS * RATE - WINDOW + 1)
        if not self.keep_open:
            samples, rate = soundfile.read(self.paths[number], WINDOW, start, dtype="int16")
        else:
            if number not in self.files:
                self.files[number] = soundfile.SoundFile(self.paths[number])
            file = self.files[number]
            file.seek(start)
            samples, rate = file.read(WINDOW, "int16"), file.samplerate
        return {"id": number, "audio": {"samples": samples, "rate": rate}}


def tuned_torch(paths):
    warnings.filterwarnings("ignore", "This DataLoader will create")  # The trial decides.

    def epoch(loader):
        yield from loader

    settings = {}
    for keep_open, workers in itertools.product((False, True), (CORES, 2 * CORES)):
        rows = Windows(paths, keep_open)
        loader = torch.utils.data.DataLoader(
            rows, BATCH, True, num_workers=workers, persistent_workers=True
        )
        iter(loader)  # Starts the workers, which is then no part of any epoch.
        name = f"files {'kept open' if keep_open else 'opened each time'}, num_workers={workers}"
        settings[name] = Contender(functools.partial(epoch, loader))
    return fastest("torch", settings, 1)


def our_epoch(reader):
    source = sources.Window(sources.Epochs(reader, epochs=PASSES), "audio", WINDOW)
    return granular.Loader(source, BATCH)


def check(contenders, sounds):
    """Some windows must each be a run of their file's samples, from different places."""
    for name, contender in contenders.items():
        batches, places = list(loading.sample(contender)), set()
        require(len(batches) == PASSES * FILES // BATCH, name)
        for number, window in zip(batches[0]["id"], batches[0]["audio"]["samples"], strict=True):
            place = sounds[number].tobytes().find(np.asarray(window).tobytes())
            require(window.shape == (WINDOW,) and place >= 0, name)
            places.add(place)
        require(len(places) > BATCH // 2, name)


def sounds(folder):
    samples = list(make_sounds())
    paths = [folder / f"{number}.flac" for number in range(FILES)]
    for path, own in zip(paths, samples, strict=True):
        soundfile.write(path, own, RATE)
    print(f"{FILES} files of {SECONDS} s and {paths[0].stat().st_size / 1e6:.1f} MB")
    points = ({"id": i, "audio": path.read_bytes()} for i, path in enumerate(paths))
    reader = loading.write_ours(folder / "ours", {"id": "int", "audio": "flac"}, points)
    contenders = {
        "granular": Contender(functools.partial(our_epoch, reader)),
        "soundfile + torch DataLoader": tuned_torch(paths),
    }
    check(contenders, samples)
    seconds = {name: pace.whole for name, pace in compare(contenders, 7).items()}
    publish("Windows of FLAC files", seconds, BATCH, 1)


if __name__ == "__main__":
    loading.main(sounds)
