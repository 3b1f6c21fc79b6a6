"""States that a release saved still load, and the same batches follow them.

`golden/states.jsonl` was written by running this file as a script with the packages of commit
1cd5cc2 on `PYTHONPATH`. Each line has a case's name, its saved state and each rank's next batches.
Never change that file. To pin a later release, add another beside it.
"""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import granular
from granular import Bucket, Loader, Pack
from granular import sources as s

GOLDEN = Path(__file__).parent / "golden"
POINTS = [{"id": n, "t": [100 * n + t for t in range(1 + 5 * n % 9)]} for n in range(60)]


def record_seed(point, seed):
    return {**point, "id": 1000 * point["id"] + sum(seed)}


def numbered(step):
    return {"id": step, "t": [step]}


SOURCES = {
    "plain": lambda data: data,
    "function": lambda data: numbered,
    "epochs": lambda data: s.Epochs(data, seed=3),
    "epochs in order": lambda data: s.Epochs(data, 17, shuffle=False),
    "two epochs": lambda data: s.Epochs(data, 15, epochs=2),
    "long epochs": lambda data: s.Epochs(numbered, 10**9, seed=1),
    "sample": lambda data: s.Sample(data, seed=2),
    "truncate": lambda data: s.Truncate(data, 7),
    "subset": lambda data: s.Subset(data, np.arange(50) * 7 % 60),
    "subset of a range": lambda data: s.Subset(data, range(59, 3, -1)),
    "split": lambda data: s.split(data, [3, 1], seed=4)[0],
    "transform": lambda data: s.Transform(data, record_seed),
    "seeded transform": lambda data: s.Transform(s.Epochs(data), record_seed, seed=5),
    "select": lambda data: s.Select(s.Epochs(data), ["t", "id"]),
    "window": lambda data: s.Window(s.Epochs(data), "t", 3, seed=6),
    "concat": lambda data: s.Concat([s.Truncate(data, 20), data]),
    "interleave": lambda data: s.Interleave([s.Epochs(data), s.Sample(data)]),
    "mix": lambda data: s.Mix([s.Epochs(data), s.Epochs(data, seed=1)], [0.7, 0.3], seed=7),
    "chain": lambda data: s.Window(
        s.Mix(
            [
                s.Epochs(s.Transform(s.split(data, [1, 1])[1], record_seed), seed=8),
                s.Interleave([s.Sample(s.Truncate(data, 9)), s.Epochs(s.Concat([data, data]))]),
            ],
            [2, 1],
        ),
        "t",
        4,
    ),
}
PLANS = {
    "no plan": None,
    "bucket": Bucket("t", window=20, seed=1),
    "budget": Bucket("t", budget=12, window=20),
    "pack": Pack("t", 11, window=20, seed=2),
}
CASES = [
    *itertools.product(SOURCES, ["no plan"], [1, 3]),
    *itertools.product(["plain", "epochs", "chain"], ["bucket", "budget", "pack"], [1, 3]),
]


def write_datasets(folder):
    spec = {"id": "int", "t": "int[]"}
    with (
        granular.DatasetWriter(folder / "dataset", spec) as whole,
        granular.ShardedDatasetWriter(folder / "shards", spec, shardlen=25) as sharded,
    ):
        for point in POINTS:
            whole.append(point, flush=False)
            sharded.append(point, flush=False)
    return {"list": POINTS} | {name: granular.open(folder / name) for name in ("dataset", "shards")}


def loaders(data, source, plan, ranks):
    options = {"num_shards": ranks, "plan": PLANS[plan], "ragged": ["t"], "workers": 0}
    return [Loader(SOURCES[source](data), 3, shard_id=rank, **options) for rank in range(ranks)]


def take(loader, count):
    return [
        {key: [row.tolist() for row in column] for key, column in batch.items()}
        for batch in itertools.islice(loader, count)
    ]


def run(data, *case):
    """Return the state after two batches, and each rank's next three."""
    ranks = loaders(data, *case)
    for loader in ranks:
        take(loader, 2)
    return {"state": ranks[0].save(), "batches": [take(loader, 3) for loader in ranks]}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("golden"))


LINES = [
    json.loads(line) for file in GOLDEN.glob("*.jsonl") for line in file.read_bytes().splitlines()
]


@pytest.mark.parametrize("kind", ["list", "dataset", "shards"])
@pytest.mark.parametrize("line", LINES, ids=lambda line: "-".join(map(str, line["case"])))
def test_the_same_batches_follow_a_saved_state(datasets, kind, line):
    for loader, batches in zip(
        loaders(datasets[kind], *line["case"]), line["batches"], strict=True
    ):
        loader.load(line["state"])
        assert loader.save().items() >= line["state"].items()
        assert take(loader, 3) == batches


def test_every_case_is_pinned():
    assert {tuple(line["case"]) for line in LINES} == set(CASES)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        kinds = write_datasets(Path(folder)).values()
        for case in CASES:
            first, *others = (run(data, *case) for data in kinds)
            assert all(other == first for other in others)  # So one line serves for all kinds.
            print(json.dumps({"case": case, **first}, separators=(",", ":")))
