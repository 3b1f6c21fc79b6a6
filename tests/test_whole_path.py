import json
import subprocess
import sys

import numpy as np
import torch
from PIL import Image

import granular
import matchbox
from granular import sources

SPEC = {"foo": "int", "bar": "utf8[]", "baz": "msgpack", "abc": "jpg", "xyz": "array"}


def datapoint(i):
    return {
        "foo": i,
        "bar": [f"word {j}" for j in range(i % 7)],
        "baz": {"a": i},
        "abc": np.full((60, 80, 3), 5 * i, np.uint8),
        "xyz": np.arange(4 * (1 + i % 5), dtype=np.float32).reshape(-1, 4) + i,
    }


def write(path):
    with granular.ShardedDatasetWriter(path, SPEC, granular.encoders, shardlen=16) as writer:
        for i in range(50):
            writer.append(datapoint(i))
    return granular.ShardedDatasetReader(path, granular.decoders)


def test_write_read_load_and_resume(tmp_path):
    reader = write(tmp_path)
    assert (len(reader), reader.shards, reader.spec) == (50, 4, SPEC)
    assert reader[6, {"foo": True, "bar": range(2, 4), "abc": False}] == {
        "foo": 6,
        "bar": ["word 2", "word 3"],
    }
    assert reader.available(6) == {**dict.fromkeys(SPEC, True), "bar": range(6)}
    np.testing.assert_equal(reader[6, reader.available(6)], datapoint(6))

    def loader(workers):
        source = sources.Transform(
            sources.Epochs(reader, seed=3),
            lambda x, seed: {**x, "noise": np.random.default_rng(seed).random()},
        )
        return granular.Loader(source, 8, workers=workers, ragged=["xyz"])

    def rows(batches, count):
        return [
            {key: column[j] for key, column in batch.items() if key != "baz"}
            | {"baz": {"a": batch["baz"]["a"][j]}}
            for batch in (next(batches) for _ in range(count))
            for j in range(8)
        ]

    with loader(64) as first:
        assert first.executor == "process"
        before = rows(iter(first), 4)
        state = json.loads(json.dumps(first.save()))
        after = rows(first, 9)
    assert (state["step"], state["seed"]) == (32, 3)
    stream = before + after
    assert sorted(row["foo"] for row in stream[:50]) == list(range(50))
    assert [row["foo"] for row in stream[:50]] != [row["foo"] for row in stream[50:100]]
    for step, row in enumerate(stream):
        noise = np.random.default_rng([0, step]).random()
        np.testing.assert_equal(row, {**datapoint(row["foo"]), "noise": noise})
    for workers in 64, 0:
        with loader(workers) as resumed:
            resumed.load(state)
            np.testing.assert_equal(rows(iter(resumed), 9), after)


def test_loaded_batches_give_the_loops_values_and_gradients(tmp_path):
    torch.manual_seed(0)
    cell = torch.nn.RNNCell(4, 4)

    def plain(x):
        h = x.new_zeros(x.size(0), x.size(-1))
        for step in x.unbind(1):
            h = cell(step / 50, h)
        return h

    batched = matchbox.batch(plain)
    seen = []
    for batch in matchbox.data.batches(granular.Loader(write(tmp_path), 16, ragged=["xyz"])):
        indices = [int(i) for i in batch["foo"].examples()]
        examples = [torch.from_numpy(datapoint(i)["xyz"])[None] for i in indices]
        results = batched(batch["xyz"]).examples(), [plain(x) for x in examples]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(batched(examples[0]), results[1][0])
        weights = list(cell.parameters())
        torch.testing.assert_close(*(torch.autograd.grad(sum(r).sum(), weights) for r in results))
        seen += indices
    assert seen == list(range(50))


def test_granular_imports_nothing_heavy():
    script = "import sys, granular; print({'torch', 'PIL', 'matchbox'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_extend_stores_media_as_append_does(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)
    images = [Image.fromarray(pixels).quantize(16), torch.from_numpy(pixels)[2:], pixels[::2]]
    with granular.DatasetWriter(tmp_path, {"image": "png"}) as writer:
        writer.extend({"image": image} for image in images)
        for image in images:
            writer.append({"image": image})
    records = granular.open(tmp_path, None)[:]["image"]
    assert records[:3] == records[3:]


def test_a_reader_is_a_torch_dataset(tmp_path):
    subset = torch.utils.data.Subset(write(tmp_path), [9, 2, 40, 7])
    loader = torch.utils.data.DataLoader(subset, 2, num_workers=1, collate_fn=matchbox.data.collate)
    found = [x[0].numpy() for batch in loader for x in batch["xyz"].examples()]
    np.testing.assert_equal(found, [datapoint(i)["xyz"] for i in subset.indices])


def test_a_reader_loads_after_its_with_block(tmp_path):
    with write(tmp_path) as reader:
        assert len(reader) == 50
    with granular.Loader(sources.Epochs(reader, shuffle=False), 3, ragged=["xyz"]) as loader:
        assert next(loader)["foo"].tolist() == [0, 1, 2]
