"""The path of an object, against an S3 server and through faults."""

import multiprocessing
import os
import pickle

import loopback
import pytest

from bagfile import as_path


@pytest.mark.parametrize("rate", [0, 0.3])
def test_objects_act_like_files(bucket, proxy, s3, tmp_path, rate):
    proxy.fault = loopback.at_random(rate)
    folder = pickle.loads(pickle.dumps(as_path(f"{bucket}/a b/")))
    assert (str(folder), folder.name, str(folder.parent)) == (f"{bucket}/a b", "a b", bucket)
    assert not folder.exists()
    (tmp_path / "local").write_bytes(b"local")
    odd = "é 100% #[x]+~"
    (folder / odd).put(b"0123456789")
    (folder / "sub/file").put(tmp_path / "local", exclusive=True)
    with (folder / "empty").open("wb"):
        pass
    assert s3.cat_file(f"{bucket}/a b/{odd}") == b"0123456789"
    assert [path.name for path in folder.glob("*")] == ["empty", "sub", odd]
    sizes = folder.storage.sizes_below(folder)
    assert sizes == {"empty": 0, "sub/file": 5, odd: 10}
    assert folder.exists() and not folder.is_file()
    assert [(folder / odd).read_range(at, at + 4) for at in (2, 8, 20)] == [b"2345", b"89", b""]
    assert (folder / "empty").read_range(0, 4) == b""
    with (folder / odd).open("rb") as file:
        assert (file.seek(-3, os.SEEK_END), file.read(), file.tell()) == (7, b"789", 10)
    with pytest.raises(FileExistsError, match="sub/file"):
        (folder / "sub/file").put(b"other", exclusive=True)
    (folder / odd).unlink()
    with pytest.raises(FileNotFoundError, match="100%"):
        (folder / odd).read_bytes()


def test_large_uploads_go_in_parts(bucket, proxy, s3):
    data = os.urandom(1 << 20) * 17
    chunks = (data[at : at + 999_999] for at in range(0, len(data), 999_999))
    as_path(f"{bucket}/stream").put_stream(chunks)
    faults = {"PUT": ["error", "cut"], "POST": ["short", None, "lost"]}
    proxy.fault = lambda request: (faults.get(request.method) or [None]).pop(0)
    as_path(f"{bucket}/whole").put(data)
    assert s3.cat_file(f"{bucket}/stream") == s3.cat_file(f"{bucket}/whole") == data
    assert not any(faults.values())
    assert max(request.sent for request in proxy.requests) < len(data)


def test_a_failed_block_stores_nothing(bucket):
    path = as_path(f"{bucket}/x")
    with pytest.raises(ZeroDivisionError), path.open("wb") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert not path.exists()


def test_creating_survives_a_lost_answer(bucket, proxy):
    proxy.fault = lambda _: None if proxy.requests else "lost"
    as_path(f"{bucket}/x").put(b"ours", exclusive=True)
    assert [request.status for request in proxy.requests] == [200, 412, 200]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_and_its_parent_both_go_on(bucket):
    path = as_path(f"{bucket}/x")
    path.put(b"parent")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: path.put(path.read_bytes() + b", child"), daemon=True
    )
    child.start()
    child.join(60)
    assert (child.exitcode, path.read_bytes()) == (0, b"parent, child")
