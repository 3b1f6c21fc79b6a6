import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import granular
from granular import Loader, sources, tools
from granular_cli import main

SPEC = {"action": "array", "state": "array[]", "reward": "float[]", "score": "float?"}
LEVELS = [0.01, 0.5, 0.99]


def episodes(count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "action": rng.normal([1e6, 0, -3], [1, 0, 9], (length, 3)),
            "state": list(rng.integers(-300, 300, (length, 2), np.int16)),
            "reward": rng.random(length).tolist(),
            "score": None if length % 3 == 0 else float(length),
        }
        for length in rng.integers(0, 20, count)
    ]


def assert_describes(stats, numbers):
    """Compare with NumPy, given a row for each step."""
    numbers = np.asarray(numbers, np.float64)
    numbers[np.isinf(numbers)] = np.nan
    assert stats["count"] == np.isfinite(numbers).sum(0).tolist() and stats["rank_error"] == 0
    for name in "mean", "std", "min", "max":
        assert stats[name] == pytest.approx(getattr(np, f"nan{name}")(numbers, 0).tolist(), 1e-8)
    for level in LEVELS:
        expected = np.nanquantile(numbers, level, 0).tolist()
        assert stats["quantiles"][str(level)] == pytest.approx(expected, 1e-12)


def stored(path, **options):
    return granular.open(path, **options).attrs.get("key_stats", {})


@pytest.mark.parametrize("shards", [{}, {"shardlen": 7}])
def test_each_feature_is_described_over_all_steps_of_a_split(anywhere, write, shards):
    rows = episodes(40)
    for row in rows[::3]:
        row["action"][1::4, 2], row["action"][:1, 0] = np.nan, np.inf
    reader = granular.open(write(anywhere, SPEC, rows, attrs={"fps": 30}, **shards))
    train, _ = sources.split(reader, [3, 1])
    loader = Loader(sources.Epochs(sources.Select(train, "score")), 4)
    next(loader)
    found = tools.stats(train, list(SPEC))
    for key in "action", "state", "reward":
        assert_describes(found[key], [step for row in train for step in row[key]])
    scores = [row["score"] for row in train]
    assert_describes(found["score"], scores)
    assert (found["score"]["missing"], found["score"]["datapoints"]) == (scores.count(None), 30)
    assert found["action"]["missing"] == sum((~np.isfinite(r["action"])).sum() for r in train)
    assert found["action"]["std"][1] == 0

    again = granular.open(anywhere)
    assert again.attrs == reader.attrs == {"fps": 30, "key_stats": found}
    assert not tools.verify(anywhere).damage
    resumed = Loader(sources.Epochs(sources.Select(sources.split(again, [3, 1])[0], "score")), 4)
    resumed.load(loader.save())
    assert next(resumed) == next(loader)


def test_statistics_last_as_long_as_the_values(tmp_path, write):
    path = write(tmp_path / "d", SPEC, episodes(9), shardlen=4)
    found = tools.stats(path, ["action", "score"]) | tools.stats(path, "reward")
    assert (
        granular.ShardedDatasetReader(path, shardstart=1, shardstep=2).attrs["key_stats"] == found
    )
    tools.index(path)
    tools.drop_columns(path, ["state"])
    tools.rename_columns(path, {"action": "act"})
    tools.add_columns(
        path, lambda batch: {"score": [1.0] * len(batch["score"])}, overwrite=True, workers=0
    )
    assert stored(path) == {"act": found["action"], "reward": found["reward"]}

    reader = granular.open(path)
    tools.save(sources.Subset(reader, range(5)), tmp_path / "part")
    assert not stored(tmp_path / "part")
    other = write(tmp_path / "other", {"reward": "int"}, [{"reward": 1}] * 9)
    joined = granular.join(reader, granular.open(other))
    assert list(joined.attrs["key_stats"]) == ["act"]
    assert tools.stats(joined, "reward") == stored(other) != {}

    write(path, reader.spec, [reader[0] | {"reward": []}], shardlen=4, append=True)
    assert "key_stats" not in granular.open(path).attrs
    with pytest.raises(ValueError, match="has changed since it was opened"):
        tools.stats(reader, "act")


def test_several_writers_and_ranks_lose_nothing(tmp_path, write):
    path = tmp_path / "d"
    for start in 0, 1:
        write(path, SPEC, episodes(6, start), shardlen=3, shardstart=start, shardstep=2)
    before = granular.open(path).versions()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: tools.stats(path, key), SPEC))
    assert stored(path).keys() == SPEC.keys() and granular.open(path).versions() == before
    with granular.ShardedDatasetWriter(path, SPEC, shardlen=3, append=True) as writer:
        writer.append(episodes(1)[0])
        assert not stored(path)
        with pytest.raises(OSError, match="A writer has not closed"):
            tools.stats(path, "action")


@pytest.mark.parametrize("order", ["random", "sorted"])
def test_many_numbers_take_flat_memory_and_keep_their_error_bound(order):
    numbers = np.random.default_rng(0).lognormal(0, 2, 6_000_000).astype(np.float32)
    ranked = np.sort(numbers)
    blocks = (ranked if order == "sorted" else numbers).reshape(-1, 5000)
    rows = [{"x": block} for block in blocks]
    tracemalloc.start()
    found = tools.stats(rows, "x", axis=None, store=False)["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 and 0 < found["rank_error"] < 2e-4
    assert found["std"] == pytest.approx(numbers.std(dtype=np.float64), 1e-10)
    for level, value in found["quantiles"].items():
        assert abs(ranked.searchsorted(value) / len(ranked) - float(level)) <= found["rank_error"]


def test_the_axis_of_the_features():
    def mean(values, **options):
        return tools.stats([{"x": x} for x in values], "x", store=False, **options)["x"]["mean"]

    vectors = [np.array([1, 10]), np.array([3, 30])]
    assert mean(vectors) == [2, 20] and mean(vectors, axis=None) == 11
    assert mean([*vectors, np.array([11])]) == 11
    assert mean([[1, 10], [3, 30]]) == mean([[1, None, 10], [], [3, 30]]) == 11
    assert mean([[1, 10], [3, 30]], axis=0) == [2, 20]
    assert mean([True, False, True, True]) == 0.75
    assert mean([np.array([1, np.nan])]) == [1, None]
    assert mean([{"samples": np.array([1, 3]), "rate": 8}] * 2) == 2
    spectra = [np.array([[1, 1], [5, 5]]), np.array([[4], [2]])]
    assert mean(spectra, axis=0) == mean([spectra], axis=1) == [2, 4]
    with pytest.raises(ValueError, match="Name their axis"):
        mean(spectra)


def test_what_cannot_be_described_or_stored_is_refused(tmp_path, write):
    rows, spec = (
        [{"x": 1.0, "name": "a", "gap": None}],
        {"x": "float", "name": "utf8", "gap": "int?"},
    )
    reader = granular.open(write(tmp_path / "d", spec, rows))
    bare = granular.open(write(tmp_path / "bare", spec, rows, checksums=False))
    for source, key, options, message in [
        (reader, "name", {}, "need real numbers"),
        (reader, "gap", {}, "no finite number"),
        (reader, "absent", {}, "the keys are"),
        (reader, "x", {"axis": 0}, "no axis 0"),
        (reader, "x", {"quantiles": [99]}, "from 0 to 1"),
        (sources.Epochs(reader), "x", {}, "never ends"),
        (sources.Transform(reader, dict), "x", {}, "store=False"),
        (sources.Concat([reader, bare]), "x", {}, "store=False"),
        (bare, "x", {}, "granular index"),
    ]:
        with pytest.raises((TypeError, ValueError, KeyError), match=message):
            tools.stats(source, key, **options)
    assert not stored(tmp_path / "d")


def test_the_command(tmp_path, write, capsys):
    rows = [{"v": np.array([i, 2 * i]), "n": i} for i in range(3)]
    path = str(write(tmp_path / "d", {"v": "array", "n": "int"}, rows))
    main(["stats", path, "v", "n", "--no-store"])
    lines = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert lines[1:] == [["v[0]", "3", "1"], ["v[1]", "3", "2"], ["n", "3", "1"]]
    assert not stored(path)
    main(["stats", path, "v", "--json"])
    assert json.loads(capsys.readouterr().out) == stored(path) != {}


@pytest.mark.parametrize("weights", [[1, 1], [3, 1]])
def test_a_look_at_held_out_data_leaves_the_stored_statistics(tmp_path, weights):
    with granular.DatasetWriter(tmp_path, {"n": "int"}) as writer:
        writer.extend({"n": 2**n} for n in range(8))
    train, held_out = sources.split(granular.open(tmp_path), weights)
    first = tools.stats(train, "n")
    assert tools.stats(train, "n") == first
    with pytest.raises(ValueError, match=r"store=False.*overwrite=True"):
        tools.stats(held_out, "n")
    assert granular.open(tmp_path).attrs["key_stats"] == first
    second = tools.stats(held_out, "n", overwrite=True)
    assert granular.open(tmp_path).attrs["key_stats"] == second != first
