import mmap

import numpy as np
import pytest

from bagfile import Records

SIZES = {
    "none": [],
    "empty": [0, 0, 0],
    "one": [5],
    "even": [7] * 40,
    "even and large": [1 << 20] * 3,
    "few": [3, 0, 1, 900, 8],
    "many": list(range(1100)),
    "many and mostly empty": [0] * 2000 + [1],
    "many around powers of two": [2**k + d for k in range(13) for d in (-1, 0, 1)] * 40,
    "many with one large": [2] * 2000 + [1 << 20],
}


@pytest.fixture(params=SIZES)
def case(request):
    """Shuffled and repeated records, and the same as a list."""
    rng = np.random.default_rng(0)
    items = [rng.bytes(size) for size in SIZES[request.param]]
    order = np.concatenate([rng.permutation(len(items)), np.arange(len(items))[:2]])
    return Records.of(items)[order], [items[index] for index in order]


def test_records_act_as_a_list(case):
    records, items = case
    assert len(records) == len(items)
    assert records.tolist() == items
    assert all(type(item) is bytes for item in records.tolist())
    assert [bytes(view) for view in records] == items
    assert records[1::2].tolist() == items[1::2]


def test_join_gives_a_writable_copy(case):
    records, items = case
    joined = records.join()
    assert joined.tobytes() == b"".join(items)
    assert joined.dtype == np.uint8
    assert joined.flags.writeable and joined.flags.c_contiguous
    assert not np.shares_memory(joined, records.buffer)


def test_width_head_skip_and_words(case):
    records, items = case
    sizes = set(map(len, items))
    least = min(sizes, default=0)
    assert records.width() == (least if len(sizes) == 1 else None)
    assert [row.tobytes() for row in records.head(least)] == [item[:least] for item in items]
    assert records.skip(least).tolist() == [item[least:] for item in items]
    assert records.skip(records.sizes // 2).tolist() == [item[len(item) // 2 :] for item in items]
    for word, item in zip(records.words().tolist(), items, strict=True):
        assert word.to_bytes(8, "little")[: len(item)] == item[:8]


def test_reading_outside_a_record_is_refused():
    records = Records.of([b"abc", b"de"])
    with pytest.raises(ValueError, match="fewer than 3 bytes"):
        records.head(3)
    for count in (3, -1, np.array([0, 3])):
        with pytest.raises(ValueError, match="Cannot skip"):
            records.skip(count)


def test_views_are_read_only_even_of_a_writable_buffer():
    records = Records(np.zeros(12, np.uint8), np.array([0]), np.array([4]))
    assert next(iter(records)).readonly


def test_records_at_both_ends_of_a_mapping():
    data = np.random.default_rng(0).bytes(mmap.PAGESIZE)
    mapping = mmap.mmap(-1, len(data))
    mapping.write(data)
    sizes = np.arange(1200)
    starts = np.where(sizes % 2, 0, len(data) - 8 - sizes)
    records = Records(np.frombuffer(mapping, np.uint8), starts, sizes)
    expected = [data[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    assert records.join().tobytes() == b"".join(expected)


@pytest.mark.parametrize("largest", [1, 9, 300, 2500])
def test_a_large_shuffled_batch_joins_exactly(largest):
    rng = np.random.default_rng(largest)
    items = [rng.bytes(size) for size in rng.integers(0, largest + 1, 1500)]
    order = np.array([len(items) - 1, *rng.integers(0, len(items), 3000), len(items) - 1])
    assert Records.of(items)[order].join().tobytes() == b"".join(items[i] for i in order)


@pytest.mark.parametrize(("skip", "size"), [(0, 4), (3, 3), (9, 137), (17, 20), (9, 600)])
def test_after_a_prefix(skip, size):
    rng = np.random.default_rng(size)
    prefix = rng.bytes(skip)
    items = [prefix + rng.bytes(size - skip) for _ in range(4000)]
    found = Records.of(items).after(prefix)
    assert [row.tobytes() for row in found] == [item[skip:] for item in items]
    assert Records.of([*items, items[0] + b"x"]).after(prefix) is None
    for at in range(skip):
        odd = bytearray(items[0])
        odd[at] ^= 1
        assert Records.of([*items, odd]).after(prefix) is None
