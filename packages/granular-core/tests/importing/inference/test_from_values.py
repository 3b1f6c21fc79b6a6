"""The types of JSON values."""

import json

import pytest


def lines(*values):
    return "".join(f'{{"x": {value}}}\n' for value in values)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["1", "123456789012345678901234567890"], "int?"),
        (["1", "0.5", "1e308", "-Infinity"], "float"),
        (["9007199254740993", "0.5"], "msgpack?"),
        (["1", '"1"', "null"], "msgpack?"),
        (["1", "true"], "msgpack?"),
        (['"007"', '""', '"\\u2028"', "null"], "utf8?"),
        (["[]", "[1, 2]", "[9007199254740993]"], "array"),
        (["[[1, 2], [3, 4]]", "[[0.5]]", "[]", "null"], "array?"),
        (["[9007199254740993]", "[0.5]"], "msgpack?"),
        (["[1, true]", "[1, null]", "[[1], []]"], "msgpack"),
        (["[1]", "[[1]]"], "msgpack?"),
        (["[1]", "[123456789012345678901234567890]"], "int[]?"),
        (['["a"]', "[]"], "utf8[]"),
        (['["a"]', "[]", "null"], "utf8[]?"),
        (['{"a": {"b": [1, 2.5]}}', "{}"], "msgpack?"),
    ],
)
def test_json_values_keep_their_values(load_text, values, kind):
    found, columns = load_text(lines(*values), "a.jsonl")
    assert (found.spec["x"], columns["x"]) == (kind, [json.loads(value) for value in values])
