"""`index` writes a manifest, unless that would hide a loss."""

import shutil

import pytest

import granular
from granular import tools
from granular_cli import main


def write_share(path, start, step=2):
    writer = granular.ShardedDatasetWriter(
        path, {"n": "int"}, shardlen=2, shardstart=start, shardstep=step
    )
    writer.extend({"n": n} for n in range(3))
    return writer


def test_index_refuses_gaps_writers_and_losses(tmp_path):
    listed = tmp_path / "000000/shards.json"
    write_share(tmp_path, 0).close()
    with pytest.raises(FileNotFoundError, match="lacks the shard 000001"):
        tools.index(tmp_path)
    with write_share(tmp_path, 1), pytest.raises(granular.BagLockedError, match="at work"):
        tools.index(tmp_path)
    assert tools.index(tmp_path) == 4
    listed.write_text("{damaged")
    assert main(["index", str(tmp_path)]) == 0
    assert tools.verify(tmp_path).ok
    shutil.rmtree(tmp_path / "000003")
    with pytest.raises(FileNotFoundError, match="lacks the shard 000003"):
        granular.open(tmp_path)
    with pytest.raises(FileNotFoundError, match="To accept the loss"):
        tools.index(tmp_path)
    listed.unlink()
    assert tools.index(tmp_path) == granular.open(tmp_path).shards == 3
