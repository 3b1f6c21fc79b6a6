import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bagfile import BagLockedError, BagReader, BagWriter, Records


def test_length_size_and_flushing(tmp_path):
    path = tmp_path / "deep" / "er" / "x.bag"
    with BagWriter(path) as writer:
        buffer = bytearray(b"bc")
        assert [writer.append(b"a"), writer.append(buffer, flush=False)] == [0, 1]
        buffer[0] = 0
        assert (len(writer), writer.size, BagReader(path)[:]) == (2, 19, [b"a"])
        writer.flush(sync=True)
        assert BagReader(path)[:] == [b"a", b"bc"]
        writer.close()
    assert (writer.closed, len(writer), writer.size) == (True, 2, 19)
    for flush in True, False:
        with pytest.raises(ValueError, match="closed"):
            writer.append(b"d", flush)


@pytest.mark.parametrize("value", ["text", 5, None, [1]])
def test_a_record_must_be_bytes(tmp_path, value):
    with BagWriter(tmp_path / "x.bag") as writer, pytest.raises(TypeError, match="must be bytes"):
        writer.append(value)


def test_a_writer_that_is_dropped_loses_nothing(tmp_path):
    BagWriter(tmp_path / "x.bag").append(b"a", flush=False)
    assert BagReader(tmp_path / "x.bag")[:] == [b"a"]


def test_a_writer_works_while_the_process_exits(tmp_path):
    script = """
import atexit, sys, bagfile

@atexit.register
def late():
    with bagfile.BagWriter(sys.argv[1], append=True) as writer:
        writer.append(b"late", flush=False)

unclosed = bagfile.BagWriter(sys.argv[1])
unclosed.append(b"early", flush=False)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "x.bag"], check=True)
    assert BagReader(tmp_path / "x.bag")[:] == [b"early", b"late"]


@pytest.mark.parametrize("version", [None, 2])
@pytest.mark.parametrize("options", [{}, {"append": False}, {"repair": True}])
def test_a_bag_with_records_is_refused_unless_appending(tmp_path, write, version, options):
    write(tmp_path / "x.bag", [], version=version)
    path = write(tmp_path / "x.bag", [b"a"], version=version)
    with pytest.raises(FileExistsError, match=r"x\.bag already has 1 records.*append=True"):
        write(path, [b"b"], **options)
    assert BagReader(write(path, [b"c"], append=True))[:] == [b"a", b"c"]


@pytest.mark.parametrize("version", [None, 1, 2])
def test_reopening_keeps_the_layout_and_spares_open_readers(tmp_path, write, make_records, version):
    records = make_records(3000)
    whole = write(tmp_path / "whole" / "x.bag", records, version=version).parent
    path = write(tmp_path / "parts" / "x.bag", records[:700], version=version)
    early = BagReader(path)
    write(path, records[700:], append=True)
    assert early[:] == records[:700]
    contents = [{p.name: p.read_bytes() for p in at.iterdir()} for at in (whole, path.parent)]
    assert contents[0] == contents[1]


def test_appending_through_a_path_object(tmp_path, write, make_records, own_path):
    records = make_records(900)
    write(own_path(tmp_path / "x.bag"), records[:400])
    write(own_path(tmp_path / "x.bag"), records[400:], append=True)
    assert BagReader(tmp_path / "x.bag")[:] == records
    write(tmp_path / "sealed.bag", records, version=2)
    with pytest.raises(ValueError, match="Cannot append"):
        write(own_path(tmp_path / "sealed.bag"), [b"a"], append=True)
    assert BagReader(tmp_path / "sealed.bag")[:] == records


def test_one_writer_at_a_time(tmp_path):
    with BagWriter(tmp_path / "x.bag") as writer:
        with pytest.raises(BagLockedError, match="Another writer"):
            BagWriter(tmp_path / "x.bag")
        writer.append(b"a")
    assert BagReader(tmp_path / "x.bag")[:] == [b"a"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_lock_dies_with_its_process_though_a_child_lives(tmp_path, write):
    script = """
import os, sys, bagfile
writer = bagfile.BagWriter(sys.argv[1])
writer.append(b"a")
if os.fork():
    os._exit(0)
try:
    writer.append(b"child", flush=False)
except ValueError as error:
    print(error, flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", script, tmp_path / "x.bag"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert b"after a fork" in parent.stdout.readline()
        parent.wait()
        assert BagReader(write(tmp_path / "x.bag", [b"b"], append=True))[:] == [b"a", b"b"]


def test_threads_lose_no_record(tmp_path):
    records = [b"%d" % index * 300 for index in range(8000)]
    with BagWriter(tmp_path / "x.bag") as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda record: writer.append(record, record[0] == 55), records))
    assert sorted(BagReader(tmp_path / "x.bag")) == sorted(records)


def add_bytes(path, content):
    with path.open("ab") as file:
        file.write(content)


def test_part_of_an_index_entry_is_dropped(tmp_path, write):
    path = write(tmp_path / "x.bag", [b"a"])
    add_bytes(path, b"torn")
    add_bytes(tmp_path / "x.idx", b"\5\0\0")
    assert BagReader(path)[:] == [b"a"]
    assert BagReader(write(path, [b"b", b"c"], append=True))[:] == [b"a", b"b", b"c"]


def test_anothers_leftovers_are_refused_until_repaired(tmp_path, write):
    path = write(tmp_path / "x.bag", [b"a"])
    add_bytes(path, b"bc")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"x\.bag holds .* from record 1 on.*repair=True"):
        BagWriter(path, append=True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert BagReader(write(path, [b"x"], append=True, repair=True))[:] == [b"a", b"x"]


def test_a_file_that_is_no_bag_is_left_as_it_was(tmp_path, write):
    (tmp_path / "x.bag").write_bytes(b"my thesis")
    with pytest.raises(ValueError, match="not a bag"):
        write(tmp_path / "x.bag", [b"a"])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"x.bag": b"my thesis"}


def test_an_index_without_its_bag_is_refused(tmp_path, write):
    write(tmp_path / "x.bag", [b"a"]).unlink()
    with pytest.raises(FileExistsError, match="start again"):
        BagWriter(tmp_path / "x.bag")


def test_a_refused_append_leaves_a_sealed_bag_untouched(tmp_path):
    def files():
        return {p.name: (p.stat().st_ino, p.read_bytes()) for p in tmp_path.iterdir()}

    with BagWriter(tmp_path / "x.bag", version=2, checksums=False) as writer:
        writer.append(b"a")
    before = files()
    with pytest.raises(FileExistsError, match="1 records"):
        BagWriter(tmp_path / "x.bag", append=False)
    assert files() == before


@pytest.mark.parametrize("name", ["x.bag", "x.bagz"])
def test_batches_write_the_bytes_that_append_does(tmp_path, name):
    if name.endswith("z"):
        pytest.importorskip("zstandard")
    records = [bytes([size % 256]) * size for size in (0, 5000, 1, 0, 9000, 3, 4)]
    with BagWriter(tmp_path / "singly" / name) as writer:
        for record in records:
            writer.append(record)
    with BagWriter(tmp_path / "batched" / name) as writer:
        writer.append(records[0], flush=False)
        assert writer.append_batch([]) == 1
        assert writer.append_batch([records[1], bytearray(records[2])]) == 1
        with pytest.raises(TypeError, match="must be bytes"):
            writer.append_batch([b"a", "b"])
        short = Records.of([b"a"])
        if name == "x.bag":
            with pytest.raises(ValueError, match="outside their buffer"):
                writer.append_batch(Records(short.buffer, short.starts, short.sizes + 2000))
        assert writer.append_batch(Records.of(records[:2:-1])[::-1]) == 3
    for path in (tmp_path / "singly").iterdir():
        assert (tmp_path / "batched" / path.name).read_bytes() == path.read_bytes()
