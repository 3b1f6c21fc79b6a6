import dataclasses
import sys
import threading

import numpy as np
import pytest

from granular import Codec
from granular.testing import check_codec

VALUES = {
    "bytes": [b"", b"abc"],
    "utf8": ["", "héllo"],
    "int": [0, 128, -1, 2**70],
    "i64": [-(2**63), 5],
    "u64": [2**64 - 1, 5],
    "float": [0.5, float("nan")],
    "bool": [True, False],
    "array": [
        np.arange(24, dtype=">i2").reshape(2, 3, 4).T,
        np.array(1.5),
        np.zeros((0, 2)),
        np.array(["a", "bc"]),
        np.array([b"ab"], "V2"),
    ],
    "msgpack": [None, {"a": [1, 2.5]}],
    "tree": [{"a": [np.arange(3), "b"]}],
}


@pytest.mark.parametrize("suffix", ["", "+zstd"])
@pytest.mark.parametrize("name", VALUES)
def test_our_codecs_pass(name, suffix):
    if suffix:
        pytest.importorskip("zstandard")
    check_codec(name + suffix, VALUES[name])


def decode(record):
    return np.frombuffer(record, np.uint8).copy()


def as_text(value):
    return str(value)


def widened(record):
    return decode(record).astype(int)


def in_stored_order(records):
    return [decode(record) for record in records[np.argsort(records.starts)]]


def as_views(records):
    return [np.frombuffer(record, np.uint8) for record in records]


def one_short(records):
    return [decode(record) for record in records][1:]


def whole(record, index):
    return decode(record)


def as_view(record, index):
    return np.frombuffer(record, np.uint8)[index]


RELEASED = threading.Event()


def hangs_if_empty(record):
    if not record:
        RELEASED.wait()
    return decode(record)


def exits_if_empty(record):
    return decode(record) if record else sys.exit()


GOOD = Codec("good", encode=bytes, decode=decode)
ROWS = [np.arange(5, dtype=np.uint8), np.arange(3, 6, dtype=np.uint8)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encode": as_text}, "returned str, not bytes"),
        ({"encode": int}, "round trip of value 0: TypeError"),
        ({"encode": lambda value: bytes(value)}, "pickling"),
        ({"decode": widened}, "expected uint8 of shape .* but got int64"),
        ({"decode_many": in_stored_order}, r"decode_many of values \[1, 0\]"),
        ({"decode_many": as_views}, "decode_many .* shares memory"),
        ({"decode_many": one_short}, "expected 2 rows"),
        ({"decode_part": whole}, "decode_part of value 0 at slice"),
        ({"decode_part": as_view}, "decode_part .* shares memory"),
        ({"decode": exits_if_empty}, "cut to 0 bytes: it tried to exit"),
    ],
)
def test_bad_codecs_fail(changes, message):
    check_codec(GOOD, ROWS)
    with pytest.raises(AssertionError, match=message):
        check_codec(dataclasses.replace(GOOD, **changes), ROWS)


def test_a_codec_that_hangs_fails():
    try:
        with pytest.raises(AssertionError, match="no answer"):
            check_codec(dataclasses.replace(GOOD, decode=hangs_if_empty), ROWS, timeout=0.5)
    finally:
        RELEASED.set()


def test_a_lossy_codec_passes_by_its_own_measure():
    check_codec(dataclasses.replace(GOOD, decode=widened), ROWS, equal=np.array_equal)


def test_options_and_values_are_checked():
    with pytest.raises(ValueError, match="no option 'level'"):
        check_codec(GOOD, ROWS, options={"level": 1})
    with pytest.raises(ValueError, match="at least one value"):
        check_codec(GOOD, [])
