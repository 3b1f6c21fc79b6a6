"""Arrow's parsers and kernels give what Python gives for each value in turn."""

import csv
import io
import json
import random

import numpy as np
import pyarrow as pa
import pytest

import granular
from granular.importing import Chunk, Importer, discovery
from granular.importing.formats import _json_columns, _text_files, jsonl
from granular.importing.formats.csv.rows import Rows
from granular.importing.inference import from_text
from granular.tools import import_data

WORDS = ["a", "é😀", "x, y", 'say "hi"', "a\nb", "a\r\nb", " ", "\0", "2024-01-02", "\ufeff", "007"]


def digits(rng):
    count = rng.choice([1, 1, 2, 3, 3, 8, 15, 16, 17, 18, 19, 20])
    return "".join(rng.choices(rng.choice(["0123456789", "09", "019"]), k=count))


def number_like(rng):
    parts = [rng.choice(["", "", "-"]), rng.choice([digits(rng), "0", "1", ""])]
    if rng.random() < 0.6:
        parts += [".", "0" * rng.choice([0, 0, 3, 12]), digits(rng)]
    if rng.random() < 0.2:
        parts += [rng.choice(["e", "E", "e-", "e+"]), str(rng.choice([5, 20, 308, 320, 999]))]
    return "".join(parts)


def test_the_kinds_of_a_column_are_those_of_its_cells():
    rng = random.Random(0)
    edges = [str(n + step) for n in (2**53, -(2**53), 2**63, -(2**63)) for step in (-1, 0, 1)]
    for _ in range(300):
        cells = [rng.choice([*edges, "NaN", "true", "+1", "NA"]) for _ in range(rng.randint(0, 5))]
        cells += [c for c in (number_like(rng) for _ in range(60)) if c.strip("-")[:1].isdigit()]
        cells = rng.choice([cells, cells, [digits(rng) for _ in range(3)]])
        rng.shuffle(cells)
        expected = {}
        for row, cell in enumerate(cells):
            for kind in from_text._kinds(cell):
                expected.setdefault(kind, row)
        found = from_text.find_kinds(pa.array(["0", *cells])[1:], False)
        for of_the_whole_column in from_text.Cell.VERSION, from_text.Cell.POINT_TEN:
            found.pop(of_the_whole_column, None)
        assert found == expected, cells


def outcome(source, target, **options):
    """Return all that an import gives, or its error."""
    try:
        found = import_data(source, target, **options)
    except ValueError as error:
        return str(error)
    return found, repr(list(granular.open(target))), dict(granular.open(target).attrs)


def both_ways(source, monkeypatch, switch_off, **options):
    fast = outcome(source, source.with_suffix(".fast"), workers=2, **options)
    with monkeypatch.context() as patch:
        patch.setattr(*switch_off, lambda _: None)
        patch.setattr("granular.importing.encode.array_records", lambda *_: None)
        assert fast == outcome(source, source.with_suffix(".slow"), workers=0, **options)
    return None if isinstance(fast, str) else granular.open(source.with_suffix(".fast"))


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    """They take long to start, and would not see the patches."""
    monkeypatch.setattr("granular.importing.workers.Workers._counted", lambda _, c, o: (c, o.value))


CELLS = [
    lambda rng: str(rng.randint(-(10 ** rng.randint(0, 19)), 300)),
    lambda rng: repr(rng.gauss(0, 1) * 10 ** rng.randint(-8, 8)),
    lambda rng: rng.choice(["true", "False", "TRUE"]),
    lambda rng: rng.choice(["1", ".5", "-0", "NaN", "-Infinity", "inf", "1e5", "2.25"]),
    lambda rng: "".join(rng.choices(WORDS, k=2)),
    number_like,
]
PARSERS = {"int": int, "float": float, "bool": lambda cell: cell.lower() == "true", "utf8": str}


@pytest.mark.parametrize("seed", range(40))
def test_csv_against_the_csv_module(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(_text_files, "BLOCK", rng.choice([300, 10_000]))
    makers, gaps = rng.choices(CELLS, k=3), rng.choice([0, 0.2])
    rows = [[str(n)] + [m(rng) * (rng.random() >= gaps) for m in makers] for n in range(30)]
    style = {"delimiter": rng.choice(",;|"), "lineterminator": rng.choice(["\r\n", "\n"])}
    style["quoting"] = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text := io.StringIO(), **style).writerows(["nabc", *rows])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    (source := tmp_path / "a.csv").write_bytes(text.getvalue().encode(encoding))
    options = {"encoding": encoding, "missing": rng.choice([[], ["aa", "NaN"]])}
    reader = both_ways(source, monkeypatch, (Rows, "_usual_columns"), **options)
    for key, cells in zip("nabc", zip(*rows, strict=True), strict=True) if reader else ():
        parse = PARSERS[reader.spec[key].rstrip("?")]
        expected = [parse(c) if c and c not in options["missing"] else None for c in cells]
        assert repr([None if v == "" else v for v in reader[:][key]]) == repr(expected)


USUAL = [
    lambda rng: str(rng.randint(-(2**62), 2**62) >> rng.choice([0, 40, 60])),
    lambda rng: repr(rng.gauss(0, 1) * 10 ** rng.randint(-8, 8)),
    lambda rng: rng.choice(["1", "2.5", "NaN", "-Infinity", "0.0", "-0.0"]),
    lambda rng: rng.choice(["true", "false", "null"]),
    lambda rng: json.dumps(rng.choice(WORDS), ensure_ascii=rng.random() < 0.5),
    lambda rng: '"2024-01-02 03:04:05"',
    lambda rng: json.dumps(rng.choices(range(9), k=rng.randint(0, 3))),
    lambda rng: rng.choice(["[0.5, 1]", "[2]", "[]", "null"]),
    lambda rng: json.dumps(rng.choices(WORDS, k=rng.randint(0, 2))),
    lambda rng: rng.choice(["[true]", "[]"]),
    lambda rng: "null",
]
ODD = r"""
    1 1.0 -0 "1" true null [] [1] [0.5] [null] [[1]] {} 9007199254740993 [9007199254740993] Inf
    18446744073709551616 1e999 1e-999 0.123456789012345678901 12.3456789012345678 -NaN 01 "\ud83d"
    "\ude00" 1,"a":1 null,"a":null 1}{"n":0 1}null{"n":0 1,"new":2 1,
""".split()  # noqa: SIM905


@pytest.mark.parametrize("seed", range(90))
def test_json_lines_against_the_json_module(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(_text_files, "BLOCK", rng.choice([700, 10_000]))
    monkeypatch.setattr(_json_columns, "_SAMPLES", (2, 3))
    makers = dict(zip("abc", rng.choices(USUAL, k=3), strict=True))
    rows = [{k: m(rng) for k, m in makers.items() if k != "b" or n % 7} for n in range(30)]
    if seed < 2 * len(ODD):
        rows[rng.randrange(10, 30)]["a"] = ODD[seed // 2]
        for row in rows[:10] if seed % 2 else ():
            row["a"] = "0.5"
    lines = ["{" + ", ".join(f'"{k}": {v}' for k, v in row.items()) + "}" for row in rows]
    (source := tmp_path / "a.jsonl").write_bytes(rng.choice(["\n", "\r\n"]).join(lines).encode())
    options = rng.choice([{}, {}, {"skip_broken": True}, {"types": {"c": "utf8"}}])
    reader = both_ways(source, monkeypatch, (jsonl, "parse_columns"), **options)
    for row, line in zip(reader, lines, strict=True) if reader and not options else ():
        expected = dict.fromkeys(row) | json.loads(line)
        np.testing.assert_equal(row, expected)


def test_usual_files_need_no_python_values(tmp_path):
    row = {"n": 1, "x": 0.00012345678901234567, "text": "2024-01-02", "tokens": [1, 2]}
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row)}\n" * 100)
    (tmp_path / "a.csv").write_text('n,text\r\n1,"a ""b"",\nc"\r\n')
    for path in tmp_path / "a.jsonl", tmp_path / "a.csv":
        source = discovery.find_source([path], None, tmp_path / "out", False)
        [chunk] = source.importer.split(source.files)
        assert all(column.array is not None for column in chunk.read().values())


def test_a_plugin_may_give_arrow(tmp_path, monkeypatch):
    batch = pa.record_batch({"n": [1, None], "day": pa.array([0, 1], pa.date32()), "v": [[1], []]})

    def split(files):
        yield Chunk(lambda: batch, "a")
        yield Chunk(lambda: pa.Table.from_batches([batch, batch]), "b")

    importer = Importer("mine", claims=lambda path: True, split=split)
    monkeypatch.setattr(discovery, "_choose_importer", lambda *_: importer)
    monkeypatch.setattr(discovery.installed_importers(), "usable", {"mine": importer})
    (tmp_path / "a.mine").write_text("x")
    found = import_data(tmp_path / "a.mine", tmp_path / "out", workers=0)
    assert found.spec == {"n": "int?", "day": "utf8", "v": "array"}
    assert granular.open(tmp_path / "out")[:]["day"] == ["1970-01-01", "1970-01-02"] * 3
