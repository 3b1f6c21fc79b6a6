"""A seekable record file: bytes in, bytes out.

>>> import tempfile
>>> with tempfile.TemporaryDirectory() as folder:
...     with BagWriter(f"{folder}/words.bag") as writer:
...         indices = [writer.append(word) for word in (b"one", b"two", b"three")]
...     with BagReader(f"{folder}/words.bag") as reader:
...         reader[-1], reader[:2]
(b'three', [b'one', b'two'])
"""

from bagfile.cloud.settings import network
from bagfile.errors import BagLockedError, CorruptBagError, LimitError, StoreError
from bagfile.format.limits import limits
from bagfile.read.reader import BagReader
from bagfile.records import Records
from bagfile.write.writer import BagWriter

__all__ = [
    "BagLockedError",
    "BagReader",
    "BagWriter",
    "CorruptBagError",
    "LimitError",
    "Records",
    "StoreError",
    "limits",
    "network",
]
