"""From the names of columns to keys."""


def test_names_become_keys_by_one_rule(load_text):
    header = ["a/b", "a_b", "Label", "label", "Label", "", "refs", ".x", " y ", "é" * 150]
    found, columns = load_text(",".join(header) + "\n" + ",".join("abcdefghij") + "\n")
    keys = ["a_b_2", "a_b", "Label", "label_2", "Label_3", "column", "refs_2", "_x", "y", "é" * 100]
    assert columns == {key: [value] for key, value in zip(keys, "abcdefghij", strict=True)}
    assert found.renamed == {k: n for k, n in zip(keys, header, strict=True) if k != n}
    picked = load_text(",".join(header) + "\n" + ",".join("abcdefghij"), keys=["a/b", "Label_3"])[1]
    assert picked == {"a_b_2": ["a"], "Label_3": ["e"]}
