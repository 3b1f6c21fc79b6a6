"""Shuffled rows of tokens, of log-normal length, against bagz with hand-written collates."""

import loading
import numpy as np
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


def make_rows(count):
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(100), 0.7, count), 1, 1024).astype(int)
    return np.split(rng.integers(1, 50_000, lengths.sum(), np.int32), lengths.cumsum()[:-1])


def tokens(folder, count=200_000):
    rows = make_rows(count)
    files = loading.write_bagz(folder / "tokens", [row.tobytes() for row in rows])
    flat = loading.tuned_bagz(files, collate_flat, BATCH)
    padded = loading.tuned_bagz(files, collate_padded, BATCH)
    points = ({"tokens": row} for row in rows)
    reader = loading.write_ours(folder / "tokens", {"tokens": "array"}, points)

    def our_ragged():
        return (batch["tokens"] for batch in our_epoch(reader, BATCH, ragged=["tokens"]))

    def our_padded():
        return (batch.padded(0) for batch in our_ragged())

    order = next(our_epoch([{"index": index} for index in range(count)], count))["index"]
    for ours, (values, lengths) in zip(our_ragged(), flat.epoch(order), strict=True):
        same = np.array_equal(ours.values, values) and np.array_equal(ours.shapes[:, 0], lengths)
        require(same, "granular or bagz")
    for ours, theirs in zip(our_padded(), padded.epoch(order), strict=True):
        require(np.array_equal(ours, theirs), "granular or bagz")

    contenders = {
        "Ragged": Contender(our_ragged),
        "bagz, unpadded": flat,
        "padded": Contender(our_padded),
        "bagz, padded": padded,
    }
    seconds = {name: pace.whole for name, pace in compare(contenders, 9).items()}
    peers = {name: spent for name, spent in seconds.items() if "bagz" in name}
    publish("Tokens, as Ragged", {"granular": seconds["Ragged"], **peers}, BATCH, 1.5)
    del peers["bagz, unpadded"]
    publish("Tokens, padded", {"granular": seconds["padded"], **peers}, BATCH, 1)


if __name__ == "__main__":
    loading.main(tokens)
