"""The datapoints to export, as the writer of each format reads them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from bagfile.storage import AnyPath
from granular.datasets import StoredDataset
from granular.datasets import open as open_dataset
from granular.tools.plain_values import Progress, choose_keys, plain_decoders


class Source:
    """Some keys of a dataset, which can be read more than once. Those in `raw` stay bytes."""

    def __init__(
        self, dataset: AnyPath, keys: Iterable[str] | None, raw: Iterable[str], progress: Progress
    ) -> None:
        self._stored, self._progress = StoredDataset.open(dataset), progress
        self._done = 0
        spec, self.length = self._stored.spec, self._stored.length
        self.raw = choose_keys(spec, raw) if raw else []
        with open_dataset(dataset, None) as reader:
            self.attrs = reader.attrs
        # A spec is sorted, so an import keeps the order of its source among the attributes.
        order = self.attrs.get("column_order")
        first = (
            [key for key in order if isinstance(key, str) and key in spec]
            if isinstance(order, list)
            else []
        )
        self.spec = {
            key: spec[key] for key in choose_keys({k: spec[k] for k in (*first, *spec)}, keys)
        }
        self._decoders = plain_decoders(spec, [key for key in self.spec if key not in self.raw])

    def close(self) -> None:
        """Let go of the dataset's files."""
        self._stored.close()

    def read(self, keys: Sequence[str], turn: int = 0, turns: int = 1) -> Iterator[tuple[Any, ...]]:
        """Yield some keys' values for each datapoint. This is pass number `turn` of `turns`."""
        for count, row in enumerate(self._stored.scan(keys, self._decoders, self.raw), 1):
            yield row
            done = (turn * self.length + count) // turns
            if self._progress and done >= self._done:  # A pass may be made in two parts.
                self._done = done
                self._progress(done, self.length)

    def apply(
        self, functions: Mapping[str, Callable[[Any], Any]], turns: int = 1
    ) -> Iterator[dict[str, Any]]:
        """Yield each datapoint, with a function applied to each key. This is the first pass."""
        for index, row in enumerate(self.read(list(functions), 0, turns)):
            results = {}
            for (key, function), value in zip(functions.items(), row, strict=True):
                try:
                    results[key] = function(value)
                except TypeError as error:  # Only its plugin understands the value.
                    raise ValueError(
                        f"Cannot export datapoint {index}, key {key!r}: {error}. Export that "
                        "key's stored bytes with --raw, or leave it out with --keys."
                    ) from None
            yield results
