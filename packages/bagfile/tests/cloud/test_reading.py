"""Reading a lone bag from a store. The root's tests/cloud reads whole datasets."""

import numpy as np

from bagfile import BagReader, BagWriter, as_path
from bagfile.lowlevel import Bag, BagFiles, open_bags, take_together


def test_tables_stay_within_their_memory(bucket, proxy, spools, monkeypatch):
    monkeypatch.setenv("GRANULAR_TABLE_BYTES", "30000")
    with BagWriter(f"{bucket}/x.bag") as writer:
        for index in range(20_000):
            writer.append(b"%d" % index, flush=False)
    reader = BagReader(f"{bucket}/x.bag")
    indices = [0, 511, 512, 19_999, *range(3000, 19_000, 3000)]
    assert [reader[index] for index in indices] == [b"%d" % index for index in indices]
    assert max(request.received for request in proxy.requests) <= 8192
    proxy.reset()
    assert (reader[indices[-1]], len(proxy.requests)) == (b"18000", 0)
    assert reader[0] == b"0" and proxy.requests


def test_records_of_several_storages_are_taken_together(bucket, proxy, spools, tmp_path, write):
    takes = []
    for number, folder in enumerate([bucket, tmp_path, bucket]):
        path = write(as_path(folder) / f"{number}.bag", [b"", bytes([number]) * 5000])
        bags = open_bags([Bag.measure(BagFiles.beside(path))], cache_index=True, cache_data=False)
        bags.read(0, 1)  # This fetches the table.
        takes.append((bags, 0, np.array([1])))
    proxy.reset()
    proxy.delay = 0.2
    assert [found.tolist() for found in take_together(takes)] == [
        [bytes([n]) * 5000] for n in range(3)
    ]
    assert (len(proxy.requests), proxy.peak) == (2, 2)
