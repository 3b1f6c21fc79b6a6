"""A beginner's mistakes with a loader get errors that say what to do instead."""

import numpy as np
import pytest

import granular

SOUNDS = [{"sound": {"samples": np.zeros(n), "rate": 8000}} for n in (2, 3)]


def test_a_ragged_dict_names_its_keys():
    with pytest.raises(ValueError, match=r"\['sound/samples', 'sound/rate'\]"):
        next(granular.Loader(SOUNDS, 2, ragged=["sound"]))


def test_ragged_is_no_flag():
    with pytest.raises(TypeError, match="ragged must list the keys"):
        granular.Loader(SOUNDS, 2, ragged=True)


def test_a_state_of_another_plan_names_the_plan():
    rows = [{"a": [1]}, {"a": [2]}]
    state = granular.Loader(rows, 1, plan=granular.Bucket("a")).save()
    with pytest.raises(ValueError, match="and plan of the saved run"):
        granular.Loader(rows, 1).load(state)
