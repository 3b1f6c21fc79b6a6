"""Random datasets of every type come back from an export just as they were."""

import functools
import importlib.util
import math
import random

import msgpack
import numpy as np
import pytest
from pyarrow import parquet

import granular
from granular import tools

pytestmark = pytest.mark.filterwarnings("ignore:No one Parquet type")

DTYPES = ["?", "i1", "u1", "i2", ">i2", "u2", "i4", ">u4", "i8", "u8", "f2", "f4", ">f4", "f8", "g"]
DTYPES += ["c8", "c16", "G", "U1", "U3", ">U2", "S1", "S3", "V2", "M8[D]", "M8[s]", "M8[ms]"]
DTYPES += ["M8[ns]", "M8[Y]", "M8[10s]", "m8[us]", ">m8[ms]", "m8[s]", "m8[5D]"]
FLOATS = [0.0, -0.0, 1.0, 0.1, -2.5, 1e300, 5e-324, 2.0**60, math.nan, math.inf, -math.inf]
TEXTS = ["", " ", "a", "NaN", "Infinity", "null", "007", "1.5", 'é"\\\n\0\u2028😀', "[1]"]
# Names that the forms of JSON use, or that look like paths.
NAMES = [["a", "b"], ["b", "a"], ["a"], [], ["a.b", ""], ["base64"], ["pairs"], ["real", "imag"]]
NAMES += [["$granular", "value"], ["bytes", "path"], ["dtype", "shape", "data"], [1, "a"]]
NAMES += [[b"k", None, (1, "x"), 0.5], ["seconds", "nanoseconds"]]
SUFFIXES = ["", "", "", "?", "?", "[]", "?[]", "[]?", "?[]?", "[]?[]"]
if importlib.util.find_spec("zstandard"):
    SUFFIXES += ["+zstd", "+zstd?", "?+zstd", "+zstd[]", "+zstd[]?"]


class Makers:
    """Each method returns a function that makes one column's values, alike or now and then not."""

    def __init__(self, rng):
        self.rng = rng

    def some_of(self, values):
        chosen = self.rng.sample(values, self.rng.randint(1, len(values)))
        return lambda: self.rng.choice(chosen)

    def integers(self, low, high):
        edges = [0, 1, -1, 300, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1, -(2**70), 10**40, 10**80]
        return self.some_of([n for n in edges if low <= n <= high])

    def arrays(self):
        rng = self.rng
        dtypes = rng.sample(DTYPES, rng.choice([1, 1, 1, 2]))
        ranks = rng.sample([0, 1, 1, 1, 2, 2, 3], rng.choice([1, 1, 1, 2]))
        axes = [self.some_of([0, 1, 2, 3]) if rng.random() < 0.6 else lambda: 2 for _ in range(3)]
        is_tight = rng.random() < 0.5

        def make():
            dtype = np.dtype(rng.choice(dtypes))
            shape = [axis() for axis in axes[: rng.choice(ranks)]]
            if dtype.kind in "iuV":
                return np.ndarray(shape, dtype, rng.randbytes(math.prod(shape) * dtype.itemsize))
            choices = {
                "f": FLOATS,
                "c": [1j, complex(math.nan, -0.1), complex(math.inf, 0)],
                "U": ["", "a", "\0b", "é", "NaN", "\ud83d"],
                "S": [b"", b"\xff", b"\0a"],
            }.get(dtype.kind, [0, 1, -7, 20000, 2**40, -(2**63)])
            items = np.array(rng.choices(choices, k=math.prod(shape)) or choices[:0])
            with np.errstate(all="ignore"):
                items = items.astype("i8") if dtype.kind in "mM" else items
                return items.astype(
                    dtype.kind if is_tight and dtype.kind in "US" else dtype
                ).reshape(shape)

        return make

    def trees(self, with_arrays, depth=0):
        rng = self.rng

        def inner():
            return self.trees(with_arrays, depth + 1)

        def lists():
            item = inner()
            return lambda: [item() for _ in range(rng.randrange(3))]

        def dicts():
            shapes = [{n: inner() for n in names} for names in rng.sample(NAMES, rng.randint(1, 2))]
            return lambda: {name: make() for name, make in rng.choice(shapes).items()}

        def gaps():
            return self.some_of([np.arange(2, dtype="i4"), np.zeros(0, "i4"), [1, None], [None]])

        kinds = [self.of(base) for base in ("utf8", "bytes", "float", "bool")]
        kinds = [lambda make=make: make for make in kinds] + [
            lambda: self.integers(-(2**63), 2**64 - 1),
            lambda: self.some_of([None, 1, 0.5, msgpack.Timestamp(1, 2), msgpack.ExtType(5, b"x")]),
            lambda: self.some_of([1, 2, 0.5, 3.0]),
        ]
        kinds += [self.arrays] * 3 + [gaps] if with_arrays else []
        kinds += [lists, dicts] * 4 if depth < 3 else []
        makers = [kind() for kind in rng.sample(kinds, rng.choice([1, 1, 1, 2]))]
        return lambda: None if rng.random() < 0.1 else rng.choice(makers)()

    def of(self, name):
        rng = self.rng
        if name.endswith("?"):
            make, share = self.of(name[:-1]), rng.choice([0, 0.3, 0.3, 1])
            return lambda: None if rng.random() < share else make()
        if name.endswith("[]"):
            make = self.of(name[:-2])
            return lambda: [make() for _ in range(rng.randrange(3))]
        return {
            "int": lambda: self.integers(-math.inf, math.inf),
            "i64": lambda: self.integers(-(2**63), 2**63 - 1),
            "u64": lambda: self.integers(0, 2**64 - 1),
            "float": lambda: self.some_of(FLOATS),
            "bool": lambda: self.some_of([True, False]),
            "utf8": lambda: self.some_of(TEXTS),
            "bytes": lambda: self.some_of([b"", b"\0", b"\xff\xfe", b"text"]),
            "array": self.arrays,
            "msgpack": lambda: self.trees(False),
            "tree": lambda: self.trees(True),
        }[name]()


def exactly(value):
    """Return what is equal only for values of one type, dtype, shape, order and sign."""
    if isinstance(value, np.ndarray):
        items = value.view(f"V{value.itemsize}") if value.dtype.kind in "mM" else value
        return value.dtype.str, value.shape, repr(items.tolist())
    if type(value) is dict:
        return "dict", [(repr(key), exactly(item)) for key, item in value.items()]
    return [*map(exactly, value)] if type(value) is list else repr(value)


def comes_back(folder, name, spec, rows, attrs=None, decoders=granular.decoders, **options):
    """Store rows, export them and import the file. Compare the result with the rows."""
    kind = granular.ShardedDatasetWriter if options else granular.DatasetWriter
    with kind(folder / "first", spec, attrs=attrs, **options) as writer:
        writer.extend(rows)
    assert tools.export(folder / "first", folder / "files" / name) == len(rows)
    tools.import_data(folder / "files", folder / "second", workers=0)
    with granular.open(folder / "second", decoders) as reader:
        assert (reader.spec, reader.attrs, len(reader)) == (spec, attrs or {}, len(rows))
        for key in spec:
            found, wanted = reader[:, [key]][key], [row[key] for row in rows]
            assert exactly(found) == exactly(wanted), spec[key]


FORMATS = pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])


@FORMATS
@pytest.mark.parametrize("seed", range(40))
def test_random_datasets(tmp_path, monkeypatch, name, seed):
    rng = random.Random(seed)
    # Small batches, so that late values change the schema.
    monkeypatch.setattr("granular.interchange.batches.BATCH_BYTES", rng.choice([500, 1 << 20]))
    bases = ["int", "i64", "u64", "float", "bool", "utf8", "bytes"]
    bases += ["array", "msgpack", "tree"] * 4
    spec = {f"k {n}": rng.choice(bases) + rng.choice(SUFFIXES) for n in range(rng.randint(1, 12))}
    makers = {key: Makers(rng).of(kind.replace("+zstd", "")) for key, kind in spec.items()}
    length = rng.choice([0, 1, 3, 12, 12, 12])
    rows = [{key: make() for key, make in makers.items()} for _ in range(length)]
    attrs = rng.choice([{}, {"by": "é", "n": [1, 0.5, None], "class_names": {"k 0": ["a", "b"]}}])
    if (order := rng.sample(list(spec), len(spec))) != sorted(spec) and seed % 2:
        attrs["column_order"] = order
    comes_back(tmp_path, name, spec, rows, attrs, **rng.choice([{}, {"shardlen": 5}]))


@FORMATS
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("int", [1, 2**70]),
        ("float", [1.0, 2.0]),
        ("utf8", []),
        ("tree", [functools.reduce(lambda inner, _: {"a": [inner]}, range(40), b"deep")]),
        ("tree", [{f"k{n}": [b"x", np.ones(1, "f2"), math.nan][n % 3]} for n in range(2500)]),
        ("tree", [{"a": 1, "b": 2}, {"b": 3, "a": 4}]),
        ("tree", [[1, 0.5], [2.5]]),
        ("tree", [[1, 1.0]]),
        ("tree", [np.arange(2), [0, 1], "NaN", math.nan]),
        ("tree", [np.ones(1, "f4"), [0.1, None]]),
        ("array", [np.ones(1, "f4"), np.ones(1, "i2")]),
        ("array", [np.ones((0, 2)), np.ones((0, 3)), np.ones((2, 0, 1))]),
    ],
)
def test_values_that_look_alike(tmp_path, name, kind, values):
    comes_back(tmp_path, name, {"v": kind}, [{"v": value} for value in values])


@FORMATS
def test_keys_that_an_import_would_rename(tmp_path, name):
    spec = {" a ": "int", "a": "utf8", "refs": "float", "split": "bool"}
    comes_back(tmp_path, name, spec, [{" a ": 1, "a": "b", "refs": math.inf, "split": True}])


@FORMATS
def test_media_and_the_types_of_plugins(tmp_path, name):
    for module in "granular_codecs", "PIL", "av", "soundfile", "zarr":
        pytest.importorskip(module)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    sound = {"samples": np.arange(80, dtype=np.int16), "rate": 8000}
    values = dict.fromkeys(["png", "jpg", "webp"], pixels[0]) | dict.fromkeys(
        ["wav", "flac"], sound
    )
    values |= dict.fromkeys(["mp4", "webm"], pixels)
    files = {kind: granular.encoders[kind](value) for kind, value in values.items()}
    files |= {"image": files["png"], "audio": files["flac"], "video": files["mp4"]}
    spec = {kind: kind for kind in files} | {"a": "jpg?", "b": "png?[]", "c": "wav[]?", "z": "zarr"}
    spec["d"] = "png[]?[]"
    rows = [
        files
        | {
            "a": files["jpg"],
            "b": [None, files["png"]],
            "c": None,
            "d": [None, [files["png"]]],
            "z": pixels,
        },
        files | {"a": None, "b": [], "d": [[]], "c": [files["wav"]], "z": pixels[:1, :3]},
    ]
    comes_back(tmp_path, name, spec, rows, None, granular.decoders | dict.fromkeys(files, bytes))


def test_a_file_that_another_program_has_edited(tmp_path):
    spec = {"a": "i64", "b": "i64", "c": "array", "d": "i64"}
    rows = [dict.fromkeys("abd", n) | {"c": np.ones((n, 2), "u1")} for n in range(3)]
    comes_back(tmp_path, "a.parquet", spec, rows)
    table = parquet.read_table(tmp_path / "files/a.parquet").slice(1).drop_columns("d")
    table = table.set_column(0, "a", [[1, None]]).set_column(1, "b", [["x", "y"]])
    parquet.write_table(table, tmp_path / "b.parquet", row_group_size=1)
    found = tools.import_data(tmp_path / "b.parquet", tmp_path / "third", workers=0)
    assert found.spec == {"a": "i64?", "b": "utf8", "c": "array"}
    assert exactly(granular.open(tmp_path / "third")[1]) == exactly(
        {"a": None, "b": "y", "c": rows[2]["c"]}
    )


def test_the_values_of_a_plugin_that_is_not_installed(tmp_path):
    comes_back(tmp_path, "a.jsonl", {"v": "array?"}, [{"v": np.ones(2, "f2")}])
    sidecar = tmp_path / "files/a.jsonl.granular.json"
    sidecar.write_text(sidecar.read_text().replace('"array?"', '"unheard?"'))
    assert tools.import_data(tmp_path / "files", tmp_path / "third").spec == {"v": "tree?"}
    assert exactly(granular.open(tmp_path / "third")[0]) == exactly({"v": np.ones(2, "f2")})


@pytest.mark.parametrize(
    ("old", "new"),
    [('"spec"', '"x"'), ('"size"', '"x"'), ('"array?"', "1"), ('"means"', '"in"'), ("}", "")],
)
def test_a_damaged_description_is_named(tmp_path, old, new):
    comes_back(tmp_path, "a.jsonl", {"v": "array?"}, [{"v": np.ones(2, "f2")}])
    sidecar = tmp_path / "files/a.jsonl.granular.json"
    sidecar.write_text(sidecar.read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"granular\.json is damaged .* delete that file"):
        tools.import_data(tmp_path / "files", tmp_path / "third")
