import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import granular
from granular import sources, tools
from granular_cli import main

ROWS = [{"n": i, "words": ["a"] * i} for i in range(6)]


@pytest.fixture
def url(tmp_path, bucket, s3):
    spec = {"n": "int", "words": "utf8[]"}
    with granular.ShardedDatasetWriter(tmp_path / "d", spec, shardlen=3) as writer:
        writer.extend(ROWS)
    (tmp_path / "d/000000/shards.json").unlink()
    s3.put(str(tmp_path / "d"), f"{bucket}/d", recursive=True)
    tools.index(tmp_path / "d")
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


def test_a_bucket_is_queried_through_arrow(url):
    duckdb, polars = pytest.importorskip("duckdb"), pytest.importorskip("polars")
    tools.index(url)
    reader = granular.open(url)
    assert pa.table(reader).to_pylist() == polars.DataFrame(reader).to_dicts() == ROWS
    assert duckdb.from_arrow(reader.arrow(["n"])).fetchall() == [(row["n"],) for row in ROWS]


def test_every_command_over_plain_http(url, bucket, proxy, s3, tmp_path, capsys):
    web = url.replace("s3:/", proxy.url.replace("://", "://id:hush@")) + "?sign=hush"
    commands = [["info"], ["show", "-1"], ["verify"], ["export", "-"]]

    def run(dataset, name, *rest):
        status = main([name, dataset, *rest])
        text = "".join(capsys.readouterr())
        assert "hush" not in text
        return status, text

    for words in commands:
        status, text = run(web, *words)
        assert status == 1 and "granular index" in text
    assert run(web, "index")[0] == 1
    assert tools.index(url) == tools.index(tmp_path / "d")
    for words in commands:
        assert run(web, *words) == run(url, *words) == run(str(tmp_path / "d"), *words)
    assert run(url, "export", f"{web}.jsonl", "--format", "jsonl")[0] == 1
    assert run(url, "verify", "--copy-to", web.replace("/d?", "/copy?"))[0] == 1


def test_an_import_to_a_bucket_prints_no_credentials(bucket, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"n": 1}')
    words = ["import", str(tmp_path / "in.jsonl"), bucket.replace("://", "://id:hush@") + "/d"]
    for _ in range(2):
        assert main([*words, "--workers", "0"]) == 0
        text = "".join(capsys.readouterr())
        assert f"{bucket}/d" in text and "hush" not in text


@pytest.mark.parametrize("shardlen", [None, 2])
def test_a_view_is_saved_from_a_bucket_to_a_bucket(url, bucket, shardlen):
    tools.index(url)
    view = sources.Filter(granular.open(url), lambda row: row["n"] % 2, keys="n")
    assert tools.save(view, f"{bucket}/odd", shardlen=shardlen) == 3
    assert list(granular.open(f"{bucket}/odd")) == ROWS[1::2]
