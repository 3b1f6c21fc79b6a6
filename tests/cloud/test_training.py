"""examples/distributed.py under torchrun, against a plain loop over the examples."""

import itertools
import os
import re
import runpy
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import granular

ROOT = Path(__file__).resolve().parents[2]
BUDGET, PARTS = 160, 6
STEP = re.compile(r"step (\d+)  loss (\S+)  examples (\d+)  tokens (\d+)  checksum (\w+)")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("training") / "data", np.random.default_rng(0)
    with granular.ShardedDatasetWriter(path, {"tokens": "array"}, shardlen=300) as writer:
        for length in rng.integers(2, 80, 825):
            writer.append({"tokens": (rng.integers(1, 4, length).cumsum() % 32).astype(np.uint8)})
    return path


@pytest.fixture(scope="module")
def looped(data):
    """Each step's figures and the last weights, with no ranks and no batching."""
    example = runpy.run_path(str(ROOT / "examples" / "distributed.py"))
    torch.manual_seed(0)
    model = example["LineModel"]()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    plan, source = granular.Bucket("tokens", budget=BUDGET), granular.open(data)
    source = granular.sources.Epochs(source, epochs=1)
    parts = [
        list(b["tokens"]) for b in granular.Loader(source, BUDGET, ragged=["tokens"], plan=plan)
    ]
    # Some ranks run out of data in the last step, and some steps leave a layer out on some ranks.
    assert len(parts) % PARTS == 1
    kinds = [{len(line) > example["LONG"] for line in part} for part in parts]
    assert any(a == {True} and b == {False} for a, b in itertools.pairwise(kinds))
    steps = {}
    for first in range(0, len(parts), PARTS):
        lines = [line for part in parts[first : first + PARTS] for line in part]
        tokens = sum(len(line) - 1 for line in lines)
        optimizer.zero_grad()
        loss = sum(model(torch.from_numpy(line)[None]) for line in lines) / tokens
        loss.backward()
        optimizer.step()
        steps[len(steps) + 1] = loss.item(), (len(lines), tokens, sum(map(zlib.crc32, lines)))
    assert steps[len(steps) - 1][0] < steps[1][0] / 2
    return steps, model.state_dict()


def train(documented, data, folder, kill_at=None):
    """Run a command of the manual, and return each step's loss and examples, and the checkpoint."""
    _, *options, script, _ = documented
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options]
    command += [ROOT / script, folder, f"--data={data}", f"--budget={BUDGET}", "--save-every=4"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    env = {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    steps = {}
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | env) as launcher:
        try:
            for line in launcher.stdout:
                number, loss, examples, tokens, checksum = STEP.match(line).groups()
                steps[int(number)] = float(loss), (int(examples), int(tokens), int(checksum, 16))
                if int(number) == kill_at:
                    break
            else:
                assert launcher.wait() == 0
        finally:
            if launcher.is_running():
                processes = [launcher, *launcher.children(recursive=True)]
                for process in processes:
                    process.kill()
                psutil.wait_procs(processes, timeout=2)
    return steps, torch.load(folder / "checkpoint.pt", weights_only=True)


def assert_same(steps, expected):
    for number, (loss, examples) in steps.items():
        assert examples == expected[number][1]
        assert loss == pytest.approx(expected[number][0], rel=1e-4)


@pytest.mark.timeout(300)
def test_a_run_killed_on_two_ranks_and_resumed_on_three_equals_one_on_one(
    commands, data, looped, tmp_path
):
    expected, weights = looped
    two, three = commands("docs/guides/clusters.md")
    assert "2" in two and "3" in three
    one = ["1" if word == "2" else word for word in two]
    unbroken, whole = train(one, data, tmp_path / "one")
    assert list(unbroken) == list(expected)
    assert_same(unbroken, expected)

    before, left = train(two, data, tmp_path / "many", kill_at=6)
    assert 4 <= left["step"] < len(expected)
    after, resumed = train(three, data, tmp_path / "many")
    assert list(after) == list(range(left["step"] + 1, len(expected) + 1))
    assert_same(before, unbroken)
    assert_same(after, unbroken)
    for checkpoint in whole, resumed:
        torch.testing.assert_close(checkpoint["model"], weights, rtol=0, atol=2e-4)
    # Adam hides a gradient's scale from the weights, but not from its averages.
    averages = (checkpoint["optimizer"]["state"] for checkpoint in (resumed, whole))
    torch.testing.assert_close(*averages, rtol=1e-2, atol=1e-6)
