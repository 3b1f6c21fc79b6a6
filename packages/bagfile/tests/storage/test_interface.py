"""What callers rely on, whichever storage holds a path. cloud/test_storage.py has the stores."""

import pathlib

import pytest

from bagfile import BagLockedError
from bagfile.storage import (
    file_size,
    is_file,
    local_path,
    make_folder,
    read_file,
    storage_of,
    write_file,
)


def test_files_are_written_found_and_read(tmp_path, via):
    top = via(tmp_path)
    storage, path = storage_of(top), top / "a" / "x"
    assert (is_file(path), file_size(path), read_file(path)) == (False, 0, None)
    make_folder(top / "a")
    write_file(path, [b"ab", memoryview(b"c")])
    assert (is_file(path), file_size(path), read_file(path)) == (True, 3, b"abc")
    assert [each.name for each in storage.list_folder(top)] == ["a"]
    assert storage.is_folder(top / "a") and not storage.is_folder(path)
    assert (
        storage.swap(path, b"abc", b"new") and b"".join(storage.identify(path)) == b"new\0%d\0" % 3
    )
    assert local_path(path) == (path if via is pathlib.Path else None)
    assert storage.uploader(top, top, "dataset") is None


def test_a_new_file_appears_only_if_its_block_ends_well(tmp_path, via):
    path = via(tmp_path / "x")
    with pytest.raises(ZeroDivisionError), storage_of(path).new_file(path) as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())
    with storage_of(path).new_file(path) as file:
        file.write(b"whole")
    assert read_file(path) == b"whole"


def test_a_path_object_gets_a_tombstone_in_place_of_a_removal(tmp_path, via):
    (tmp_path / "x").write_bytes(b"old")
    storage = storage_of(via(tmp_path))
    for name in "x", "missing":
        storage.remove(via(tmp_path / name), tombstone=b"null")
    left = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert left == ({} if storage.can_remove else {"x": b"null"})


def test_maps_keep_the_order_and_raise_the_first_error(tmp_path, via):
    storage = storage_of(via(tmp_path))
    for each in storage.map, storage.map_in_order:
        assert list(each(str, range(50))) == list(map(str, range(50)))
        with pytest.raises(ValueError, match="'first'"):
            list(each(int, ["1", "first", "second"]))


def test_a_lock_on_a_disk_is_held_released_or_abandoned(tmp_path):
    storage, path = storage_of(tmp_path), tmp_path / "x.lock"
    lock = storage.lock(path)
    lock.mark()
    assert storage.is_locked(path)
    with pytest.raises(BagLockedError):
        storage.lock(path)
    lock.release(finished=False)
    assert file_size(path) and not storage.is_locked(path)
    storage.lock(path).release(finished=True)
    assert not path.exists()


def test_folders_on_a_disk_are_drafted_moved_and_removed(tmp_path):
    storage = storage_of(tmp_path)
    with storage.new_folder(tmp_path / "a") as draft:
        (draft / "x").write_bytes(b"x")
        assert not (tmp_path / "a").exists()
    storage.move([(tmp_path / "a/x", tmp_path / "b/y", 1)])
    with pytest.raises(FileNotFoundError):
        storage.move([(tmp_path / "a/x", tmp_path / "c/y", 1)])
    for _ in range(2):
        storage.remove_folder(tmp_path / "a")
    assert storage.sizes_below(tmp_path) == {"b/y": 1} and not (tmp_path / "c").exists()
