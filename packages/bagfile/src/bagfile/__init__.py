"""A seekable record file: bytes in, bytes out.

>>> import tempfile
>>> with tempfile.TemporaryDirectory() as folder:
...     with BagWriter(f"{folder}/words.bag") as writer:
...         indices = [writer.append(word) for word in (b"one", b"two", b"three")]
...     with BagReader(f"{folder}/words.bag") as reader:
...         reader[-1], reader[:2]
(b'three', [b'one', b'two'])
"""

from bagfile import zstd
from bagfile.errors import BagLockedError, CorruptBagError, LimitError, StoreError
from bagfile.extras import require
from bagfile.paths import as_path
from bagfile.reader import BagReader
from bagfile.records import Ints, Records
from bagfile.settings import limits, network
from bagfile.writer import BagWriter

__all__ = [
    "BagLockedError",
    "BagReader",
    "BagWriter",
    "CorruptBagError",
    "Ints",
    "LimitError",
    "Records",
    "StoreError",
    "as_path",
    "limits",
    "network",
    "require",
    "zstd",
]
