"""A window of a sound or a video fetches little more than its own bytes from a store."""

import io

import av
import numpy as np
import pytest
import soundfile

import granular
from granular.sources import Epochs, Window


def noisy_mp4():
    rng, file = np.random.default_rng(0), io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", 30, {"g": "10", "preset": "superfast", "crf": "10"})
        stream.height = stream.width = 64
        for pixels in rng.integers(0, 256, (1200, 96, 64), np.uint8):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "yuv420p")))
        output.mux(stream.encode())
    return file.getvalue()


def noisy_sound(form):
    file = io.BytesIO()
    samples = np.random.default_rng(0).integers(-9999, 9999, 16000 * 240, np.int16)
    soundfile.write(file, samples, 16000, format=form)
    return file.getvalue()


def frames(value):
    return value["samples"] if isinstance(value, dict) else value


@pytest.mark.parametrize(
    ("name", "size"), [("mp4", 16), ("mp4?", 16), ("flac", 32000), ("wav", 32000)]
)
def test_a_window_fetches_few_bytes_in_few_requests(name, size, bucket, proxy, s3, tmp_path):
    file = noisy_mp4() if "mp4" in name else noisy_sound(name)
    assert len(file) > 5e6
    with granular.DatasetWriter(tmp_path, {"x": name}) as writer:
        writer.extend([{"x": file}] * 2)
    s3.pipe({f"{bucket}/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})
    local = Window(Epochs(granular.open(tmp_path), shuffle=False), "x", size)
    remote = Window(Epochs(granular.open(bucket), shuffle=False), "x", size)
    for step in range(6):
        proxy.reset()
        np.testing.assert_array_equal(frames(remote(step)["x"]), frames(local(step)["x"]))
        fetched, count = sum(each.received for each in proxy.requests), len(proxy.requests)
        # The first window of a record also reads its header.
        assert fetched < (400_000 if step < 2 else 250_000)
        assert count <= (10 if step < 2 else 2 if "mp4" in name else 5)
    batches = [next(granular.Loader(source, 4, workers=0))["x"] for source in (local, remote)]
    np.testing.assert_array_equal(*map(frames, batches))


def test_damage_beside_a_window_does_not_reach_it(bucket, s3, tmp_path):
    with granular.DatasetWriter(tmp_path, {"x": "mp4"}) as writer:
        writer.append({"x": (file := noisy_mp4())})
    wanted = granular.open(tmp_path)[0, {"x": slice(1)}]["x"]
    objects = {f"{bucket}/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    objects[f"{bucket}/x.bag"] = objects[f"{bucket}/x.bag"].replace(file[25_000:25_016], bytes(16))
    s3.pipe(objects)
    reader = granular.open(bucket)
    np.testing.assert_array_equal(reader[0, {"x": slice(1)}]["x"], wanted)
    with pytest.raises(granular.CorruptBagError, match="checksum"):
        reader[0, {"x": slice(10)}]
