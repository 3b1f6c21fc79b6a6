import random
import struct

import pytest

from bagfile import BagReader, BagWriter, CorruptBagError


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0x10
    path.write_bytes(content)


def refused(path, records, **options):
    """Return the records that raise our error, after checking that all others are right."""
    try:
        reader = BagReader(path, **options)
    except CorruptBagError as error:
        assert "x." in str(error)
        return set(range(len(records)))
    assert len(reader) == len(records)
    bad = set()
    with reader:
        for index, record in enumerate(records):
            try:
                assert reader[index] == record
            except CorruptBagError as error:
                assert f"record {index}:" in str(error) and "x." in str(error)
                bad.add(index)
        good = [index for index in range(len(records)) if index not in bad]
        assert reader[good] == [records[index] for index in good]
    return bad


@pytest.mark.parametrize("version", [None, 1, 2])
def test_any_flip_or_cut_gives_the_right_values_or_an_error(
    tmp_path, write, make_records, via, version
):
    records = make_records(5, 9, seed=1)
    write(tmp_path / "x.bag", records, version=version)
    for path in list(tmp_path.iterdir()):
        sound = path.read_bytes()
        for at in range(len(sound)):
            flip(path, at)
            assert (
                refused(via(tmp_path / "x.bag"), records) or path.suffix == ".sum" or version == 1
            )
            path.write_bytes(sound[:at])
            assert refused(via(tmp_path / "x.bag"), records)
            path.write_bytes(sound)


@pytest.mark.parametrize("version", [None, 2])
def test_records_outside_a_damaged_block_stay_readable(tmp_path, write, via, version):
    records = [random.Random(index).randbytes(100) for index in range(1500)]
    path = write(tmp_path / "x.bag", records, version=version)
    flip(path, 70_000)
    in_data_block = set(range(17 * 4096 // 100, 18 * 4096 // 100 + 1))
    assert refused(via(path), records) == in_data_block
    flip(*((path, -1) if version else (tmp_path / "x.idx", -1)))
    assert refused(via(path), records) == in_data_block | set(range(1024, 1500))


def test_damage_in_the_middle_of_a_long_record_is_found(tmp_path, write, via):
    records = [b"a", bytes(3_000_000), bytes(5000), b"z"]
    path = write(tmp_path / "x.bag", records)
    flip(path, 2_500_000)
    assert refused(via(path), records) == {1}


def test_a_cut_file_names_both_sizes_and_can_be_read_in_part(tmp_path, write, via):
    records = [bytes([index]) * 4096 for index in range(40)]
    path = write(tmp_path / "x.bag", records)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(CorruptBagError, match=r"x\.bag should have 163840 bytes.* has 100000"):
        BagReader(via(path))
    assert BagReader(via(path), strict=False)[:] == records[:24]
    with pytest.raises(CorruptBagError, match="163840"):
        BagWriter(path, append=True)
    assert path.stat().st_size == 100_000
    write(path, [b"new"], append=True, repair=True)
    assert not refused(via(path), [*records[:24], b"new"])


def test_a_sealed_bag_cut_inside_its_table_is_not_read_shifted(tmp_path, write, via):
    records = [struct.pack("<q", index) for index in range(5000)]
    path = write(tmp_path / "x.bag", records, version=2, checksums=False)
    path.write_bytes(path.read_bytes()[:77_824])
    with pytest.raises(CorruptBagError, match=r"x\.bag is damaged"):
        BagReader(via(path))[3000]


def test_a_missing_index_is_not_an_empty_bag(tmp_path, write):
    path = write(tmp_path / "x.bag", [bytes(8)] * 3)
    (tmp_path / "x.idx").unlink()
    with pytest.raises(CorruptBagError, match=r"lacks its \.idx"):
        BagReader(path)


@pytest.mark.parametrize("ends", [(3, 1, 4), (1, 2**63, 4), (1, 2, 2**62), (9, 9, 4)])
def test_without_checksums_the_table_is_checked_against_the_file(tmp_path, via, ends):
    (tmp_path / "x.bag").write_bytes(b"abcd")
    (tmp_path / "x.idx").write_bytes(struct.pack("<3Q", *ends))
    assert refused(via(tmp_path / "x.bag"), [None] * 3) == {0, 1, 2}


def test_a_bag_that_another_program_grew_is_read_whole_and_checked_again(tmp_path, write, via):
    path = write(tmp_path / "x.bag", [b"a" * 5000])
    with path.open("ab") as data, (tmp_path / "x.idx").open("ab") as index:
        data.write(b"b" * 5000)
        index.write(struct.pack("<Q", 10_000))
    records = [b"a" * 5000, b"b" * 5000]
    assert not refused(via(path), records)
    write(path, [], append=True)
    flip(path, 9999)
    assert refused(via(path), records) == {1}


def test_a_later_checksum_format_asks_for_an_upgrade(tmp_path, write):
    write(tmp_path / "x.bag", [b"a"])
    flip(tmp_path / "x.bag.sum", 7)
    with pytest.raises(CorruptBagError, match="Upgrade"):
        BagReader(tmp_path / "x.bag")


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("zeros", [1, 3, 600])
def test_zeros_after_the_index_do_not_make_a_writer_cut_the_data(tmp_path, write, checksums, zeros):
    records = [bytes([index]) * 60 for index in range(200)]
    path = write(tmp_path / "x.bag", records, checksums=checksums)
    (tmp_path / "x.idx.lock").write_text("writing")
    with (tmp_path / "x.idx").open("ab") as index:
        index.write(bytes(8 * zeros))
    with pytest.raises(CorruptBagError, match=r"x\.idx is damaged"):
        BagWriter(path, append=True)
    assert path.stat().st_size == 12_000
    assert BagReader(write(path, [b"new"], append=True, repair=True))[:] == [*records, b"new"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_cut_sealed_bag_is_salvaged_only_with_its_checksums(tmp_path, write, version):
    records = [bytes([index]) * 60 for index in range(200)]
    for checksums in True, False:
        path = write(tmp_path / f"{checksums}.bag", records, version=version, checksums=checksums)
        path.write_bytes(cut := path.read_bytes()[:-11])
    with pytest.raises(CorruptBagError, match="cut short"):
        BagWriter(path, repair=True)
    assert path.read_bytes() == cut
    assert BagReader(tmp_path / "True.bag", strict=False)[:] == records[:198]
    write(tmp_path / "True.bag", [b"new"], append=True, repair=True)
    assert BagReader(tmp_path / "True.bag")[:] == [*records[:198], b"new"]
