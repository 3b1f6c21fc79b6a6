"""What plain and sharded dataset writers offer."""

import abc
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from granular.datasets.format.spec import Spec, check_spec
from granular.datasets.write.binding import as_json
from granular.datasets.write.encoding import Encoders, Options, Row, RowEncoder
from granular.utils import Closing


class Writer(Closing, abc.ABC):
    """Appends datapoints to a dataset. What it has flushed survives a kill.

    Attributes:
        attrs: The dataset's attributes, such as class names. `close` stores them as they are then.
    """

    def __init__(
        self,
        spec: Mapping[str, str],
        encoders: Encoders,
        options: Options,
        attrs: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        self.attrs: dict[str, Any] = as_json(dict(attrs or {}))
        self._spec = check_spec(spec)
        self._encoder = RowEncoder(self._spec, encoders, options)

    @property
    def spec(self) -> Spec:
        """The type of each key."""
        return dict(self._spec)

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The bytes of the records and of their tables, with those not yet flushed."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def append(self, value: Mapping[str, Any], flush: bool = True) -> int:
        """Add a datapoint and return its index. If this raises, it was not added.

        With `flush=False`, datapoints wait in memory until about 256 KiB of them is there.
        """
        row, nbytes = self._encoder.encode(value)
        return self._add(row, nbytes, flush)

    def extend(self, datapoints: Iterable[Mapping[str, Any]], workers: int | None = None) -> None:
        """Append many datapoints in order, encoding media and compressing on threads, and flush.

        If one is refused, those before it were added, and `len(writer)` is its index. Threads
        read ahead, so go on from that index, and not from where an iterator stands.

        Args:
            workers: The number of threads: by default one for each core, and with 0 none. Your
                own encoders run on them only if you give a number.
        """
        with contextlib.closing(self._encoder.encode_all(datapoints, workers)) as rows:
            for row, nbytes in rows:
                self._add(row, nbytes, False)
        self.flush()

    @abc.abstractmethod
    def _add(self, row: Row, nbytes: int, flush: bool) -> int:
        """Add an encoded datapoint, and return its index."""

    @abc.abstractmethod
    def flush(self, sync: bool = False) -> None:
        """Make the datapoints survive this process and, with `sync`, a loss of power."""

    def close(self) -> None:
        """Flush, sync and finish the dataset. Closing again does nothing."""
        self._close(None)

    def __exit__(self, *details: object) -> None:
        self._close(next((each for each in details if isinstance(each, BaseException)), None))

    @abc.abstractmethod
    def _close(self, error: BaseException | None) -> None:
        """Store the datapoints. After an `error`, leave the dataset unfinished."""
