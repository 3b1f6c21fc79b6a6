import io
import pathlib
import random

import pytest

from bagfile import BagWriter


class Wrapped(io.RawIOBase):
    """A file that hides its descriptor, as a cloud library's does, and logs its reads."""

    def __init__(self, path, mode, log):
        self._file, self._name, self._log = path.open(mode), path.name, log

    def read(self, size=-1):
        self._log.append(self._name)
        return self._file.read(size)

    def write(self, data):
        return self._file.write(data)

    def seek(self, *args):
        self._file.seek(*args)

    def tell(self):
        return self._file.tell()

    def flush(self):
        if not self._file.closed:
            self._file.flush()

    def close(self):
        self._file.close()


class OwnPath:
    """A user's path class, with no more than Granular asks of one."""

    def __init__(self, path, log=None):
        self._path, self.log = pathlib.Path(path), [] if log is None else log
        self.name = self._path.name

    @property
    def parent(self):
        return OwnPath(self._path.parent, self.log)

    def __truediv__(self, name):
        return OwnPath(self._path / name, self.log)

    def __str__(self):
        return f"own:{self._path}"

    def exists(self):
        return self._path.exists()

    def mkdir(self):
        self._path.mkdir(parents=True, exist_ok=True)

    def glob(self, pattern):
        return [OwnPath(path, self.log) for path in self._path.glob(pattern)]

    def open(self, mode):
        return Wrapped(self._path, mode, self.log)


@pytest.fixture
def own_path():
    return OwnPath


@pytest.fixture(params=["mapped", "ranged"])
def via(request):
    """Turn a path into one that is read by mapping, or by ranges."""
    return pathlib.Path if request.param == "mapped" else OwnPath


@pytest.fixture
def make_records():
    def make(count, largest=40, seed=0):
        rng = random.Random(seed)
        return [rng.randbytes(rng.randint(0, largest)) for _ in range(count)]

    return make


@pytest.fixture
def write():
    def write(path, records, **options):
        with BagWriter(path, **options) as writer:
            for record in records:
                writer.append(record, flush=False)
        return path

    return write
