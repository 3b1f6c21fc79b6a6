"""Jobs on a real Ray instance. Ray is imported only by its fixture, which keeps it on loopback."""

import json
import os
import signal
import sys
import time

import loopback
import numpy as np
import pytest

import granular
import granular.ray
from bagfile import as_path
from bagfile.storage import storage_of
from granular import tools
from granular.datasets import StagedDataset

pytestmark = pytest.mark.usefixtures("short_pauses")

SPEC = {"n": "int"}
AWKWARD = {
    "big": ("int", [1, -(2**70), 2**63]),
    "blob": ("bytes", [b"a\0", b"", b"\0"]),
    "casts": ("array", [np.ones(2, "f4"), np.ones((1, 2), "i1"), np.ones((), ">c8")]),
    "even": ("array", [np.full((2, 2), n, "f2") for n in range(3)]),
    "flag": ("bool", [True, False, True]),
    "frames": ("array[]", [[np.ones(2, "u1"), np.ones(3, "f8")], [], [np.ones(2, "u1")]]),
    "gaps": ("int?", [None, 2**60 + 1, 3]),
    "gone": ("array?", [None, np.ones(2, "f4"), None]),
    "hash": ("u64", [2**64 - 1, 0, 1]),
    "meta": ("msgpack", [{"a": 1}, {"a": 2.5, "b": None}, [1, "x"]]),
    "nest": ("tree", [{"a": np.ones(2, "i2")}, {"a": np.ones(3, "i2")}, {}]),
    "ratio": ("float?", [None, float("nan"), -0.0]),
    "text": ("utf8?", ["a\0", None, ""]),
    "tokens": ("array", [np.arange(n, dtype="i4") for n in (3, 0, 1)]),
    "words": ("utf8[]", [["a", ""], [], ["b"]]),
    "years": ("int[]?", [[1, 2**65], None, []]),
}


@pytest.fixture(params=["folder", "bucket"])
def target(request, tmp_path):
    return (
        f"{request.getfixturevalue('bucket')}/out"
        if request.param == "bucket"
        else tmp_path / "out"
    )


def make(path, spec, datapoints, **options):
    with granular.ShardedDatasetWriter(path, spec, **options) as writer:
        writer.extend(datapoints)
    return path


def counting(path, count):
    return make(path, SPEC, ({"n": n} for n in range(count)), shardlen=7)


def names(directory):
    return sorted(path.name for path in as_path(directory).glob("*"))


def exactly(rows):
    """Return text that also tells types, dtypes and NaNs apart."""
    return repr([sorted(row.items()) for row in rows])


def test_values_survive_blocks_and_a_transform_exactly(ray, tmp_path):
    spec = {key: type_name for key, (type_name, _) in AWKWARD.items()} | SPEC
    # Runs of like values, so that the blocks that Ray has to join differ.
    rows = [{"n": n} | {k: v[n // 20] for k, (_, v) in AWKWARD.items()} for n in range(60)]
    source = make(tmp_path / "in", spec, rows, shardlen=25)
    dataset = granular.ray.read(source, override_num_blocks=2)
    joined = dataset.repartition(1).take_all()
    assert exactly(sorted(joined, key=lambda row: row["n"])) == exactly(rows)
    granular.ray.write(granular.ray.transform(dataset, lambda row: row), tmp_path / "out", spec)
    assert granular.open(tmp_path / "out", None)[:] == granular.open(source, None)[:]


def test_an_array_that_ray_would_cast_is_refused_with_the_remedy(ray, tmp_path):
    rows = [{"x": np.ones(2, "i8" if n == 1 else "f4")} for n in range(40)]
    source = make(tmp_path / "in", {"x": "array"}, rows)
    with pytest.raises(ValueError, match=r"datapoint 1 .*objects=\['x'\]"):
        granular.ray.read(source, override_num_blocks=1).take_all()
    dataset = granular.ray.read(source, objects=["x"], override_num_blocks=1)
    assert exactly(dataset.take_all()) == exactly(rows)


def test_only_the_chosen_keys_are_fetched_and_media_can_stay_encoded(ray, bucket, proxy, tmp_path):
    spec = {"n": "int", "other": "bytes", "photo": "jpg?", "mask": "png"}
    image = np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8)
    rows = [{"n": n, "other": b"x", "photo": image if n else None, "mask": image} for n in range(3)]
    make(bucket, spec, rows)
    dataset = granular.ray.read(bucket, ["photo", "mask"], encoded=["photo"], override_num_blocks=1)
    proxy.reset()
    missing, row, _ = dataset.take_all()
    assert not [request for request in proxy.requests if "other" in request.path]
    assert (list(row), missing["photo"], row["photo"][:2]) == (["photo", "mask"], None, b"\xff\xd8")
    assert np.array_equal(row["mask"], image)
    spec = {"photo": "jpg?", "mask": "png"}
    granular.ray.write(dataset, tmp_path / "out", spec, encoded=["photo"])
    assert (
        granular.open(tmp_path / "out", None)[:]
        == granular.open(bucket, None)[:, ("mask", "photo")]
    )


def test_blocks_keep_to_rays_target_size(ray, tmp_path, monkeypatch):
    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 100_000)
    # Compressed, so that the stored size is no guide.
    rows = [{"x": np.zeros(10_000, np.uint8)}] * 200
    dataset = granular.ray.read(make(tmp_path, {"x": "array+zstd"}, rows), override_num_blocks=1)
    counts = [bundle.num_rows() for bundle in dataset.iter_internal_ref_bundles()]
    assert sum(counts) == 200
    assert max(counts) <= 20


def test_lists_of_numbers_are_written_as_arrays_of_their_type(ray, tmp_path):
    import pyarrow as pa

    table = pa.table({"x": pa.array([[1, 2], []], pa.list_(pa.int16()))})
    granular.ray.write(ray.data.from_arrow(table), tmp_path, {"x": "array"})
    assert exactly(granular.open(tmp_path)) == exactly(
        {"x": np.array(x, "i2")} for x in ([1, 2], [])
    )


def test_a_job_that_loses_a_worker_writes_each_record_once(ray, target, proxy, tmp_path):
    killed = tmp_path / "killed"

    def encode(n):
        # By now this task has finished a shard.
        if n == 28 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGTERM if os.name == "nt" else signal.SIGKILL)
        return granular.encoders["int"](n)

    dataset = granular.ray.read(counting(tmp_path / "in", 60), override_num_blocks=3)
    proxy.fault = loopback.at_random(0.05)
    granular.ray.write(dataset, target, SPEC, shardlen=7, encoders={"int": encode})
    assert killed.exists()
    assert granular.open(target)[:]["n"] == list(range(60))
    assert names(target) == [f"{n:06}" for n in range(9)]
    listed = json.loads((as_path(target) / "000000" / "shards.json").read_bytes())
    assert [bags[1][0][0] for bags in listed["shards"]] == [7, 7, 6] * 3


def numbers(*values):
    return [{"n": n} for n in values]


def test_a_first_try_that_is_still_alive_duplicates_nothing(target):
    def first_try():
        yield from numbers(0, 1)
        staged.commit(staged.write(numbers(0, 1, 2)))
        yield from numbers(2)

    with StagedDataset(target, SPEC, shardlen=1) as staged:
        staged.write(first_try())
        assert granular.open(target)[:]["n"] == [0, 1, 2]


def test_a_failed_job_leaves_no_dataset_and_can_be_run_again(ray, target, tmp_path):
    mended = tmp_path / "mended"

    def check(row):
        if row["n"] == 29 and not mended.exists():
            raise ZeroDivisionError("mine")
        return row

    dataset = granular.ray.read(counting(tmp_path / "in", 30), override_num_blocks=2).map(check)
    with pytest.raises(Exception, match="mine"):
        granular.ray.write(dataset, target, SPEC, concurrency=1)
    for strict in True, False:
        with pytest.raises(FileNotFoundError):
            granular.open(target, strict=strict)
    mended.touch()
    granular.ray.write(dataset, target, SPEC)
    with pytest.raises(FileExistsError, match="holds a dataset"):
        granular.ray.write(ray.data.range(1), target, {"id": "int"})
    assert granular.open(target)[:]["n"] == list(range(30))


@pytest.mark.parametrize("blocks", [1, 3])
def test_a_failed_commit_leaves_no_dataset_and_can_be_run_again(ray, bucket, proxy, blocks):
    last = f"{bucket.removeprefix('s3:/')}/000000/spec.json"
    proxy.fault = lambda r: "forbid" if (r.method, r.path) == ("PUT", last) else None
    with pytest.raises(PermissionError):
        granular.ray.write(ray.data.range(6, override_num_blocks=blocks), bucket, {"id": "int"})
    for strict in True, False:
        with pytest.raises(FileNotFoundError):
            granular.open(bucket, strict=strict)
    proxy.reset()
    granular.ray.write(ray.data.from_items([{"n": 1}]), bucket, SPEC)
    assert (granular.open(bucket)[:], names(bucket)) == ({"n": [1]}, ["000000"])


def test_of_two_jobs_for_one_path_the_first_to_commit_wins(target):
    with StagedDataset(target, SPEC, shardlen=1) as one, StagedDataset(target, SPEC) as other:
        shards, others = one.write(numbers(0, 0)), other.write(numbers(1, 1))
        one.commit(shards)
        with pytest.raises(FileExistsError):
            other.commit(others)
    assert granular.open(target)[:]["n"] == [0, 0]


def test_rows_keep_their_order_when_a_later_block_is_ready_first(ray, tmp_path):
    def delay_the_first(row):
        time.sleep(row["id"] == 0)
        return row

    # With other resources than the write, the map is a stage of its own.
    dataset = ray.data.from_items([{"id": n} for n in range(3)]).map(delay_the_first, num_cpus=0.1)
    granular.ray.write(dataset, tmp_path / "out", {"id": "int"})
    assert granular.open(tmp_path / "out")[:]["id"] == [0, 1, 2]
    assert not dataset.context.execution_options.preserve_order


def test_a_file_that_s3_would_not_copy_goes_through_the_driver(ray, bucket, proxy, monkeypatch):
    monkeypatch.setattr("bagfile.cloud.storage.MAX_COPY_BYTES", 5000)
    rows = [{"x": os.urandom(5001)}]
    granular.ray.write(ray.data.from_items(rows), bucket, {"x": "bytes"})
    copied = {r.path.rpartition("/")[2] for r in proxy.requests if "x-amz-copy-source" in r.headers}
    assert copied == {"x.idx", "x.bag.sum", "spec.json"}
    assert list(granular.open(bucket)) == rows


@pytest.mark.parametrize("moved", [None, "x.idx", "x.bag"])
def test_what_a_killed_driver_leaves_is_no_dataset_and_is_replaced(ray, target, moved):
    # Like a killed driver, we never leave the block.
    staged = StagedDataset(target, {"x": "int"}, shardlen=1).__enter__()
    shards = staged.write([{"x": 0}, {"x": 1}])
    if moved:  # The commit stops at a file that is missing.
        staging = as_path(target) / "_staging"
        for name in storage_of(staging).sizes_below(staging):
            if not name.endswith(f"/{moved}"):
                (staging / name).unlink()
        with pytest.raises(FileNotFoundError, match="the driver cannot find it"):
            staged.commit(shards)
    for strict in True, False:
        with pytest.raises(FileNotFoundError):
            granular.open(target, strict=strict)
    granular.ray.write(ray.data.from_items([{"n": 1}]), target, SPEC)
    assert (granular.open(target)[:], names(target)) == ({"n": [1]}, ["000000"])


def test_empty_blocks_leave_no_gaps(ray, tmp_path):
    dataset = granular.ray.read(counting(tmp_path / "in", 40), override_num_blocks=4)
    granular.ray.write(dataset.filter(lambda row: row["n"] in (15, 35)), tmp_path / "some", SPEC)
    assert granular.open(tmp_path / "some")[:]["n"] == [15, 35]
    assert names(tmp_path / "some") == ["000000", "000001"]
    granular.ray.write(dataset.filter(lambda row: False), tmp_path / "none", SPEC)
    granular.ray.write(granular.ray.read(tmp_path / "none"), tmp_path / "again", SPEC)
    again = granular.open(tmp_path / "again")
    assert (len(again), again.spec) == (0, SPEC)


def test_bad_arguments_are_refused_before_any_task(ray, tmp_path):
    dataset, out = granular.ray.read(counting(tmp_path / "in", 1)), tmp_path / "out"
    with pytest.raises(KeyError, match="no key 'm'"):
        granular.ray.read(tmp_path / "in", ["m"])
    with pytest.raises(KeyError, match="No codec"):
        granular.ray.write(dataset, out, {"n": "integer"})
    with pytest.raises(ValueError, match="shardlen"):
        granular.ray.write(dataset, out, SPEC, shardlen=0)
    assert not out.exists()


def test_the_code_on_the_page_about_ray_runs(blocks, ray, tmp_path, monkeypatch):
    # In this process, since another driver would need new workers.
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("docs/reference/ray.md", "python")), {})
    assert len(granular.open("notes")) == 100


@pytest.mark.usefixtures("spools")
def test_the_code_in_the_guide_to_clusters_runs(blocks, ray, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "".join(blocks("docs/guides/clusters.md", "python"))
    try:
        exec(code.replace("s3://my-bucket", bucket), {})
    finally:
        del granular.network.cache_dir
    assert len(granular.open(f"{bucket}/even")) == 50


def test_a_missing_ray_names_its_install_command(ray, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.data", None)
    with pytest.raises(ImportError, match=r'Run: pip install "ray\[data\]"'):
        granular.ray.read("data")


@pytest.mark.usefixtures("spools")
def test_columns_are_added_by_actors_that_may_die_and_go_on_after_a_failure(ray, target, tmp_path):
    counting(target, 40)
    log, driver = str(tmp_path / "log"), os.getpid()
    for flag in "die", "fail":
        (tmp_path / flag).touch()

    def function(batch):
        first = int(batch["n"][0])
        assert os.getpid() != driver
        if first == 8 and (tmp_path / "die").exists():
            (tmp_path / "die").unlink()
            os._exit(1)
        if first == 32 and (tmp_path / "fail").exists():
            raise ZeroDivisionError
        with open(log, "a") as file:
            print(first, file=file)
        return {"tokens": [[n] * (n % 3) for n in batch["n"].tolist()]}

    with pytest.raises(ZeroDivisionError):
        tools.add_columns(target, function, batch_size=4, ray=True)
    assert granular.open(target).spec == SPEC
    (tmp_path / "fail").unlink()
    (tmp_path / "log").unlink()
    # The cluster has room for only two of these workers.
    assert tools.add_columns(target, function, batch_size=4, workers=3, ray={"num_cpus": 1})
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == [0, 4, 28, 32, 36]
    found = [each.tolist() for each in granular.open(target)[:]["tokens"]]
    assert found == [[n] * (n % 3) for n in range(40)]


def test_a_worker_that_no_node_could_run_is_refused(ray, tmp_path):
    with pytest.raises(ValueError, match="needs 1 of 'GPU'"):
        tools.add_columns(counting(tmp_path / "d", 3), dict, ray={"num_gpus": 1})
