"""Windows and statistics of real videos, sounds and images."""

import numpy as np
import pytest

import granular
from granular import sources, tools

for library in "av", "soundfile", "PIL":
    pytest.importorskip(library)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("media") / "d"
    spec = {"video": "mp4", "frames": "png[]", "grey": "png", "audio": "flac", "action": "array"}
    with granular.DatasetWriter(path, spec) as writer:
        for length in 5, 35, 18:
            video = rng.integers(0, [90, 170, 256], (length, 16, 16, 3), np.uint8)
            samples = rng.integers(-999, 999, (100 * length, 2), np.int16)
            row = {"video": video, "frames": list(video), "grey": video[:, :, 0, 0].T}
            row |= {"audio": {"samples": samples, "rate": 8000}, "action": np.arange(length)}
            writer.append(row)
    return path


def test_windows_of_media_equal_those_of_whole_decodes(path):
    reader = granular.open(path)
    offsets = {"video": [-4, -2, 0], "action": range(6)}

    def videos(data):
        keys = ["video", "action"]
        return sources.Windows(sources.Select(data, keys), keys, 1, offsets=offsets, pad=True)

    def sounds(data):
        return sources.Windows(sources.Select(data, "audio"), "audio", 800, stride=700, pad=True)

    for make in videos, sounds:
        found, expected = (
            next(granular.Loader(sources.Epochs(make(data), epochs=1), 64))
            for data in (reader, list(reader))
        )
        np.testing.assert_equal(found, expected)
    assert found["audio"]["samples"].shape == (9, 800, 2)
    assert found["audio_mask"].sum(1).min() == 400


def test_each_channel_is_described_exactly(path):
    rows = list(granular.open(path))
    found = tools.stats(path, ["video", "frames", "grey", "audio"])
    for key, stats in found.items():
        values = [row[key]["samples"] if key == "audio" else np.array(row[key]) for row in rows]
        shape = (-1,) if key == "grey" else (-1, values[0].shape[-1])
        numbers = np.concatenate([value.reshape(shape) for value in values]).astype(float)
        assert stats["mean"] == pytest.approx(numbers.mean(0).tolist())
        assert stats["std"] == pytest.approx(numbers.std(0).tolist())
        assert stats["quantiles"]["0.99"] == pytest.approx(np.quantile(numbers, 0.99, 0).tolist())

    grey = granular.open(path, options={"frames": {"mode": "L"}})
    assert grey.attrs["key_stats"].keys() == found.keys() - {"frames"}
    assert isinstance(tools.stats(grey, "frames")["frames"]["mean"], float)


def test_the_type_of_a_key_counts_in_a_window_and_across_datasets(path):
    reader, keys = granular.open(path), ["grey", "video"]
    expected = tools.stats(reader, keys, store=False)
    for source in sources.Concat([reader, granular.open(path)]), sources.Window(reader, "grey", 99):
        for key, found in tools.stats(source, keys, store=False).items():
            assert found["mean"] == pytest.approx(expected[key]["mean"])


def test_a_stride_that_misaligns_the_keys_has_a_remedy(path):
    reader = granular.open(path, options={"video": {"stride": 2}})
    with pytest.raises(ValueError, match=r"cannot align.*use offsets="):
        sources.Windows(reader, ["video", "action"], 2)
