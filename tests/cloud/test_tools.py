import io
import json

import pyarrow.parquet as pq
import pytest

import granular
from granular import tools
from granular.cli import main

ROWS = [{"n": i, "words": ["a"] * i} for i in range(6)]


@pytest.fixture
def url(tmp_path, bucket, s3):
    spec = {"n": "int", "words": "utf8[]"}
    with granular.ShardedDatasetWriter(tmp_path / "d", spec, shardlen=3) as writer:
        writer.extend(ROWS)
    (tmp_path / "d/000000/shards.json").unlink()
    s3.put(str(tmp_path / "d"), f"{bucket}/d", recursive=True)
    return f"{bucket}/d"


def test_the_tools_read_and_write_a_bucket(url, bucket, s3, tmp_path, capsys):
    assert tools.index(url) == 2
    assert tools.info(url) == tools.info(tmp_path / "d")
    assert tools.show(url, -1) == ROWS[-1]
    tools.export(url, f"{bucket}/x.parquet")
    assert pq.read_table(io.BytesIO(s3.cat(f"{bucket}/x.parquet"))).to_pylist() == ROWS
    with pytest.raises(FileExistsError):
        tools.export(url, f"{bucket}/x.parquet")
    s3.rm(f"{url}/000001/n.bag")
    with pytest.raises(FileNotFoundError):
        tools.export(url, f"{bucket}/half.jsonl")
    assert not s3.exists(f"{bucket}/half.jsonl")
    secret = url.replace("://", "://id:secret@")
    assert main(["verify", secret, "--json", "--copy-to", f"{bucket}/copy"]) == 1
    out, err = capsys.readouterr()
    (damage,) = json.loads(out)["damage"]
    assert damage["file"] == f"{url}/000001/n.bag" and "secret" not in out + err
    assert list(granular.open(f"{bucket}/copy")) == ROWS[:3]
