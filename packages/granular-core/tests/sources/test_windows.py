import json
import pickle
import random
import tracemalloc

import numpy as np
import pytest

import granular
from granular import Bucket, Loader, sources, tools
from granular.datasets.read.column import Column
from granular.loading.read import StepReader

SPEC = {"id": "int", "obs": "array[]", "act": "array", "t": "int[]", "text": "utf8"}


def episodes_of(lengths):
    return [
        {
            "id": number,
            "obs": [np.full(2, 100 * number + t, np.int16) for t in range(length)],
            "act": np.arange(3 * length, dtype=np.float32).reshape(-1, 3) + number,
            "t": [100 * number + t for t in range(length)],
            "text": "".join(chr(0x3B1 + t % 20) for t in range(length)),
        }
        for number, length in enumerate(lengths)
    ]


def every_window(episodes, keys, size, stride=1, offsets=None, pad=False):
    """What Windows should give, by plain loops."""
    wanted = {key: (offsets or {}).get(key, 0) for key in keys}
    wanted = {k: range(o, o + size) if isinstance(o, int) else o for k, o in wanted.items()}
    reach = [offset for own in wanted.values() for offset in own]
    windows = []
    for episode in episodes:
        length = len(episode[keys[0]])
        steps = [t for t in range(length) if pad or all(0 <= t + o < length for o in reach)]
        for t in steps[::stride]:
            window = dict(episode)
            for key, own in wanted.items():
                items = [episode[key][min(max(t + o, 0), length - 1)] for o in own]
                join = {str: "".join, np.ndarray: np.array, list: list}[type(episode[key])]
                window[key] = join(items)
                if pad:
                    window[f"{key}_mask"] = np.array([0 <= t + o < length for o in own])
            windows.append(window)
    return windows


def random_case(seed):
    rng = random.Random(seed)
    episodes = episodes_of([40, *(rng.choice([0, 1, 2, 5, 9, 23]) for _ in range(5))])
    rng.shuffle(episodes)
    keys = rng.sample(["obs", "act", "t", "text"], rng.randint(1, 4))
    choices = [-2, 3, [0], [-1, 0], range(1, 5), range(-6, 1, 3), [2, 0, -3], [1, 1, 3]]
    offsets = {key: rng.choice(choices) for key in keys if rng.random() < 0.6}
    options = {"stride": rng.choice([1, 1, 2, 5]), "offsets": offsets, "pad": rng.random() < 0.5}
    return rng, episodes, keys, rng.randint(1, 6), options


def rows_of(batch):
    columns = [[np.asarray(value).tolist() for value in batch[key]] for key in sorted(batch)]
    return list(map(repr, zip(*columns, strict=True)))


def as_rows(points):
    return rows_of({key: [point[key] for point in points] for key in points[0]})


@pytest.mark.parametrize("seed", range(16))
def test_windows_equal_those_of_a_loop(seed, tmp_path, write, plain):
    _, episodes, keys, size, options = random_case(seed)
    reader = granular.open(write(tmp_path / "d", SPEC, episodes, shardlen=4))
    expected = plain(every_window(episodes, keys, size, **options))
    for data in episodes, reader, sources.Transform(reader, dict):
        windows = sources.Windows(data, keys, size, **options)
        assert plain(list(windows)) == expected
    windows = pickle.loads(pickle.dumps(sources.Windows(reader, keys, size, **options)))
    tools.save(windows, tmp_path / "saved")
    assert plain(list(granular.open(tmp_path / "saved"))) == expected


@pytest.mark.parametrize("seed", range(16))
def test_each_window_comes_once_across_ranks_and_resumes(seed, tmp_path, write):
    rng, episodes, keys, size, options = random_case(seed)
    reader = granular.open(write(tmp_path / "d", SPEC, episodes))
    kept = ["id", *keys, *(f"{key}_mask" for key in keys if options["pad"])]
    expected = [{k: w[k] for k in kept} for w in every_window(episodes, keys, size, **options)]
    state, seen, ended = None, [], False
    while not ended:
        windows = sources.Windows(rng.choice([reader, reader.copy()]), keys, size, **options)
        source = sources.Epochs(sources.Select(windows, kept), seed=seed, epochs=1)
        if rng.random() < 0.3:
            source = sources.Transform(source, dict)
        count, batch = rng.randint(1, 3), rng.randint(1, 5)
        ragged = [key for key in kept if key not in ("id", "text") and rng.random() < 0.3]
        ranks = [
            Loader(source, batch, workers=0, shard_id=rank, num_shards=count, ragged=ragged)
            for rank in range(count)
        ]
        for loader in ranks:
            loader.load(state or {"step": 0})
            for _ in range(2):
                seen += rows_of(next(loader, {}))
        state, ended = json.loads(json.dumps(ranks[0].save())), ranks[0].at_end
    assert sorted(seen) == sorted(as_rows(expected))


def test_a_loader_reads_windows_by_column_and_decodes_only_their_items(
    tmp_path, write, monkeypatch
):
    path = write(tmp_path / "d", SPEC, episodes_of([60, 70]))
    options = {"offsets": {"obs": [-40, -20, 0], "t": range(8)}, "pad": True}
    windows = sources.Windows(granular.open(path), ["obs", "act", "t"], 4, **options)
    monkeypatch.delattr(StepReader, "_by_row")
    batch = next(Loader(sources.Epochs(windows), 100))
    assert batch["obs"].shape == (100, 3, 2) and batch["t_mask"].shape == (100, 8)

    decoded, each = [], Column.each

    def count(column, records, *rest):
        decoded.append((column.key, len(records)))
        return each(column, records, *rest)

    monkeypatch.setattr(Column, "each", count)
    assert sources.Select(windows, ["obs", "t"])[50]["obs"][0][0] == 10
    assert sorted(decoded) == [("obs", 3), ("t", 8)]


def test_windows_stack_with_other_sources(tmp_path, write, plain):
    episodes = episodes_of([12, 3, 9])
    reader = granular.open(write(tmp_path / "d", SPEC, episodes))
    both = sources.Concat([reader, sources.Subset(reader, [2])])
    expected = every_window([*episodes, episodes[2]], ["t"], 5, pad=True)
    padded = sources.Windows(both, "t", 5, pad=True)
    assert plain(list(padded)) == plain(expected)
    twice = sources.Windows(padded, ["t", "t_mask"], 2)
    assert plain(list(twice)) == plain(every_window(expected, ["t", "t_mask"], 2))
    cropped = sources.Window(reader, ["t", "obs"], 6)
    inner = sources.Windows(cropped, ["t", "obs"], 2, offsets={"obs": [-2, 0]})
    expected = every_window(list(cropped), ["t", "obs"], 2, offsets={"obs": [-2, 0]})
    again = sources.Epochs(inner, shuffle=False, epochs=2)
    assert plain(list(again)) == plain(expected * 2)
    loader = Loader(sources.Select(padded, "t"), 64, plan=Bucket("t", budget=15))
    assert {len(batch["t"]) for batch in loader} == {3}


def test_a_sound_is_padded_with_silence():
    sounds = [{"audio": {"samples": np.arange(1, 6), "rate": 8}}]
    first, last = sources.Windows(sounds, "audio", 3, stride=3, pad=True)
    assert first["audio"]["samples"].tolist() == [1, 2, 3] and last["audio"]["rate"] == 8
    assert last["audio"]["samples"].tolist() == [4, 5, 0]
    assert last["audio_mask"].tolist() == [True, True, False]


def test_padding_items_can_be_changed_one_by_one(tmp_path, write):
    reader = granular.open(write(tmp_path / "d", SPEC, episodes_of([1])))
    frames = sources.Windows(reader, "obs", 3, pad=True)[0]["obs"]
    for frame in frames:
        frame += 1
    assert np.array(frames).tolist() == [[1, 1]] * 3


def test_memory_does_not_grow_with_the_windows():
    tracemalloc.start()
    windows = sources.Windows([{"t": range(10**10)}] * 100, "t", 4)
    last = windows[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(windows) == 100 * (10**10 - 3) and last["t"][-1] == 10**10 - 1
    assert peak < 1e6


def test_a_state_belongs_to_the_lengths_and_the_options():
    def loader(lengths=(5, 9), **options):
        rows = [{"t": np.arange(length)} for length in lengths]
        return Loader(sources.Epochs(sources.Windows(rows, "t", 2, **options), 6), 2)

    for other in loader((9, 5)), loader(stride=2), loader(pad=True), loader(offsets={"t": 1}):
        with pytest.raises(ValueError, match="different order"):
            other.load(loader().save())


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (["t", "short"], {}, "'t', of length 4, with 'short', of length 3, in episode 0"),
        ("t", {"offsets": {"t": [-2, 2]}}, "spans 5 items, but the longest episode has 4"),
        ("t", {"offsets": {"short": 1}}, "Add it to the keys"),
        ("t", {"offsets": {"t": []}}, "no offsets"),
        ("t", {"offsets": {"t": [-0.1, 0]}}, "offset of 't' must be an integer"),
        ("t", {"offsets": [0, 1]}, "must be a dict"),
        ("t", {"stride": 0}, "stride must be at least 1"),
        ("t", {"pad": "zero"}, "True or False"),
        ("short", {"pad": True}, "have that key"),
        ("absent", {}, "the keys are"),
    ],
)
def test_mistakes_are_refused(keys, options, message):
    rows = [{"t": [0, 1, 2, 3], "short": [0, 1, 2], "short_mask": 0}]
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        sources.Windows(rows, keys, 2, **options)


def test_an_endless_source_and_a_changing_length_are_refused():
    rows = [{"t": [0, 1, 2, 3]}]
    with pytest.raises(TypeError, match="Put Epochs around Windows"):
        sources.Windows(sources.Epochs(rows), "t", 2)
    stops = iter([4, 3])
    cropped = sources.Transform(rows, lambda row: {"t": row["t"][: next(stops)]})
    with pytest.raises(ValueError, match="belongs outside Windows"):
        sources.Windows(cropped, "t", 2)[0]
