"""Shuffled rows of tokens, of log-normal length, against bagz, Lance and LitData.

Each peer has hand-written collates.
"""

import loading
import numpy as np
import pyarrow as pa
from loading import Contender, compare, our_epoch, publish, require

BATCH = 64


def collate_padded(records, batch):
    for start in range(0, len(records), batch):
        part = records[start : start + batch]
        width = max(map(len, part))
        joined = b"".join([record.ljust(width, b"\0") for record in part])
        yield np.frombuffer(joined, np.int32).reshape(len(part), -1)


def collate_flat(records, batch):
    values = np.frombuffer(b"".join(records), np.int32)
    lengths = np.fromiter(map(len, records), np.int64, len(records)) >> 2
    edges = [0, *lengths.cumsum()[batch - 1 :: batch].tolist(), len(values)]
    for number, start in enumerate(range(0, len(records), batch)):
        yield values[edges[number] : edges[number + 1]], lengths[start : start + batch]


def table_flat(table, batch):
    lists = table["tokens"].chunk(0)
    values, edges = lists.values.to_numpy(), lists.offsets.to_numpy()
    lengths = np.diff(edges)
    for start in range(0, len(lists), batch):
        stop = min(start + batch, len(lists))
        yield values[edges[start] : edges[stop]], lengths[start:stop]


def table_padded(table, batch):
    for values, lengths in table_flat(table, batch):
        filled = np.arange(lengths.max(), dtype=np.int32) < lengths[:, None]
        padded = np.zeros(filled.shape, np.int32)
        padded[filled] = values
        yield padded


def check_unordered(name, contender, records):
    """Check a peer that has an order of its own. No token is zero."""
    seen = []
    for batch in contender.epoch():
        if isinstance(batch, np.ndarray):
            batch = batch[batch > 0], (batch > 0).sum(1)
        seen += [row.tobytes() for row in np.split(batch[0], batch[1].cumsum()[:-1])]
    require(seen != records and sorted(seen) == sorted(records), name)


def make_rows(count):
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(100), 0.7, count), 1, 1024).astype(int)
    return np.split(rng.integers(1, 50_000, lengths.sum(), np.int32), lengths.cumsum()[:-1])


def tokens(folder, count=200_000):
    rows = make_rows(count)
    records = [row.tobytes() for row in rows]
    files, table = loading.write_bagz(folder / "tokens", records), pa.table({"tokens": rows})
    peers = {}
    for form, collate, collate_table in (
        ("unpadded", collate_flat, table_flat),
        ("padded", collate_padded, table_padded),
    ):
        peers[f"bagz, {form}"] = loading.tuned_bagz(files, collate, BATCH)
        peers[f"LitData, {form}"] = loading.tuned_litdata(folder / "lit", records, collate, BATCH)
        peers[f"Lance, {form}"] = loading.tuned_lance(folder / form, table, collate_table, BATCH)
    points = ({"tokens": row} for row in rows)
    reader = loading.write_ours(folder / "tokens", {"tokens": "array"}, points)

    def our_ragged():
        return (batch["tokens"] for batch in our_epoch(reader, BATCH, ragged=["tokens"]))

    def our_padded():
        return (batch.padded(0) for batch in our_ragged())

    order = next(our_epoch([{"index": index} for index in range(count)], count))["index"]
    for name, peer in peers.items():
        if name.startswith("LitData"):
            check_unordered(name, peer, records)
        elif name.endswith("unpadded"):
            for ours, (values, lengths) in zip(our_ragged(), peer.epoch(order), strict=True):
                require(np.array_equal(ours.values, values), f"granular or {name}")
                require(np.array_equal(ours.shapes[:, 0], lengths), f"granular or {name}")
        else:
            for ours, theirs in zip(our_padded(), peer.epoch(order), strict=True):
                require(np.array_equal(ours, theirs), f"granular or {name}")

    contenders = {"Ragged": Contender(our_ragged), "padded": Contender(our_padded), **peers}
    seconds = {name: pace.whole for name, pace in compare(contenders, 9).items()}
    theirs = {name: seconds[name] for name in peers}
    publish("Tokens, as Ragged", {"granular": seconds["Ragged"], **theirs}, BATCH, 1.5)
    theirs = {name: spent for name, spent in theirs.items() if name.endswith(", padded")}
    publish("Tokens, padded", {"granular": seconds["padded"], **theirs}, BATCH, 1)


if __name__ == "__main__":
    loading.main(tokens)
