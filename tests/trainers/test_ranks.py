"""Lightning and accelerate on real processes, which runs.py starts, kills and resumes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("accelerate")
pytest.importorskip("lightning")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks ranks"),
    pytest.mark.timeout(600),
]

IDS = list(range(17))
XS = [torch.full((1, 1 + i % 4, 2), i / 10) for i in IDS]
TRAINERS = ["lightning", "accelerate"]


@pytest.fixture
def seen(tmp_path):
    """Return what each rank of a run saw."""
    folder = tmp_path
    env = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    script = Path(__file__).with_name("runs.py")
    subprocess.run([sys.executable, script, folder], cwd=folder, env=env, check=True)
    return lambda name: [torch.load(file) for file in sorted(folder.glob(f"{name}-?.pt"))]


def check_loaders_in_a_group(first, second):
    for name in ("automatic", "automatic before", "by default", "workers"):
        assert first[name] == [IDS[:4], IDS[8:12], [16]]
        assert second[name] == [IDS[4:8], IDS[12:16], []]
    for rank in (first, second):
        assert [i for batch in rank["whole"] for i in batch] == IDS
        assert rank["whole by default"] == rank["whole"]
        for name in ("untold", "untold before", "only counted"):
            assert 'shard_id="auto"' in rank[name] and "num_shards=1" in rank[name]
    assert "keep_empty=True" in second["too few"]


def check_training(whole, resumed, steps_in_an_update, saved):
    """Each epoch has each example once, and a plain loop over those batches has the same result."""
    steps = list(zip(*(rank["trained"] for rank in whole), strict=True))
    length = len(steps) // 3
    epochs = [steps[start : start + length] for start in range(0, len(steps), length)]
    orders = [[i for step in epoch for batch in step for i in batch] for epoch in epochs]
    assert [sorted(order) for order in orders] == [IDS] * 3
    assert len(set(map(tuple, orders))) == 3

    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in epochs:
        for count, step in enumerate(epoch, 1):
            for batch in step:
                loss = sum((model(XS[i]) - 1).square().mean() for i in batch) / len(batch)
                (loss / len(step) / steps_in_an_update).backward()
            if count % steps_in_an_update == 0 or count == length:
                optimizer.step()
                optimizer.zero_grad()
    for unbroken, rest in zip(whole, resumed, strict=True):
        assert rest["trained"] == unbroken["trained"][saved:]
        assert_close([unbroken["weight"], rest["weight"]], [model.weight.detach()] * 2)


def check_lightning(seen, ranks):
    whole = seen(f"lightning-{ranks}-whole")
    check_training(whole, seen(f"lightning-{ranks}-resumed"), 1, saved=5)
    error = float(torch.cat(XS, 1).square().mean())
    assert [(rank["id"], rank["error"]) for rank in whole] == [pytest.approx((8, error))] * ranks
    assert sorted(i for rank in whole for i in rank["few"]) == [0, 1, 2]


def check_gathering(run):
    for rank in run:
        assert sorted(rank["ids"]) == IDS and rank["plain"] == rank["ids"]
        assert_close(rank["x"], [XS[i] for i in rank["ids"]])


def test_ranks_share_the_data_and_resume_after_a_kill(seen):
    check_loaders_in_a_group(*seen("group"))
    for ranks, length in {1: 5, 2: 3}.items():
        check_lightning(seen, ranks)
        whole = seen(f"accelerate-{ranks}-whole")
        check_training(whole, seen(f"accelerate-{ranks}-resumed"), 2, saved=length + 2)
        check_gathering(whole)
    for trainer in TRAINERS:  # A wrapped DataLoader is shared as a bare one is.
        first, second = (rank["trained"][0] for rank in seen(f"{trainer}-2-torch"))
        assert not {*first} & {*second}
    check_gathering(seen("accelerate-2-torch"))
