"""Which specs can be written and read."""

import numpy as np
import pytest

import granular
from granular import CorruptBagError, DatasetReader, DatasetWriter
from granular.tools import import_data

SOUNDS = [{"sound": {"samples": np.zeros(n), "rate": 8000}} for n in (2, 3)]


def test_unusual_keys_are_stored(tmp_path, write):
    keys = ["Foo", "1a", "a.b", "a", "spec", "a.bag", "größe", "a b", "writer", "$(x)"]
    datapoint = {key: index for index, key in enumerate(keys)}
    assert DatasetReader(write(tmp_path, dict.fromkeys(keys, "int"), [datapoint]))[0] == datapoint


@pytest.mark.parametrize("kind", [DatasetWriter, granular.ShardedDatasetWriter])
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"a/b": "int"}, "'a/b'"),
        ({"": "int"}, "''"),
        ({"x" * 300: "int"}, "200 bytes"),
        ({"a": "int", "A": "int"}, "'a' and 'A'"),
        ({"refs": "int[]"}, "'refs'"),
        ({"Refs": "int[]"}, "'Refs'"),
        ({"a": "nope"}, "'nope'"),
        ({"a": int}, "type names"),
        ({}, "one or more"),
    ],
)
def test_a_bad_spec_is_refused_before_any_file_is_made(tmp_path, kind, spec, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(tmp_path / "data", spec)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ['{"../secret": "bytes"}', '["a"]', '{"a": 1}', '{"a"', ""])
def test_a_bad_spec_file_is_named(tmp_path, text):
    (tmp_path / "spec.json").write_text(text)
    with pytest.raises(CorruptBagError, match=r"spec\.json"):
        granular.open(tmp_path)


@pytest.mark.parametrize(("theirs", "ours"), [("str", "utf8"), ("float32[]", "float")])
def test_another_library_s_type_name_gets_ours(tmp_path, theirs, ours):
    with pytest.raises(ValueError, match=f"did you mean '{ours}'"):
        granular.DatasetWriter(tmp_path, {"a": theirs})


def test_an_import_s_types_are_names(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(TypeError, match=r"types\['a'\] must be a name"):
        import_data(tmp_path / "a.csv", tmp_path / "out", types={"a": float})


def test_a_missing_column_points_to_join(tmp_path, tmp_path_factory):
    with granular.DatasetWriter(tmp_path, {"sound": "tree"}) as writer:
        writer.extend(SOUNDS)
    with pytest.raises(ValueError, match=r"granular\.join"):
        granular.DatasetWriter(tmp_path, {"sound": "tree", "n": "int"}, append=True)
    with granular.DatasetWriter(
        flags := tmp_path_factory.mktemp("flags"), {"flag": "msgpack"}
    ) as writer:
        writer.append({"flag": True})
    with pytest.raises(TypeError, match=r"granular\.join"):
        granular.open(flags).lengths([0], "flag")
