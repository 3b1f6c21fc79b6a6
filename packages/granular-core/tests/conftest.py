import io
import pathlib
import random

import numpy as np
import pytest

import granular

STORES = {}


class MemoryFile(io.RawIOBase):
    """Like a cloud file: no descriptor, and what is written shows only once it is closed."""

    def __init__(self, path, mode):
        self._path, self._mode = path, mode
        self._buffer = io.BytesIO(b"" if mode == "wb" else path.files[path.path])
        self._buffer.seek(0, io.SEEK_END if mode == "ab" else io.SEEK_SET)
        self.write, self.tell = self._buffer.write, self._buffer.tell

    def read(self, size=-1):
        self._path.reads.append(self._path.name)
        return self._buffer.read(size)

    def seek(self, *args):
        self._buffer.seek(*args)

    def close(self):
        if self._mode != "rb" and not self.closed:
            self._path.files[self._path.path] = self._buffer.getvalue()
        super().close()


class MemoryPath:
    """A user's path class that keeps files in a dict, with what Granular 0.21 asks of one."""

    def __init__(self, store, path="data"):
        self.store, self.path, self.name = store, path, path.rpartition("/")[2]
        self.files, self.reads = STORES.setdefault(store, ({}, []))

    def __reduce__(self):
        return MemoryPath, (self.store, self.path)

    def __truediv__(self, name):
        return MemoryPath(self.store, f"{self.path}/{name}")

    def __str__(self):
        return f"memory://{self.path}"

    def exists(self):
        return any(f"{path}/".startswith(f"{self.path}/") for path in list(self.files))

    def mkdir(self):
        pass

    def glob(self, pattern):
        inside = [path for path in list(self.files) if path.startswith(f"{self.path}/")]
        return [
            self / name for name in {path[len(self.path) + 1 :].split("/")[0] for path in inside}
        ]

    def open(self, mode):
        return MemoryFile(self, mode)


@pytest.fixture
def memory_path(tmp_path):
    yield MemoryPath(str(tmp_path))
    del STORES[str(tmp_path)]


@pytest.fixture(params=["local", "path object"])
def anywhere(request, tmp_path, memory_path):
    return tmp_path / "data" if request.param == "local" else memory_path


@pytest.fixture
def write():
    """Write some datapoints, in shards if any shard option is given."""

    def write(path, spec, datapoints, **options):
        sharded = any(name.startswith("shard") for name in options)
        kind = granular.ShardedDatasetWriter if sharded else granular.DatasetWriter
        with kind(path, spec, **options) as writer:
            for datapoint in datapoints:
                writer.append(datapoint, flush=False)
        return path

    return write


@pytest.fixture
def plain():
    """Turn values into ones that `==` compares exactly, arrays included."""

    def plain(value):
        if isinstance(value, np.ndarray):
            return "array", value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list) else (type(value), value)

    return plain


@pytest.fixture
def make_datapoints():
    makers = {
        "int": lambda rng: rng.randint(-(2**40), 2**40) >> rng.randint(0, 40),
        "utf8": lambda rng: "é" * rng.randint(0, 5),
        "bytes": lambda rng: rng.randbytes(rng.randint(0, 30)),
        "msgpack": lambda rng: {"a": [rng.random(), None]},
        "array": lambda rng: np.arange(2 * rng.randint(0, 4), dtype=np.float32).reshape(-1, 2),
    }

    def value(kind, rng):
        if kind.endswith("[]"):
            return [value(kind[:-2], rng) for _ in range(rng.randint(0, 5))]
        return makers[kind](rng)

    def make(spec, count, seed=0):
        rng = random.Random(seed)
        return [{key: value(kind, rng) for key, kind in spec.items()} for _ in range(count)]

    return make


@pytest.fixture
def upstream_files():
    folder = pathlib.Path(__file__).resolve().parents[4] / "shared" / "data" / "upstream"
    if not folder.is_dir():
        pytest.skip("the files written by Granular's releases are not beside this checkout")
    return folder
