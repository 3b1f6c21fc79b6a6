"""Values come back unchanged, through other libraries' files and through an export."""

import base64
import csv
import io
import json
import random

import numpy as np
import pytest

import granular
from granular import tools
from granular.importing.formats import _text_files
from granular.tools import export, import_data

PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
RAW = granular.decoders | dict.fromkeys(["image", "mask", "audio", "video"], bytes)


def random_rows(rng, nested):
    def word():
        return "w" + "".join(rng.choices('ab ,;\t"\n\r\\é\u2028\0', k=rng.randrange(6)))

    makers = [
        word,
        lambda: rng.getrandbits(rng.choice([3, 70])) - 4,
        lambda: rng.random() * 10.0 ** rng.randint(-20, 20),
        lambda: rng.random() < 0.5,
    ]
    if nested:
        makers += [
            lambda: [word() for _ in range(rng.randrange(3))],
            lambda: [rng.random() for _ in range(rng.randrange(3))],
            lambda: rng.choice([1, "a", {"k": [word()]}, [], 2.5]),
        ]
    columns = {f"k{at}": (rng.choice(makers), rng.choice([0, 0.2])) for at in range(4)}
    return [
        {"n": n}
        | {k: None if rng.random() < gaps else make() for k, (make, gaps) in columns.items()}
        for n in range(rng.randint(1, 40))
    ]


@pytest.mark.parametrize("seed", range(30))
def test_random_rows_come_back(load_text, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(_text_files, "BLOCK", rng.choice([30, 100, 1000]))  # Many chunks.
    rows = random_rows(rng, nested=seed % 2)
    if seed % 2:
        sparse = [{k: v for k, v in r.items() if v is not None or not r["n"]} for r in rows]
        name, text = "a.jsonl", "\n".join(json.dumps(r, ensure_ascii=seed % 3) for r in sparse)
        if seed % 4 == 1:
            name, text = "a.json", json.dumps(sparse, indent=rng.choice([None, 2]))
    else:
        out = io.StringIO(newline="")
        writer = csv.DictWriter(out, rows[0], delimiter=rng.choice(",;\t"))
        writer.writeheader()
        writer.writerows(rows)
        name, text = "a.csv", out.getvalue()
    assert load_text(text, name)[1] == {key: [row[key] for row in rows] for key in rows[0]}


COLUMNS = {
    "Label": [1, None, 2**62 + 1],
    "Sepal Length": [0.25, None, 1e-7],
    "größe": ['a "b"\r\nc', "x;y,z\t", None],
    "zip": ["007", "10115", "1e5"],
    "ok": [True, False, True],
}


@pytest.mark.parametrize(
    ("name", "written", "read"),
    [
        ("a.csv", {}, {}),
        ("a.csv.gz", {"encoding": "utf-8-sig", "lineterminator": "\r\n"}, {}),
        ("a.csv", {"sep": ";", "decimal": ","}, {"decimal_comma": True}),
        ("a.csv", {"na_rep": "NA", "float_format": "%.18e"}, {"missing": ["NA"]}),
        ("a.tsv", {"sep": "\t", "encoding": "utf-16"}, {"encoding": "utf-16"}),
        ("a.jsonl.gz", {}, {}),
    ],
)
def test_pandas(tmp_path, name, written, read):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(COLUMNS | {"Label": pd.array(COLUMNS["Label"], "Int64")})
    if "jsonl" in name:
        frame = frame.astype({"Label": object}).assign(tokens=[np.arange(n) for n in range(3)])
        frame.to_json(tmp_path / name, orient="records", lines=True)
    else:
        frame.to_csv(tmp_path / name, index=False, **written)
    import_data(tmp_path / name, tmp_path / "out", **read)
    reader = granular.open(tmp_path / "out")
    assert reader[:, tuple(COLUMNS)] == COLUMNS
    if "jsonl" in name:
        [batch] = granular.Loader(reader, 3, ragged=["tokens"])
        assert batch["tokens"].values.tolist() == [0, 0, 1]


def test_export_gives_json_lines_back(tmp_path):
    rows = [
        {"id": 2**70, "zip": "007", "tokens": [1, 2], "tags": ["a"], "meta": {"x": [0.1]}},
        {"id": None, "zip": "", "tokens": [], "tags": None, "meta": "größe"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    import_data(tmp_path / "a.jsonl", tmp_path / "out")
    export(tmp_path / "out", tmp_path / "b.jsonl")
    assert list(map(json.loads, (tmp_path / "b.jsonl").read_bytes().splitlines())) == rows


ROWS = [
    {
        "id": "007",
        "big": 2**70 * i,
        "score": [0.1, None, -2.5][i],
        "tokens": [[1, 2], [], [3]][i],
        "grid": [[[1.5, 2.5]], None, [[0.5, 1.5], [2.5, 3.5]]][i],
        "holes": [[1, None], [2], []][i],
        "words": [["é", "\n"], None, []][i],
        "Sepal Length": {"a": [i], "b": {"c": None if i else "x"}},
        "turns": [{"role": "user", "ok": True}] * i,
    }
    for i in range(3)
]


def test_json_lines_come_back_from_both_formats(tmp_path):
    pq = pytest.importorskip("pyarrow.parquet")
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    tools.import_data(tmp_path / "in.jsonl", tmp_path / "d", workers=0)
    for name in "out.jsonl", "out.parquet":
        tools.export(tmp_path / "d", tmp_path / name, keys=ROWS[0])
    lines = (tmp_path / "out.jsonl").read_text("utf-8").splitlines()
    assert repr(list(map(json.loads, lines))) == repr(ROWS)
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == ROWS


def test_a_table_keeps_its_order_and_widths_until_a_value_does_not_fit(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pa.table({"z": np.float32([0.1]), "a": np.int8([1]), "m": np.float16([2])})
    pq.write_table(table, tmp_path / "a.parquet")
    spec = import_data(tmp_path / "a.parquet", tmp_path / "d", workers=0).spec
    export(tmp_path / "d", tmp_path / "b.parquet")
    assert pq.read_table(tmp_path / "b.parquet").equals(table)
    with granular.ShardedDatasetWriter(tmp_path / "d", spec, append=True) as writer:
        writer.append({"z": 0.1, "a": 300, "m": 1.0})
    export(tmp_path / "d", tmp_path / "c.parquet")
    assert pq.read_table(tmp_path / "c.parquet").to_pylist()[1] == {"z": 0.1, "a": 300, "m": 1.0}


def test_parquet_comes_back(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {key: [row[key] for row in ROWS] for key in ROWS[0] if key != "big"}
    columns["small"] = pa.array([[1], None, [2, 3]], pa.list_(pa.uint8()))
    columns["pairs"] = pa.array([[[1, 2]], [], [[3, 4]]], pa.list_(pa.list_(pa.float32(), 2)))
    columns["blob"] = [b"\xff", None, b""]
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=1)
    tools.import_data(tmp_path / "in.parquet", tmp_path / "d", workers=0)
    tools.export(tmp_path / "d", tmp_path / "out.parquet")
    back = pq.read_table(tmp_path / "out.parquet")
    assert back.to_pylist() == table.to_pylist()
    assert all(back[key].type == table[key].type for key in ("small", "pairs"))


def test_hugging_face_loads_media_with_its_bytes(datasets, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    png = granular.encoders["png"](pixels)
    wav = granular.encoders["wav"]({"samples": np.arange(80, dtype=np.int16), "rate": 8000})
    clip = granular.encoders["mp4"](np.zeros((2, 16, 16, 3), np.uint8))
    spec = {"photo": "image?", "frames": "png[]", "sound": "wav", "clip": "mp4", "n": "int"}
    with granular.DatasetWriter(tmp_path / "d", spec) as writer:
        writer.append({"photo": png, "frames": [png, png], "sound": wav, "clip": clip, "n": 0})
        writer.append({"photo": None, "frames": [], "sound": wav, "clip": clip, "n": 1})
    tools.export(tmp_path / "d", tmp_path / "x.parquet")
    loaded = datasets.Dataset.from_parquet(str(tmp_path / "x.parquet"), cache_dir=tmp_path / "hf")
    assert isinstance(loaded.features["sound"], datasets.Audio)
    assert loaded.data["sound"][0].as_py() == {"bytes": wav, "path": None}
    assert isinstance(loaded.features["clip"], datasets.Video)
    assert loaded.data["clip"][1].as_py() == {"bytes": clip, "path": None}
    first, second = loaded.remove_columns(["sound", "clip"])
    assert (np.asarray(first["photo"]) == pixels).all()
    assert (np.asarray(first["frames"][1]) == pixels).all()
    assert second == {"photo": None, "frames": [], "n": 1}
    tools.import_data(tmp_path / "x.parquet", tmp_path / "again", workers=0)
    assert tools.show(tmp_path / "again", 0) == tools.show(tmp_path / "d", 0)


@pytest.mark.parametrize("format", ["images", "webdataset", "zarr"])
def test_exports_give_the_values_back(load, picture, make, pack, group, format, tmp_path):
    files = {"cat/a.jpg": picture("JPEG"), "dog/b.gif": picture("GIF")}
    if format == "images":
        source = make(tmp_path / "in", files)
    elif format == "webdataset":
        for name, array in ("dog/b.npy", PIXELS), ("c.npy", np.array(1j)):
            np.save(file := io.BytesIO(), array)
            files[name] = file.getvalue()
        source = pack(tmp_path / "a.tar", files.items())
    else:
        source = group(tmp_path / "in", 3, {"x": PIXELS, "meta/episode_ends": np.array([1, 3])})
    import_data(source, tmp_path / "data")
    export(tmp_path / "data", tmp_path / "back.parquet")
    export(tmp_path / "data", tmp_path / "back.jsonl")
    lines = list(map(json.loads, (tmp_path / "back.jsonl").read_bytes().splitlines()))
    if format == "zarr":
        assert lines == [{"x": PIXELS[:1].tolist()}, {"x": PIXELS[1:].tolist()}]
    else:
        media = [line.get("image") or line.get("jpg") or line["gif"] for line in lines[:2]]
        assert [base64.b64decode(file["base64"]) for file in media] == list(files.values())[:2]
        key, wanted = ("label", 1) if format == "images" else ("npy", PIXELS.tolist())
        assert lines[1][key] == wanted
    first, second = granular.open(tmp_path / "data", RAW), load(tmp_path / "back.parquet")[1]
    for key in first.spec:
        for a, b in zip(first[:][key], second[:][key], strict=True):
            assert np.array_equal(a, b) and np.asarray(a).dtype == np.asarray(b).dtype
