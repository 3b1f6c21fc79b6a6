import itertools
import random

import numpy as np
import pytest

import granular
from granular import Loader, sources


def recordings(count, speakers=200):
    rng = random.Random(0)
    return [
        {"id": i, "speaker": f"s{rng.randrange(speakers)}", "book": i % 3} for i in range(count)
    ]


def values(parts, key):
    return [{row[key] for row in part} for part in parts]


def test_groups_stay_whole_and_in_their_part_as_a_dataset_grows(tmp_path, write):
    rows, spec = recordings(2000), {"id": "int", "speaker": "utf8", "book": "int"}
    path = write(tmp_path / "d", spec, rows[:300], shardlen=200)
    before = values(sources.split(granular.open(path), [6, 3, 1], key="speaker"), "id")
    write(path, spec, rows[300:], shardlen=200, append=True)
    parts = sources.split(granular.open(path), [6, 3, 1], key="speaker")
    after, speakers = values(parts, "id"), values(parts, "speaker")
    assert sorted(itertools.chain(*after)) == list(range(2000))
    assert sum(map(len, speakers)) == 200
    assert [len(own) / 200 for own in speakers] == pytest.approx([0.6, 0.3, 0.1], abs=0.08)
    assert before == [{id for id in ids if id < 300} for ids in after]
    assert values(sources.split(rows[::-1], [0.6, 0.3, 0.1], key="speaker"), "id") == after
    assert values(sources.split(rows, [6, 3, 1], 1, key="speaker"), "id") != after


def test_a_part_can_be_split_again_by_the_same_key():
    train, _ = sources.split([{"id": i} for i in range(2000)], [1, 1], key="id")
    first, second = sources.split(train, [1, 1], key="id")
    assert len(first) / len(second) == pytest.approx(1, abs=0.2)


def test_several_keys_or_a_function_name_a_group():
    rows = recordings(600, speakers=20)
    parts = sources.split(rows, [1, 1], key=["speaker", "book"])
    first, second = ({(row["speaker"], row["book"]) for row in part} for part in parts)
    assert not first & second and set.intersection(*values(parts, "speaker"))
    by_function = sources.split(rows, [1, 1], key=lambda row: row["speaker"])
    assert values(by_function, "id") == values(sources.split(rows, [1, 1], key="speaker"), "id")


@pytest.mark.parametrize("form", [int, float, str, np.int16, np.array, lambda n: b"%d" % n])
def test_a_group_has_the_same_part_in_any_type_and_release(form):
    rows = [{"id": i, "group": form(i)} for i in range(12)]
    assert [row["id"] for row in sources.split(rows, [2, 1], key="group")[1]] == [9, 10, 11]


def test_groups_that_cannot_be_dealt_are_refused():
    for missing in None, float("nan"):
        with pytest.raises(ValueError, match="datapoint 1 has"):
            sources.split([{"k": 1}, {"k": missing}], [1, 1], key="k")
    with pytest.raises(ValueError, match="another seed"):
        sources.split([{"k": 1}] * 9, [1, 1], key="k")


def test_sample_draws_in_proportion_to_the_weights_on_any_ranks():
    rows, weights = [{"id": i} for i in range(6)], np.array([0, 5, 0, 1, 4, 0])
    source = sources.Sample(rows, weights=weights)
    ids = next(Loader(source, 20_000))["id"]
    assert np.bincount(ids, minlength=6) / len(ids) == pytest.approx(weights / 10, abs=0.01)
    assert set(ids) == {1, 3, 4}
    assert (
        [source(step)["id"] for step in range(12)]
        == ids[:12].tolist()
        == [4, 1, 4, 4, 4, 1, 3, 1, 3, 3, 1, 4]
    )
    loader = Loader(source, 7)
    next(loader)
    second = Loader(sources.Sample(rows, weights=list(weights * 2.0)), 5, shard_id=1, num_shards=2)
    second.load(loader.save())
    assert next(second)["id"].tolist() == ids[12:17].tolist()
    for other in None, weights[::-1]:
        with pytest.raises(ValueError, match="different order"):
            Loader(sources.Sample(rows, weights=other), 7).load(loader.save())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "each of its 3 items"),
        ("weight", "For a stored key"),
        ([1, None, 1], "a number for each"),
        ([1, -1, 1], "item 1 has -1"),
        ([1, 1, np.nan], "item 2 has nan"),
        ([0, 0, 0], "above zero"),
    ],
)
def test_sample_refuses_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        sources.Sample(range(3), weights=weights)
