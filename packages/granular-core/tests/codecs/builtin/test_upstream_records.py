"""Our codecs against records that upstream Granular wrote, where those files are at hand."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from granular.codecs import decoders, encoders

SAMPLES = Path(__file__).resolve().parents[5].parent / "shared" / "data" / "upstream"


def value_of(item):
    if isinstance(item, list):
        return [value_of(part) for part in item]
    if not isinstance(item, dict):
        return item
    if "$bytes" in item:
        return bytes.fromhex(item["$bytes"])
    if "$array" in item:
        return np.array(item["$array"], item["dtype"]).reshape(item["shape"])
    return {key: value_of(part) for key, part in item.items()}


@pytest.mark.parametrize("release", ["0.22.0", "0.24.2"])
@pytest.mark.parametrize(
    "name", ["bytes", "utf8", "int", "i64", "u64", "msgpack", "array", "tree", "png", "jpg"]
)
def test_upstreams_records(release, name):
    folder = SAMPLES / release
    if not folder.is_dir():
        pytest.skip("Upstream's sample files are not here.")
    if name not in decoders:
        pytest.skip("granular-codecs is not installed.")
    expected = json.loads((folder / "expected.json").read_bytes())["datasets"]["plain"]
    [key] = [key for key, kind in expected["spec"].items() if kind == name]
    data = (folder / "plain" / f"{key}.bag").read_bytes()
    ends = np.fromfile(folder / "plain" / f"{key}.idx", "<u8").tolist()
    assert ends
    for (start, end), datapoint in zip(pairwise([0, *ends]), expected["datapoints"], strict=True):
        record, item = data[start:end], datapoint[key]
        decoded = decoders[name](record)
        if name == "jpg":
            assert list(decoded.shape) == item["shape"]
            assert abs(decoded.mean() - item["$lossy"]) <= 3
            continue
        assert repr(decoded) == repr(value_of(item))
        if name != "png":  # Its compressed bytes depend on the version of zlib.
            assert encoders[name](value_of(item)) == record
