"""References are followed, and bad ones are refused."""

import msgpack
import pytest

import granular
from granular import CorruptBagError, DatasetReader


def with_refs(folder, write, *references):
    write(
        folder, {"a": "int", "b": "int[]"}, [{"a": i, "b": [i]} for i in range(3)], checksums=False
    )
    (folder / "refs.bag").unlink()
    with granular.BagWriter(folder / "refs.bag", version=2) as refs:
        for reference in references:
            refs.append(msgpack.packb(reference))
    return DatasetReader(folder)


def test_references_are_followed(tmp_path, write):
    reader = with_refs(tmp_path, write, [2, []], [0, [1, 2]])
    assert reader[:] == {"a": [2, 0], "b": [[], [1, 2]]}
    assert reader[1] == {"a": 0, "b": [1, 2]}


@pytest.mark.parametrize(
    "reference", [[3, []], [-1, []], [0, [0, 2**40]], [0, [2, -1]], [0], [0.0, []], [0, 1], "ab"]
)
def test_bad_references_are_refused(tmp_path, write, reference):
    reader = with_refs(tmp_path, write, [0, []], reference)
    for index in 1, [0, 1]:
        with pytest.raises(CorruptBagError, match=r"Datapoint 1, record 1 of .*refs\.bag"):
            reader[index]
