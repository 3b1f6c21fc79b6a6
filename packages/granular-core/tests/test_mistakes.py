"""A beginner's mistakes get errors that say what to do instead."""

import numpy as np
import pytest

import granular
from granular.tools import import_data, verify

SOUNDS = [{"sound": {"samples": np.zeros(n), "rate": 8000}} for n in (2, 3)]


def test_a_ragged_dict_names_its_keys():
    with pytest.raises(ValueError, match=r"\['sound/samples', 'sound/rate'\]"):
        next(granular.Loader(SOUNDS, 2, ragged=["sound"]))


def test_ragged_is_no_flag():
    with pytest.raises(TypeError, match="ragged must list the keys"):
        granular.Loader(SOUNDS, 2, ragged=True)


def test_opening_files_points_to_import(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(NotADirectoryError, match=r"a\.csv is a file.*'granular import'"):
        granular.open(tmp_path / "a.csv")
    for function in granular.open, verify:
        with pytest.raises(FileNotFoundError, match="'granular import'"):
            function(tmp_path)


@pytest.mark.parametrize(("theirs", "ours"), [("str", "utf8"), ("float32[]", "float")])
def test_another_library_s_type_name_gets_ours(tmp_path, theirs, ours):
    with pytest.raises(ValueError, match=f"did you mean '{ours}'"):
        granular.DatasetWriter(tmp_path, {"a": theirs})


def test_an_import_s_types_are_names(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(TypeError, match=r"types\['a'\] must be a name"):
        import_data(tmp_path / "a.csv", tmp_path / "out", types={"a": float})


def test_a_missing_column_points_to_join(tmp_path):
    with granular.DatasetWriter(tmp_path, {"sound": "tree"}) as writer:
        writer.extend(SOUNDS)
    with pytest.raises(ValueError, match=r"granular\.join"):
        granular.DatasetWriter(tmp_path, {"sound": "tree", "n": "int"}, append=True)
    with pytest.raises(TypeError, match=r"granular\.join"):
        granular.open(tmp_path).lengths([0], "sound")


def test_a_state_of_another_plan_names_the_plan():
    rows = [{"a": [1]}, {"a": [2]}]
    state = granular.Loader(rows, 1, plan=granular.Bucket("a")).save()
    with pytest.raises(ValueError, match="and plan of the saved run"):
        granular.Loader(rows, 1).load(state)
