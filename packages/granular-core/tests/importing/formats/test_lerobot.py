"""LeRobot's datasets, in the layouts of versions 2.1 and 3.0."""

import io
import json

import numpy as np
import pytest

import granular
from granular import sources
from granular.tools import import_data

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
av = pytest.importorskip("av")
pytest.importorskip("granular_codecs")

LENGTHS, FPS, TOP = [5, 8, 3], 30, "observation.images.top"
STARTS = np.cumsum([0, *LENGTHS]).tolist()
TASKS = ["Pick up the cube.", "Put it down."]
ACTIONS = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)
AV1, H264 = ("libsvtav1", {"g": "2", "preset": "12"}), ("libx264", {"g": "30", "bf": "2"})


def video(start, stop, codec):
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream(codec[0], FPS, dict(codec[1]))
        stream.width = stream.height = 64
        for at in range(start, stop):
            pixels = np.zeros((64, 64, 3), np.uint8) + np.uint8([200, 90, 30])
            pixels[8:40, at : at + 9] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file.getvalue()


def joined(files):
    """Put videos one after another, without encoding them again."""
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        for number, content in enumerate(files):
            with av.open(io.BytesIO(content)) as part:
                stream = part.streams.video[0]
                if not number:
                    copy = output.add_stream_from_template(stream, opaque=True)
                shift = int(STARTS[number] / stream.time_base / FPS)
                for packet in [packet for packet in part.demux(stream) if packet.size]:
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = copy
                    output.mux(packet)
    return file.getvalue()


def parquet(table, **options):
    pq.write_table(pa.table(table), file := io.BytesIO(), **options)
    return file.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def corpus(version, codec=H264, features=None, **columns):
    frames = np.concatenate([np.arange(length) for length in LENGTHS])
    steps = pa.table(
        {
            "action": pa.FixedSizeListArray.from_arrays(ACTIONS.ravel(), 2),
            "observation.state": [[n, 0.5] for n in range(16)],
            "timestamp": np.float32(frames / FPS),
            "frame_index": frames,
            "episode_index": np.repeat(range(3), LENGTHS),
            "task_index": [0] * 9 + [1] * 7,
        }
        | columns
    )
    vector = {"dtype": "float32", "shape": [2]}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2}
    info["splits"] = {"train": "0:2", "test": "2:3"}
    info["features"] = {TOP: {"dtype": "video"}, "action": vector, "observation.state": vector}
    info["features"] |= features or {}
    episodes = [
        {"episode_index": n, "tasks": tasks, "length": LENGTHS[n]}
        for n, tasks in enumerate([TASKS[:1], TASKS, TASKS[1:]])
    ]
    clips = [video(*STARTS[n : n + 2], codec) for n in range(3)]
    files = {"README.md": b"A robot.", "meta/stats.json": b'{"action": {"std": [NaN, 1]}}'}
    if version == "v2.1":
        name = "chunk-{episode_chunk:03d}/%sepisode_{episode_index:06d}"
        info["data_path"] = f"data/{name % ''}.parquet"
        info["video_path"] = f"videos/{name % '{video_key}/'}.mp4"
        for n in range(3):
            fields = {"episode_chunk": n // 2, "episode_index": n, "video_key": TOP}
            files[info["data_path"].format(**fields)] = parquet(steps[STARTS[n] : STARTS[n + 1]])
            files[info["video_path"].format(**fields)] = clips[n]
        stats = [{"episode_index": n, "stats": {"action": {"count": [n]}}} for n in range(3)]
        files["meta/episodes.jsonl"] = lines(episodes)
        files["meta/episodes_stats.jsonl"] = lines(stats)
        files["meta/tasks.jsonl"] = lines({"task_index": n, "task": TASKS[n]} for n in range(2))
    else:
        name = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        info["data_path"] = f"data/{name}.parquet"
        info["video_path"] = f"videos/{{video_key}}/{name}.mp4"
        for n, episode in enumerate(episodes):
            place = {"chunk_index": 0, "file_index": 0, "from_timestamp": STARTS[n] / FPS}
            place["to_timestamp"] = STARTS[n + 1] / FPS
            episode |= {f"videos/{TOP}/{key}": value for key, value in place.items()}
            episode |= {"data/chunk_index": 0, "data/file_index": n // 2, "stats/action/count": [n]}
        files["data/chunk-000/file-000.parquet"] = parquet(steps[:13], row_group_size=3)
        files["data/chunk-000/file-001.parquet"] = parquet(steps[13:])
        files[f"videos/{TOP}/chunk-000/file-000.mp4"] = joined(clips)
        files["meta/episodes/chunk-000/file-000.parquet"] = parquet(pa.Table.from_pylist(episodes))
        files["meta/tasks.parquet"] = parquet({"task_index": [0, 1], "__index_level_0__": TASKS})
    return files | {"meta/info.json": json.dumps(info, indent=4).encode()}


def frames_of(files):
    decode = granular.decoders["video"]
    return np.concatenate([decode(files[name]) for name in files if name.endswith(".mp4")])


@pytest.mark.parametrize(("version", "codec"), [("v2.1", H264), ("v3.0", H264), ("v3.0", AV1)])
def test_episodes_have_their_steps_and_frames(make, tmp_path, version, codec):
    files = corpus(version, codec)
    found = import_data(make(tmp_path / "in", files), tmp_path / "out", workers=int(codec is AV1))
    reader, frames = granular.open(tmp_path / "out"), frames_of(files)
    assert (found.format, found.skipped) == ("lerobot", [("README.md", "not lerobot")])
    for n, row in enumerate(reader):
        steps = slice(*STARTS[n : n + 2])
        assert np.array_equal(row[TOP], frames[steps])
        assert np.array_equal(row["action"], ACTIONS[steps])
        assert {row[k].dtype.name for k in ("action", "observation.state", "timestamp")} == {
            "float32"
        }
        assert row["task"] == ([TASKS[0]] * 9 + [TASKS[1]] * 7)[steps]
        assert (row["episode_index"], row["stats"]) == (n, {"action": {"count": [n]}})
    assert reader[:]["split"] == ["train", "train", "test"] and reader[1]["tasks"] == TASKS
    assert reader.attrs["fps"] == FPS and reader.attrs["meta/stats.json"]["action"]["std"][1] == 1
    assert np.array_equal(reader[1, {TOP: np.s_[2:4]}][TOP], frames[7:9])
    uneven = [key for key, name in reader.spec.items() if name in ("array", "video")]
    with granular.Loader(reader, 3, ragged=uneven) as loader:
        assert next(loader)[TOP].shapes[:, 0].tolist() == LENGTHS
    keys = [TOP, "action", "frame_index", "task"]
    with granular.Loader(sources.Window(sources.Select(reader, keys), keys, 3), 3) as loader:
        batch = next(loader)
    steps = batch["frame_index"] + np.c_[STARTS[:3]]
    assert np.array_equal(batch[TOP], frames[steps])
    assert np.array_equal(batch["action"], ACTIONS[steps])


@pytest.mark.parametrize("codec", [AV1, ("libx264", {"g": "4", "bf": "0"})])
def test_an_episode_may_start_between_key_frames(make, tmp_path, codec):
    files = corpus("v3.0") | {f"videos/{TOP}/chunk-000/file-000.mp4": video(0, 16, codec)}
    import_data(make(tmp_path / "in", files), tmp_path / "out", workers=0)
    reader, frames = granular.open(tmp_path / "out"), frames_of(files)
    assert [len(clip) for clip in reader[:][TOP]] == LENGTHS
    assert np.array_equal(np.concatenate(reader[:][TOP]), frames)
    assert np.array_equal(reader[1, {TOP: np.s_[1:3]}][TOP], frames[6:8])


def test_a_cut_that_would_change_frames_is_refused(load, make, tmp_path):
    codec = "libx264", {"x264-params": "bframes=2:b-adapt=0:scenecut=0"}
    files = corpus("v3.0") | {f"videos/{TOP}/chunk-000/file-000.mp4": video(0, 16, codec)}
    with pytest.raises(ValueError, match=r"episode 0: .* the next episode.*--skip-broken"):
        load(make(tmp_path / "in", files))


def test_images_text_and_numbers_that_the_declared_dtype_would_round(load, make, picture, tmp_path):
    images = [picture("PNG") + bytes([n]) for n in range(16)]
    columns = {"wrist": [{"bytes": image, "path": "frame.png"} for image in images]}
    columns |= {"note": ["007"] * 16, "observation.state": [[0.5, 1.0]] * 15 + [[0.1, 1.0]]}
    files = corpus("v3.0", features={"wrist": {"dtype": "image"}}, **columns)
    reader = load(make(tmp_path / "in", files))[1]
    assert (reader[1]["wrist"], reader[2]["note"]) == (images[5:13], ["007"] * 3)
    assert reader[2]["observation.state"][-1, 0] == 0.1
    assert reader[0]["observation.state"].dtype == np.float64


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mp4", None, "its video .* is not among the files"),
        ("mp4", lambda: video(0, 7, H264), "it has 8 steps, but 7 frames"),
        ("mp4", lambda: video(0, 8, H264)[:900], "mp4 cannot be read"),
        ("parquet", None, "no file has its steps"),
        ("parquet", lambda: parquet({"episode_index": [1]}), "1 steps, but meta/ gives it 8"),
    ],
)
def test_an_episode_that_is_not_whole_is_broken(load, make, tmp_path, name, content, message):
    files = corpus("v2.1")
    [path] = [path for path in files if path.endswith(f"episode_000001.{name}")]
    del files[path]
    source = make(tmp_path / "in", files | ({path: content()} if content else {}))
    with pytest.raises(ValueError, match=f"episode 1: .*{message}.*--skip-broken"):
        load(source)
    assert load(source, skip_broken=True)[1][:]["episode_index"] == [0, 2]


def test_nothing_else_is_taken_or_dropped(load, make, tmp_path):
    files = corpus("v2.1")
    source = make(tmp_path / "in", files | {"videos/more.mp4": video(0, 1, H264)})
    with pytest.raises(ValueError, match=r"more\.mp4 would be left out.*--skip-unused"):
        load(source)
    assert len(load(source, skip_unused=True)[1]) == 3
    with pytest.raises(ValueError, match="LeRobot"):
        load(source, format="parquet")
    make(tmp_path, {"outside.mp4": video(0, 5, H264)})
    info = json.loads(files["meta/info.json"]) | {"video_path": "../outside.mp4"}
    make(source, {"meta/info.json": json.dumps(info).encode()})
    with pytest.raises(ValueError, match="not among the files"):
        load(source, skip_unused=True)


def test_several_datasets_and_an_import_that_goes_on(load, make, tmp_path):
    make(tmp_path / "in" / "a", corpus("v2.1"))
    source = make(tmp_path / "in" / "b", corpus("v3.0")).parent

    def interrupt(done, total):
        if total and done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_data(source, tmp_path / "out", workers=0, progress=interrupt)
    assert import_data(source, tmp_path / "out", workers=0).written == 2
    resumed, whole = granular.open(tmp_path / "out"), load(source)[1]
    assert (resumed.id, resumed.attrs) == (whole.id, whole.attrs)
    assert resumed[:]["path"] == list("aaabbb")


def test_a_dataset_of_another_rate_can_be_appended(make, tmp_path):
    files = corpus("v2.1")
    for name, fps in ("a", FPS), ("b", 10):
        info = json.dumps(json.loads(files["meta/info.json"]) | {"fps": fps}).encode()
        source = make(tmp_path / name, files | {"meta/info.json": info})
        import_data(source, tmp_path / "out", workers=0, append=True)
    reader = granular.open(tmp_path / "out")
    assert reader.take(range(6), ["fps"])["fps"].tolist() == [FPS] * 3 + [10] * 3
    assert "fps" not in reader.attrs and reader.attrs["meta/info.json_2"]["fps"] == 10
