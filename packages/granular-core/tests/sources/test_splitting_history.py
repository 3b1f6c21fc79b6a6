"""A split keeps each item in its part while the dataset grows."""

import shutil

import numpy as np
import pytest

import granular
from granular import sources


def numbered(path, write, start, stop, **options):
    rows = [{"n": n} for n in range(start, stop)]
    if "shardstep" not in options:
        return write(path, {"n": "int"}, rows, append=True, **options)
    for first in 0, 1:
        write(path, {"n": "int"}, rows[first::2], shardstart=first, append=True, **options)
    return path


def nested(reader, weights):
    both = sources.Concat([sources.Select(reader, ["n"]), [{"n": -1}]])
    first, rest = sources.split(both, [0.5, 0.5], seed=3)
    return [first, *sources.split(rest, weights)]


def filtered(reader, weights):
    numbers = np.arange(len(reader))
    even = np.array([row["n"] % 7 != 0 for row in reader])
    return [
        sources.Subset(reader, numbers[~even]),
        *sources.split(sources.Subset(reader, numbers[even]), weights),
    ]


@pytest.mark.parametrize("split", [sources.split, nested, filtered])
@pytest.mark.parametrize("weights", [[0.9, 0.1], [0.7, 0.2, 0.1], [0.80001, 0.19999]])
@pytest.mark.parametrize("options", [{}, {"shardlen": 700}, {"shardlen": 150, "shardstep": 2}])
@pytest.mark.parametrize("checksums", [True, False], ids=["ours", "upstream's"])
def test_split_keeps_each_item_in_its_part(tmp_path, write, split, weights, options, checksums):
    before, length = None, 0
    for more in 200, 1, 1, 37, 3000, 2:
        numbered(
            tmp_path, write, length, length + more, checksums=checksums or length > 0, **options
        )
        reader, length = granular.open(tmp_path), length + more
        parts = split(reader, weights)
        found = [[n for rows in granular.Loader(p, 512) for n in rows["n"].tolist()] for p in parts]
        assert [part[len(part) - 1]["n"] for part in parts] == [own[-1] for own in found]
        assert sorted(n for own in found for n in own if n >= 0) == [*range(length)]
        before = before or [[row["n"] for row in part] for part in split(list(reader), weights)]
        assert all(
            own[: len(old)] == old or {*old} < {*own}
            for old, own in zip(before, found, strict=True)
        )
        assert length > 200 or found == before
        before = found
    sizes = np.array([len(own) for own in found[-len(weights) :]])
    np.testing.assert_allclose(sizes / sizes.sum(), weights, atol=0.02)
    assert len({n % 10 for n in found[-1] if n > 300}) == 10


def test_split_waits_for_a_first_writer_but_not_for_a_later_one(tmp_path):
    with granular.DatasetWriter(tmp_path, {"n": "int"}) as writer:
        writer.extend({"n": n} for n in range(50))
        with pytest.raises(ValueError, match="first writer"):
            sources.split(granular.open(tmp_path), [1, 1])
    with granular.DatasetWriter(tmp_path, {"n": "int"}, append=True) as writer:
        writer.extend({"n": n} for n in range(50, 75))
        early = list(sources.split(granular.open(tmp_path), [1, 1])[1])
        writer.extend({"n": n} for n in range(75, 99))
    assert list(sources.split(granular.open(tmp_path), [1, 1])[1])[: len(early)] == early


def held_out(source):
    return {row["n"] for row in sources.split(source, [0.8, 0.2])[1]}


def test_split_keeps_its_history(tmp_path, write):
    before = held_out(granular.open(path := numbered(tmp_path / "a", write, 0, 100, shardlen=25)))
    for start, rows in enumerate([[], [{"n": n} for n in range(100, 140)], []]):
        write(path, {"n": "int"}, rows, shardlen=25, shardstart=start, shardstep=3, append=True)
    reader = granular.open(path)
    labels = write(tmp_path / "labels", {"label": "int"}, [{"label": 0}] * 140)
    assert before < held_out(reader) == held_out(granular.join(labels, reader))
    assert held_out(sources.Truncate(reader, 999)) == held_out(reader)
    for hidden in sources.Epochs(reader, epochs=1), sources.Subset(reader, range(139, 0, -1)):
        with pytest.raises(ValueError, match="appended to through"):
            held_out(hidden)


def test_a_copy_has_the_same_parts_whatever_its_name(tmp_path, write):
    path = numbered(numbered(tmp_path / "202401", write, 0, 50), write, 50, 150)
    assert held_out(granular.open(path)) == held_out(
        granular.open(shutil.copytree(path, tmp_path / "b"))
    )
