"""Queries and headings, against the same question put to a list of dicts."""

import math
import random
import urllib.parse

import numpy as np
import pytest

import granular
import granular.tools
from granular.viewer import fields, scan, summary

NAMES = ["cat", "dog", "Bobcat", "7"]
SPEC = {"big": "int", "flag": "bool", "half": "array?", "info": "msgpack", "label": "int"}
SPEC |= {"labels": "int[]", "score": "float?", "tags": "utf8[]?", "text": "utf8?"}
SPEC |= {"time": "array", "tokens": "array?", "u": "u64", "blob": "bytes?"}
WORDS = ["Café", "cafe\u0301", "a.b", "axb", "%", "' OR 1=1 --", "ÉTÉ", "猫", "x&y=z", "(", " "]


def make_rows(count=300):
    dice = random.Random(0)

    def maybe(value):
        return None if dice.random() < 0.15 else value

    def words():
        return dice.choices(WORDS, k=dice.randrange(4))

    return [
        {
            "big": 2**53 + dice.randrange(9) if n < 250 else dice.choice([-(10**30), 2**63, 5]),
            "blob": maybe(bytes(dice.randrange(40))),
            "flag": dice.random() < 0.3,
            "half": maybe(np.float32(dice.randrange(10) / 10)),
            "info": maybe({"axb": n, "inner": [{"words": words()}]}),
            "label": dice.randrange(4),
            "labels": dice.choices(range(4), k=dice.randrange(5)),
            "score": maybe(dice.choice([dice.gauss(0, 1), 0.5, math.nan, math.inf, 1e-3])),
            "tags": maybe(words()),
            "text": maybe(" ".join(words())),
            "time": np.datetime64("2024-01-01T00:00:00") + dice.randrange(10**7),
            "tokens": maybe(np.zeros((dice.randrange(30), 2), np.int32)),
            "u": 2**64 - 1 - dice.randrange(500),
        }
        for n in range(count)
    ]


ROWS = make_rows()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("queries") / "data"
    attrs = {"class_names": {"label": NAMES, "labels": NAMES}}
    with granular.ShardedDatasetWriter(path, SPEC, shardlen=125, attrs=attrs) as writer:
        writer.extend(ROWS)
    return path


def ask(client, query, first=0):
    text = query if isinstance(query, str) else urllib.parse.urlencode(query, doseq=True)
    return client.json(f"/matches?{urllib.parse.urlencode({'query': text, 'first': first})}")


def finish(client, query):
    length = client.json("/dataset")["length"]
    while (found := ask(client, query))["scanned"] < length:
        pass
    return found


def matches(client, query):
    pages = range(0, finish(client, query)["listed"], 100)
    return [row for first in pages for row in ask(client, query, first)["rows"]]


def has(row, *words):
    texts = [row["text"] or "", *(row["tags"] or [])]
    texts += row["info"]["inner"][0]["words"] if row["info"] else []
    texts += [NAMES[label] for label in [row["label"], *row["labels"]]]
    return any(word in text.lower() for text in texts for word in words)


def score(row):
    return math.nan if row["score"] is None else row["score"]


FILTERS = [
    ({"is.label": 1}, lambda r: r["label"] == 1),
    ({"is.label": ["cat", 2]}, lambda r: r["label"] in (0, 2)),
    ({"is.label": 7}, lambda r: r["label"] == 3),
    ({"is.labels": "dog", "not.labels": 0}, lambda r: 1 in r["labels"] and 0 not in r["labels"]),
    ({"min.labels": 1, "max.labels": 2}, lambda r: {1, 2} & set(r["labels"])),
    ({"is.big": 2**53 + 1}, lambda r: r["big"] == 2**53 + 1),
    ({"is.big": f"{2**63:,}"}, lambda r: r["big"] == 2**63),
    ({"max.big": "-1e30"}, lambda r: r["big"] == -(10**30)),
    ({"below.big": 5.5}, lambda r: r["big"] < 5.5),
    ({"min.u": 2**64 - 100}, lambda r: r["u"] >= 2**64 - 100),
    ({"min.u": -1, "max.label": "inf"}, lambda r: True),
    ({"is.flag": "True"}, lambda r: r["flag"]),
    ({"min.score": -1, "max.score": " 0.5"}, lambda r: -1 <= score(r) <= 0.5),
    ({"not.score": 0.5}, lambda r: r["score"] != 0.5),
    ({"is.score": "nan"}, lambda r: r["score"] != r["score"]),
    ({"is.half": 0.1}, lambda r: r["half"] == np.float32(0.1)),
    ({"min.time": "2024-03"}, lambda r: r["time"] >= np.datetime64("2024-03")),
    ({"is.text": ""}, lambda r: r["text"] == ""),
    ({"is.tags": "x&y=z"}, lambda r: "x&y=z" in (r["tags"] or [])),
    ({"has.text": "A.B"}, lambda r: "a.b" in (r["text"] or "")),
    ({"minlength.text": 9}, lambda r: len(r["text"] or "") >= 9),
    ({"maxlength.tags": 0}, lambda r: r["tags"] == []),
    ({"minlength.labels": 2, "maxlength.labels": 3}, lambda r: len(r["labels"]) in (2, 3)),
    ({"maxlength.tokens": 4}, lambda r: r["tokens"] is not None and len(r["tokens"]) <= 4),
    ({"minlength.blob": 30}, lambda r: len(r["blob"] or b"") >= 30),
    *[({f"missing.{k}": "true"}, lambda r, k=k: r[k] is None) for k in ("info", "score", "tags")],
    ({"missing.tokens": "no", "is.flag": 0}, lambda r: r["tokens"] is not None and not r["flag"]),
    ({"search": "CAFÉ"}, lambda r: has(r, "café", "cafe\u0301")),
    ({"search": "été", "is.label": 0}, lambda r: has(r, "été") and r["label"] == 0),
    *[({"search": w}, lambda r, w=w: has(r, w.lower())) for w in ["cat", *WORDS[2:]]],
]


@pytest.mark.parametrize("bulky", [False, True])
def test_filters(dataset, serve, monkeypatch, bulky):
    monkeypatch.setattr(fields, "_BULKY", 0 if bulky else 1 << 20)
    client = serve(dataset)
    for query, passes in FILTERS:
        expected = [n for n, row in enumerate(ROWS) if passes(row)]
        assert expected and matches(client, query) == expected, query
        assert not ask(client, query)["unreadable"], query


def in_order(key, measure, descending):
    values = {n: row[key] for n, row in enumerate(ROWS) if not row["flag"]}
    values = {n: None if value is None else measure(value) for n, value in values.items()}
    present = [n for n, value in values.items() if value is not None and value == value]
    ordered = sorted(present, key=values.get, reverse=descending)
    return ordered + [n for n in values if n not in present]


@pytest.mark.parametrize("order", ["ascending", "descending"])
def test_sorts_are_stable_with_missing_values_last(dataset, serve, monkeypatch, order):
    monkeypatch.setattr(scan, "_TOP", 100)
    client = serve(dataset)
    sorts = [(k, "value") for k in ("big", "u", "flag", "half", "label", "score", "text", "time")]
    for key, by in sorts + [(k, "length") for k in ("text", "tags", "labels", "tokens", "blob")]:
        expected = in_order(key, len if by == "length" else lambda x: x, order == "descending")
        query = {"sort": key, "by": by, "order": order, "is.flag": "false"}
        assert matches(client, query) == expected, query


def test_results_beyond_the_memory_are_counted(dataset, serve, monkeypatch):
    monkeypatch.setattr(scan, "MAX_BYTES", 1000)
    client, all_rows = serve(dataset), [n for n, row in enumerate(ROWS) if not row["flag"]]
    for query, expected in {"": all_rows, "&sort=text": in_order("text", str, False)}.items():
        found = matches(client, f"is.flag=no{query}")
        assert 10 < len(found) < len(expected) == ask(client, f"is.flag=no{query}")["found"]
        assert found == expected[: len(found)]


def test_each_bar_of_a_heading_finds_what_it_counts(dataset, serve):
    client = serve(dataset)
    for column in client.json("/dataset")["keys"]:
        found, name = client.json(f"/summary?key={column['key']}"), column["name"]
        bars = [(bar["filter"], bar["count"]) for bar in found.get("bins", [])]
        bars += [({"is": bar["value"]}, bar["count"]) for bar in found.get("classes", [])]
        bars += [({"is": value}, count) for value, count in found.get("odd", {}).items()]
        bars += [({"missing": "true"}, found["missing"])] if found["missing"] else []
        assert found["counted"] == len(ROWS)
        assert name in ("labels", "time") or sum(count for _, count in bars) == len(ROWS), name
        for tests, count in bars:
            query = {f"{test}.{name}": value for test, value in tests.items()}
            assert finish(client, query)["found"] == count, query


@pytest.mark.parametrize(
    "values",
    [[0.0], [-1.7e308, 1.7e308], [5e-324, 0.0], [1e16, 1e16 + 2], [0.1, 0.3, 0.7], [-7], [0, 16]],
)
def test_a_histogram_holds_any_numbers(tmp_path, write, serve, values):
    spec = {"x": type(values[0]).__name__}
    client = serve(write(tmp_path / "d", spec, [{"x": value} for value in values]))
    bins = client.json("/summary?key=0")["bins"]
    assert sum(bar["count"] for bar in bins) == len(values) and len(bins) <= 18
    for bar in bins:
        assert (
            finish(client, {f"{k}.x": v for k, v in bar["filter"].items()})["found"] == bar["count"]
        )


def test_dates_show_their_range(tmp_path, write, serve):
    client = serve(write(tmp_path / "d", {"x": "utf8"}, [{"x": f"2024-0{n}"} for n in (5, 9, 1)]))
    assert client.json("/summary?key=0")["span"] == ["2024-01", "2024-09"]


def test_a_large_key_is_counted_in_a_sample_from_all_over(tmp_path, write, serve, monkeypatch):
    monkeypatch.setattr(summary, "WHOLE_BYTES", 0)
    client = serve(write(tmp_path / "d", {"x": "int"}, [{"x": n // 5000} for n in range(20_000)]))
    found = client.json("/summary?key=0")
    assert found["counted"] == 4096 and [bar["count"] for bar in found["classes"]] == [1024] * 4


def test_a_query_that_makes_no_sense_says_why(dataset, serve):
    client = serve(dataset)
    for query, words in {
        "is.nothing=1": "no key 'nothing'",
        "sort=__import__('os')": "no key",
        "where=1": "no part named 'where'",
        "has.label=1": "no test 'has'. It has is, not, min",
        "is.label=cow": "a number or the name of a class, not 'cow'",
        "min.score=0,5": "a number such as 2.5",
        "min.score=1%2B1": "not '1+1'",
        "missing.text=perhaps": "true or false",
        "sort=blob&by=value": "only by length",
        "sort=u&order=up": "ascending or descending",
    }.items():
        assert words in ask(client, query)["error"]


def test_a_scan_works_only_while_it_is_asked_for(dataset, serve, monkeypatch):
    monkeypatch.setattr(scan, "SECONDS", 0)
    client = serve(dataset)
    steps = [ask(client, "sort=u") for _ in range(2)]
    assert steps[-1]["scanned"] == 125 and len(steps[-1]["rows"]) == 100
    assert finish(client, "is.label=1")["scanned"] == 300
    assert ask(client, "sort=u")["scanned"] == 125


def test_a_scan_goes_on_past_damage_and_says_so(tmp_path, write, serve, damage):
    rows = [{"n": n, "text": b"%500d" % n} for n in range(100)]
    rows[90]["text"] = b"\xff"
    encoders = granular.encoders | {"utf8": bytes}
    path = write(tmp_path / "d", {"n": "int", "text": "utf8"}, rows, encoders=encoders)
    damage(path / "text.bag", 20_000)
    client = serve(path)
    cells = client.cells(1, range(100))
    sound = [n for n, cell in enumerate(cells) if cell["kind"] != "error"]
    assert 80 < len(sound) < 98 and matches(client, {"search": " "}) == sound
    found = ask(client, {"search": " "})
    assert found["unreadable"] == 100 - len(sound) and "text.bag is damaged" in found["reason"]
    assert matches(client, "sort=text")[: len(sound)] == sound
    assert client.json("/summary?key=1")["counted"] == len(sound)


def test_joined_and_compressed_keys_and_those_without_a_codec(tmp_path, write, serve):
    pytest.importorskip("zstandard")
    rows = [{"a": "x" * n, "b": np.ones(9 - n)} for n in range(9)]
    write(tmp_path / "a", {"a": "utf8+zstd", "b": "array+zstd"}, rows, shardlen=4)
    write(tmp_path / "b", {"c": "mine"}, [{"c": bytes(n % 3)} for n in range(9)], encoders=None)
    client = serve(granular.join(tmp_path / "a", granular.open(tmp_path / "b", {"mine": list})))
    assert matches(client, "search=xxx&minlength.c=1&sort=b") == [8, 7, 5, 4]


@pytest.mark.parametrize("bulky", [False, True])
def test_media_is_measured_by_its_headers(anywhere, write, serve, monkeypatch, bulky):
    monkeypatch.setattr(fields, "_BULKY", 0 if bulky else 1 << 20)
    for module in "granular_codecs", "PIL", "soundfile", "av":
        pytest.importorskip(module)
    rows = [
        {
            "image": np.zeros((n, 20 - 2 * n, 3), np.uint8),
            "sound": {"samples": np.zeros(100 * n, np.int16), "rate": 8000},
            "video": np.zeros((n, 16, 16, 3), np.uint8),
        }
        for n in (3, 9, 5)
    ]
    spec = {"image": "png?", "sound": "flac?", "video": "mp4?"}
    client = serve(write(anywhere, spec, [dict.fromkeys(spec), *rows]))
    found = [client.json(f"/summary?key={key}") for key in range(3)]
    assert [(*each["span"], each["unit"], each["missing"]) for each in found] == [
        ("18", "50", "pixels", 1),
        ("300", "900", "samples", 1),
        ("3", "9", "frames", 1),
    ]
    assert matches(client, "sort=image") == [2, 1, 3, 0]
    assert matches(client, "minlength.sound=500&sort=video&order=descending") == [2, 3]


def test_batches_of_some_rows(dataset):
    reader = granular.open(dataset)
    for rows in range(120, 260), range(0), range(299, 400):
        columns = [batch["labels"] for batch in reader.record_batches(["labels"], rows)]
        counts = [count for column in columns for count in column.counts.tolist()]
        assert counts == [len(row["labels"]) for row in ROWS[rows.start : rows.stop]]
    with pytest.raises(ValueError, match="consecutive"):
        next(reader.record_batches(["u"], range(0, 9, 2)))
