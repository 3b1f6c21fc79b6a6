"""Writing datasets to S3, with 30 ms added to each request, against upstream Granular.

Upstream runs at its best: through a UPath, with flush=False. Its release 0.21 refuses s3fs's files.
Ours also writes checksums and the list of shards, and guards against other writers.
Arguments choose the workloads whose titles contain them.
"""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
from offline import OFFLINE
from storage import upstream
from timing import race, report
from upath import UPath

import granular

sys.path.append(str(Path(__file__).resolve().parents[1] / "packages/bagfile/tests/cloud"))
import loopback


def workloads():
    """Yield a title, a spec, datapoints and the length of a shard."""
    rng = np.random.default_rng(0)
    # Upstream's `int` refuses many numbers above 127.
    rows = [{"label": n % 128, "vector": rng.random(32, np.float32)} for n in range(20_000)]
    blobs = [{"label": n % 128, "blob": rng.bytes(100_000)} for n in range(400)]
    small, large = {"label": "int", "vector": "array"}, {"blob": "bytes", "label": "int"}
    yield "20,000 small rows in one folder", small, rows, None
    yield "20,000 small rows in 4 shards", small, rows, 5000
    yield "400 records of 100 KB in one folder", large, blobs, None
    yield "400 records of 100 KB in 4 shards", large, blobs, 100


def compare(bucket, libraries, title, spec, data, shardlen):
    numbers = itertools.count()

    def writer(library):
        def write():
            path = UPath(bucket) / title.replace(" ", "-") / str(next(numbers))
            if shardlen:
                opened = library.ShardedDatasetWriter(path, spec, library.encoders, shardlen)
            else:
                opened = library.DatasetWriter(path, spec, library.encoders)
            with opened:
                for datapoint in data:
                    opened.append(datapoint, flush=False)
            return path

        return write

    writers = {name: writer(library) for name, library in libraries.items()}
    for write in writers.values():
        with granular.open(write()) as written:
            np.testing.assert_equal((len(written), written[-1]), (len(data), data[-1]))
    report(f"Write to S3: {title}", race(writers, 3), "ours", len(data), {"Granular": 1})


if __name__ == "__main__":
    libraries = {"ours": granular, "Granular 0.24.2": upstream("0.24.2")}
    with loopback.s3_server() as server, loopback.proxy_process(server, 0.03) as endpoint:
        os.environ.update(OFFLINE | loopback.environment(endpoint))
        for workload in workloads():
            if all(word in workload[0] for word in sys.argv[1:]):
                compare(f"s3://{loopback.make_bucket(server)}", libraries, *workload)
