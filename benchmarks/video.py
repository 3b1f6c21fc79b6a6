"""Shuffled 16-frame windows of MP4 episodes with actions, against PyAV and torchcodec.

The peers read loose files in torch's DataLoader, with workers that outlive an epoch, and may keep
every file open. Our reader stays open too, and our loader is built anew for each epoch.
torchcodec takes part if it can be imported: it needs FFmpeg's shared libraries, and its wheels on
PyPI need a CUDA build of torch.
"""

import functools
import itertools
import warnings

import av
import loading
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from loading import CORES, Contender, compare, fastest, publish, require

import granular
from granular import sources

EPISODES, FRAMES, SIDE, FPS, GOP = 24, 300, 224, 30, 30
WINDOW, BATCH, COUNT = 16, 8, 192
STARTS = FRAMES - WINDOW + 1


def film(path, seed):
    """Pan over a picture with detail at every scale, and return the moves, after the step's id."""
    rng = np.random.default_rng(seed)
    frequencies = np.hypot(np.fft.fftfreq(512)[:, None], np.fft.rfftfreq(512)) + 0.004
    fields = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(3, 512, 512))) / frequencies**1.45)
    fields = fields.transpose(1, 2, 0) / fields.std()
    picture = np.clip(128 + 50 * fields[..., :1] + 15 * fields, 0, 255).astype(np.uint8)
    places = 144 + 140 * np.sin(np.arange(FRAMES)[:, None] / rng.uniform(30, 90, 2))
    convert = VideoReformatter().reformat
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", FPS, {"g": str(GOP), "preset": "veryfast"})
        stream.height = stream.width = SIDE
        for y, x in places.astype(int):
            frame = av.VideoFrame.from_ndarray(picture[y : y + SIDE, x : x + SIDE].copy())
            output.mux(stream.encode(convert(frame, format="yuv420p", threads=1)))
        output.mux(stream.encode())
    steps = seed * FRAMES + np.arange(FRAMES)
    return np.column_stack([steps, np.gradient(places, axis=0)]).astype(np.float32)


class Clips(torch.utils.data.Dataset):
    def __init__(self, paths, actions, keep_open):
        self.paths, self.actions, self.keep_open, self.files = paths, actions, keep_open, {}

    def __len__(self):
        return len(self.paths) * STARTS

    def __getitem__(self, index):
        episode, start = divmod(index, STARTS)
        file = self.files.get(episode)
        if file is None:
            file = self.open(str(self.paths[episode]))
        if self.keep_open:
            self.files[episode] = file
        actions = self.actions[episode][start : start + WINDOW]
        return {"video": self.read(file, start), "action": actions}


class PyAV(Clips):
    convert = None

    def open(self, path):
        container = av.open(path)
        container.streams.video[0].thread_count = 1
        return container

    def read(self, container, start):
        self.convert = self.convert or VideoReformatter().reformat
        stream = container.streams.video[0]
        time = int(start / FPS / stream.time_base)
        container.seek(time, stream=stream)
        frames = (frame for frame in container.decode(stream) if frame.pts >= time)
        frames = (self.convert(frame, format="rgb24", threads=1) for frame in frames)
        return np.stack([frame.to_ndarray() for frame in itertools.islice(frames, WINDOW)])


class TorchCodec(Clips):
    def open(self, path):
        from torchcodec.decoders import VideoDecoder

        # A file that stays open is scanned once, after which its seeks are better placed.
        mode = "exact" if self.keep_open else "approximate"
        return VideoDecoder(path, dimension_order="NHWC", seek_mode=mode)

    def read(self, decoder, start):
        return decoder[start : start + WINDOW]


def tuned(package, kind, paths, actions):
    def epoch(loader):
        yield from loader

    settings = {}
    for keep_open, workers in itertools.product((False, True), (CORES, 2 * CORES)):
        clips = kind(paths, actions, keep_open)
        sampler = torch.utils.data.RandomSampler(clips, num_samples=COUNT)
        loader = torch.utils.data.DataLoader(
            clips, BATCH, sampler=sampler, num_workers=workers, persistent_workers=True
        )
        for _ in loader:  # Starts the workers, which is then no part of any epoch.
            pass
        name = f"num_workers={workers}, {'keeping files open' if keep_open else 'reopening files'}"
        settings[name] = Contender(functools.partial(epoch, loader))
    return fastest(package, settings)


def our_epoch(reader):
    windows = sources.Windows(reader, ["video", "action"], WINDOW)
    chosen = np.random.default_rng().choice(len(windows), COUNT, replace=False)
    with granular.Loader(sources.Subset(windows, chosen), BATCH) as loader:
        yield from loader


def check(contenders, reader):
    """Each window must be that of a whole decode, but for the rounding of another FFmpeg."""
    for name, contender in contenders.items():
        batch, *rest = contender.epoch()
        require(len(rest) + 1 == COUNT // BATCH, name)
        for frames, actions in zip(batch["video"], batch["action"], strict=True):
            episode, start = divmod(int(actions[0, 0]), FRAMES)
            wanted = reader[episode]["video"][start : start + WINDOW].astype(int)
            require(np.abs(np.asarray(frames) - wanted).max() <= 3 * ("codec" in name), name)


def video(folder):
    warnings.filterwarnings("ignore", "This DataLoader will create")  # The trial decides.
    paths = [folder / f"{number}.mp4" for number in range(EPISODES)]
    actions = list(map(film, paths, range(EPISODES)))
    rows = ({"video": p.read_bytes(), "action": a} for p, a in zip(paths, actions, strict=True))
    reader = loading.write_ours(folder / "ours", {"video": "mp4", "action": "array"}, rows)
    contenders = {
        "granular": Contender(functools.partial(our_epoch, reader)),
        "PyAV in a DataLoader": tuned("av", PyAV, paths, actions),
    }
    try:
        import torchcodec  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        print(f"torchcodec is left out: {str(error).splitlines()[0]}")
    else:
        contenders["torchcodec in a DataLoader"] = tuned("torchcodec", TorchCodec, paths, actions)
    check(contenders, reader)
    seconds = {name: pace.whole for name, pace in compare(contenders, 7).items()}
    publish("Windows of video episodes", seconds, BATCH, 1.2)


if __name__ == "__main__":
    loading.main(video)
