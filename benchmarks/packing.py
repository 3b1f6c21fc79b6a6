"""Shuffled documents, cut and packed into full rows, against LitData's token loader.

LitData cuts its files at fixed places, drops the end of each, and gives only the tokens. We shuffle
the documents anew in each epoch, and deliver every token. We are timed with only the tokens too,
and with the segment ids and positions that `Pack` adds by default.
"""

import itertools
import math

import loading
import numpy as np
from loading import Contender, compare, fastest, our_epoch, publish, require
from timing import CORES

import granular

BATCH, LENGTH = 16, 2048


def make_documents(count):
    """Lengths as in web text: a median of 600 tokens, and one document in eight above a row."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(600), 1.05, count), 8, 100_000).astype(int)
    return np.split(rng.integers(1, 50_000, lengths.sum(), np.uint16), lengths.cumsum()[:-1])


def tuned_litdata(path, documents):
    litdata = loading.import_litdata()
    path.mkdir()
    size = math.ceil(sum(document.nbytes for document in documents) / (4 * CORES))
    cache = litdata.streaming.Cache(str(path), chunk_bytes=size, item_loader=litdata.TokensLoader())
    for index, document in enumerate(documents):
        cache[index] = document
    cache.done()
    cache.merge()

    def contender(workers, backend, batches):
        loader = litdata.StreamingDataLoader(
            litdata.StreamingDataset(
                str(path), item_loader=litdata.TokensLoader(LENGTH), shuffle=True
            ),
            batch_size=BATCH * batches,
            collate_fn=np.array,  # Faster than the default, which makes a tensor of each row.
            num_workers=workers,
            backend=backend,
            persistent_workers=workers > 0,
        )
        return Contender(
            lambda: (rows[at : at + BATCH] for rows in loader for at in range(0, len(rows), BATCH))
        )

    settings = {
        f"{name}, {batches} batches a read": contender(*kind, batches)
        for (name, kind), batches in itertools.product(loading.LITDATA_WORKERS.items(), (1, 16))
    }
    return fastest("litdata", settings)


def histogram(arrays):
    return sum(np.bincount(array.ravel(), minlength=50_000) for array in arrays)[1:]


def packing(folder, count=50_000):
    documents = make_documents(count)
    points = ({"tokens": document} for document in documents)
    reader = loading.write_ours(folder / "tokens", {"tokens": "array"}, points)

    def ours(segments):
        plan = granular.Pack("tokens", LENGTH, split=True, segments=segments)
        return Contender(lambda: (batch["tokens"] for batch in our_epoch(reader, BATCH, plan=plan)))

    forms = {
        "Packed tokens with cutting": ours(segments=False),
        "Packed tokens with cutting, segment ids and positions": ours(segments=True),
    }
    theirs = tuned_litdata(folder / "lit", documents)

    stored = histogram([np.concatenate(documents)])
    for contender in forms.values():
        require((histogram(contender.epoch()) == stored).all(), "granular")
    require(histogram(theirs.epoch()).sum() > 0.99 * stored.sum(), "LitData")

    paces = compare({**forms, "LitData": theirs}, 9)
    for title in forms:
        seconds = {"granular": paces[title].whole, "LitData": paces["LitData"].whole}
        publish(title, seconds, BATCH * LENGTH, 2)


if __name__ == "__main__":
    loading.main(packing)
