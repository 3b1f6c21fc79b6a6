"""Upstream Granular and bagz read what we write, and we read what they add to it."""

import os
import subprocess
import sys

import numpy as np
import pytest

import granular

pytestmark = pytest.mark.peers

SPEC = {
    "blob": "bytes",
    "count": "int",
    "image": "png",
    "meta": "msgpack",
    "nest": "tree",
    "signed": "i64",
    "tensor": "array",
    "text": "utf8",
    "unsigned": "u64",
}
SEQUENCES = {**SPEC, "words": "utf8[]", "steps": "array[]"}

# Both sides build the values from this text.
DATAPOINT = """
import numpy as np

def datapoint(i, spec):
    values = {
        "blob": b"b" * i,
        "count": [0, 128, -129, 2**64, 65535][i % 5],
        "image": np.arange(18, dtype=np.uint8).reshape(2, 3, 3) + i,
        "meta": {"a": [i, None, 0.5]},
        "nest": {"x": [np.arange(i)], "y": "text"},
        "signed": -i,
        "tensor": np.arange(6 * i, dtype=np.float32).reshape(-1, 3).T,
        "text": "\\xe9" * i,
        "unsigned": 2**64 - 1 - i,
        "words": ["w" * j for j in range(i % 4)],
        "steps": [np.full(j, i) for j in range(i % 3)],
    }
    return {key: values[key] for key in spec}
"""
exec(DATAPOINT, VALUES := {})

READ = """
with getattr(granular, sys.argv[2])(path, granular.decoders) as reader:
    for i in range(len(reader)):
        np.testing.assert_equal(reader[i], datapoint(i, reader.spec))
    print(len(reader), reader.size)
"""


@pytest.fixture
def upstream(root):
    def run(version, script, *args):
        folder = root / ".nox" / "upstream" / version
        start = f"""{DATAPOINT}
import pathlib, sys, granular
assert pathlib.Path(granular.__file__).is_relative_to({str(folder)!r})
path = pathlib.Path(sys.argv[1])
"""
        command = [sys.executable, "-c", start + script, *args]
        environment = {**os.environ, "PYTHONPATH": str(folder)}
        return subprocess.check_output(command, env=environment, text=True).split()

    return run


@pytest.mark.parametrize("sharded", [False, True], ids=["plain", "sharded"])
@pytest.mark.parametrize(
    ("version", "spec", "layout"),
    [("0.21.0", SEQUENCES, None), ("0.21.0", SPEC, "refs"), ("0.24.2", SPEC, None)],
    ids=["0.21-sequences", "0.21-refs", "0.24-columns"],
)
def test_upstream_reads_our_datasets(tmp_path, upstream, version, spec, layout, sharded):
    kind, options = ("ShardedDataset", {"shardlen": 4}) if sharded else ("Dataset", {})
    for part in range(6), range(6, 11):
        opened = getattr(granular, f"{kind}Writer")
        with opened(tmp_path, spec, layout=layout, append=True, **options) as writer:
            writer.extend(VALUES["datapoint"](i, spec) for i in part)
    assert upstream(version, READ, tmp_path, f"{kind}Reader") == ["11", str(writer.size)]


@pytest.mark.parametrize(("version", "layout"), [("0.21.0", 1), ("0.21.0", 2), ("0.24.2", None)])
def test_upstream_reads_our_bags(tmp_path, upstream, version, layout):
    with granular.BagWriter(tmp_path / "x.bag", version=layout) as writer:
        for record in b"", b"a", b"", b"bc":
            writer.append(record)
    script = "with granular.BagReader(path) as bag: print(*(bag[i] for i in range(len(bag))))"
    assert upstream(version, script, tmp_path / "x.bag") == ["b''", "b'a'", "b''", "b'bc'"]


def test_we_read_and_extend_what_upstream_appended(tmp_path, upstream):
    spec = {"blob": "bytes", "text": "utf8"}
    data = [VALUES["datapoint"](i, spec) for i in range(3)]
    with granular.DatasetWriter(tmp_path, spec) as writer:
        writer.append(data[0])
    script = f"""
with granular.DatasetWriter(path, {spec}, granular.encoders) as writer:
    writer.append(datapoint(1, writer.spec))
"""
    upstream("0.24.2", script, tmp_path)
    assert list(granular.open(tmp_path)) == data[:2]
    with granular.DatasetWriter(tmp_path, spec, append=True) as writer:
        writer.append(data[2])
    assert list(granular.open(tmp_path)) == data


@pytest.mark.parametrize("name", ["x.bag", "x.bagz"])
def test_bagz_and_we_read_each_other(tmp_path, name):
    import bagz

    records = [np.random.default_rng(n).bytes(n) * 3 for n in (5, 0, 70_000, 1)]
    with granular.BagWriter(tmp_path / name, version=2) as writer:
        for record in records:
            writer.append(record)
    assert list(bagz.Reader(tmp_path / name)) == records
    with bagz.Writer(tmp_path / f"their-{name}") as writer:
        for record in records:
            writer.write(record)
    assert list(granular.BagReader(tmp_path / f"their-{name}")) == records
