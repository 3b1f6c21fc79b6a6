"""Types that the user chooses."""


def lines(*values):
    return "".join(f'{{"x": {value}}}\n' for value in values)


def test_overrides_convert_json(load_text):
    text = lines("0.12345678901234567890123", '{"a": [1e999, 99999999999999999999]}', '"t"')
    texts = ["0.12345678901234567890123", '{"a": [1E+999, 99999999999999999999]}', "t"]
    assert load_text(text, "a.jsonl", types={"x": "utf8"})[1]["x"] == texts
    assert load_text(lines(texts[0]), "a.jsonl", types={"x": "float"})[1]["x"] == [float(texts[0])]
    assert load_text(lines('"12"', "3.0"), "a.jsonl", types={"x": "i64"})[1]["x"] == [12, 3]
