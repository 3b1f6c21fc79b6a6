"""A bag as it was when it was measured."""

import pytest

from bagfile import CorruptBagError
from bagfile.lowlevel import Bag, BagFiles


@pytest.mark.parametrize("version", [None, 2])
def test_a_view_reads_parts_of_records_and_checks_only_their_blocks(tmp_path, via, write, version):
    path = write(tmp_path / "x.bag", [b"a" * 9000, b"b" * 9000], version=version)
    bag = Bag.measure(BagFiles.beside(via(path)))
    with path.open("r+b") as file:
        file.write(b"damage")
    with bag.open_view() as view:
        assert view.bounds(1, 2).tolist() == [9000, 18000]
        assert view.data.read(8999, 9001) == b"ab"
        with pytest.raises(CorruptBagError, match="block at byte 0"):
            view.data.read(100, 101)


def test_a_view_fetches_a_block_once_for_neighbours(tmp_path, own_path, write):
    path = own_path(write(tmp_path / "x.bag", [b"abcd"] * 5000))
    with Bag.measure(BagFiles.beside(path)).open_view() as view:
        path.log.clear()
        for record in range(10):
            assert view.data.read(*view.bounds(record, record + 1).tolist()) == b"abcd"
    assert sorted(path.log) == ["x.bag", "x.bag.sum", "x.bag.sum", "x.idx"]
