"""Types that the user chooses."""

import pytest


def lines(*values):
    return "".join(f'{{"x": {value}}}\n' for value in values)


def test_overrides_convert_json(load_text):
    text = lines("0.12345678901234567890123", '{"a": [1e999, 99999999999999999999]}', '"t"')
    texts = ["0.12345678901234567890123", '{"a": [1E+999, 99999999999999999999]}', "t"]
    assert load_text(text, "a.jsonl", types={"x": "utf8"})[1]["x"] == texts
    assert load_text(lines(texts[0]), "a.jsonl", types={"x": "float"})[1]["x"] == [float(texts[0])]
    assert load_text(lines('"12"', "3.0"), "a.jsonl", types={"x": "i64"})[1]["x"] == [12, 3]


def test_an_uneven_list_is_no_array(load_text):
    with pytest.raises(ValueError, match=r"line 701.*not a list of numbers that one array holds"):
        load_text(lines(*["[1]"] * 700, "[[1], []]", "[[], [1]]"), "a.jsonl", types={"x": "array"})
