"""A dataset is read whole, or refused."""

import contextlib
import json
import pickle
import random
import shutil

import numpy as np
import pytest

import granular
from granular import CorruptBagError, DatasetWriter, ShardedDatasetWriter, tools

pytestmark = pytest.mark.filterwarnings("ignore:The keys of")
SPEC = {"x": "i64", "y": "i64"}
FORMS = {
    "columns": {},
    "refs": {"layout": "refs"},
    "shards": {"shardlen": 700},
    "many shards": {"shardlen": 40, "layout": "refs"},
    "two writers": {"shardlen": 300, "shardstep": 2},
}


def rows(count, changed=()):
    """Versions that differ early have files of one size, with the same last blocks."""
    return [dict.fromkeys(SPEC, -i if i in changed else i) for i in range(count)]


@pytest.fixture
def store(write):
    def store(path, data, form="columns", **options):
        options |= FORMS[form]
        if "shardstep" not in options:
            return write(path, SPEC, data, **options)
        for start in 0, 1:
            write(path, SPEC, data[start::2], shardstart=start, **options)
        return path

    return store


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def read(path, **options):
    with granular.open(path, **options) as reader:
        return reader[:]


@pytest.mark.parametrize("other", ["changed", "shorter", "appended"])
@pytest.mark.parametrize("form", FORMS)
def test_a_mix_of_two_versions_is_one_of_them_or_refused(tmp_path, store, form, other):
    old, new = store(tmp_path / "old", rows(1400), form), tmp_path / "new"
    if other == "appended":
        store(shutil.copytree(old, new), rows(1500)[1400:], form, append=True)
    else:
        store(new, rows(1400 if other == "changed" else 640, (1, 2, 702, 1000)), form)
    versions, rng, outcomes = [read(old), read(new)], random.Random(form + other), set()
    for trial in range(40):
        base, donor = rng.sample([old, new], 2)
        mixed = shutil.copytree(base, tmp_path / "mixed")
        names = sorted(files(old) | files(new))
        for name in rng.sample(names, rng.randint(1, 3)) if trial else ():
            # One file, all of a column, all of a folder, or all but one.
            groups = [[name], [n for n in names if n.parent == name.parent], [*{*names} - {name}]]
            groups += [[n for n in groups[1] if n.name[0] == name.name[0]]] * 3
            action = rng.choice(["take", "take", "take", "drop", "swap"])
            for each in sorted(rng.choice(groups)):
                twin = each.with_name(each.name.replace("x.", "y.", 1))
                if action == "take" and (donor / each).exists():
                    (mixed / each).parent.mkdir(exist_ok=True)
                    shutil.copy(donor / each, mixed / each)
                elif action == "drop":
                    (mixed / each).unlink(missing_ok=True)
                elif (
                    action == "swap"
                    and (mixed / (first := rng.choice(names).parent / twin.name)).exists()
                ):
                    (mixed / each).parent.mkdir(exist_ok=True)
                    shutil.copy(shutil.copy(mixed / first, tmp_path / "file"), mixed / each)
        try:
            found = read(mixed)
        except (ValueError, FileNotFoundError) as error:
            outcomes.add("refused")
            assert str(mixed) in str(error)
            with contextlib.suppress(FileNotFoundError):
                assert not tools.verify(mixed).ok, error
        else:
            outcomes.add("read")
            assert found in versions, trial
        shutil.rmtree(mixed)
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("form", FORMS)
def test_a_column_that_differs_in_one_early_value_is_named(tmp_path, store, form):
    ours, other = (store(tmp_path / str(n), rows(1400, [n]), form) for n in (0, 4))
    for file in sorted(other.rglob("y.*"))[:3]:
        shutil.copy(file, ours / file.relative_to(other))
    with pytest.raises(CorruptBagError, match=r"y\.bag no longer starts"):
        read(ours)
    report = tools.verify(ours, copy_to=tmp_path / "copy")
    assert report.damage[0].file.endswith("y.bag")
    assert all(row["x"] == row["y"] for row in granular.open(tmp_path / "copy"))
    for repair in False, True:
        with pytest.raises(CorruptBagError, match=r"y\.bag"):
            store(ours, rows(2), form, append=True, repair=repair)
    tools.index(ours)
    assert read(ours)["y"] == read(other)["y"]


@pytest.mark.parametrize("form", ["refs", "shards"])
@pytest.mark.parametrize("spec", [{"x": "u64", "y": "i64"}, {"x": "i64"}])
def test_an_edited_spec_is_named(tmp_path, store, form, spec):
    file = min(store(tmp_path, rows(9), form).rglob("spec.json"))
    file.write_text(json.dumps(SPEC, indent=2) + "\r\n")
    assert len(granular.open(tmp_path)) == 9
    file.write_text(json.dumps(spec))
    with pytest.raises(CorruptBagError, match=r"spec\.json has"):
        granular.open(tmp_path)


def test_the_order_of_the_keys_counts_with_references(tmp_path, store):
    (store(tmp_path, rows(2), "refs") / "spec.json").write_text('{"y": "i64", "x": "i64"}')
    with pytest.raises(CorruptBagError, match=r"spec\.json has"):
        granular.open(tmp_path)


@pytest.mark.parametrize("form", ["columns", "shards"])
def test_a_lost_or_changed_manifest_is_named(tmp_path, store, form):
    (file,) = set(store(tmp_path, rows(9), form).rglob("*.json")) - {*tmp_path.rglob("spec.json")}
    sound, whole = file.read_bytes(), read(tmp_path)
    for at in range(0, len(sound), 3):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with pytest.raises(CorruptBagError, match=file.name):
            granular.open(tmp_path)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=f"{file.name} is missing.*granular index"):
        granular.open(tmp_path)
    assert read(tmp_path, strict=False) == whole
    tools.index(tmp_path)
    assert read(tmp_path) == whole


@pytest.mark.parametrize("count", [3, 40])
def test_a_lost_checksum_file_is_named(tmp_path, write, count):
    (write(tmp_path, SPEC, rows(count), shardlen=1) / "000001" / "y.bag.sum").unlink()
    with pytest.raises(CorruptBagError, match=r"000001.y\.bag\.sum is missing"):
        read(tmp_path)
    assert read(tmp_path, strict=False)["y"] == [*range(count)]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_dataset_that_is_rewritten_under_a_reader(tmp_path, store, form, in_place):
    reader = granular.open(path := store(tmp_path / "data", rows(1400), form))
    before, copy = reader[:, ("x",)], pickle.dumps(reader)
    other = store(tmp_path / "other", rows(1400, range(1, 20)), form)
    if not in_place:
        shutil.rmtree(path)
    shutil.copytree(other, path, dirs_exist_ok=True)
    for each in reader, pickle.loads(copy):
        with pytest.raises(CorruptBagError, match=str(path)):
            each[1]
    with contextlib.suppress(CorruptBagError):
        assert reader[:, ("x",)] == before


def test_a_reader_goes_on_while_its_dataset_grows(tmp_path, store):
    early = pickle.dumps(granular.open(store(tmp_path, rows(600))))
    store(tmp_path, rows(2000)[600:], append=True)
    assert list(pickle.loads(early)) == rows(600)


@pytest.mark.parametrize("form", FORMS)
def test_the_id_follows_from_the_contents(tmp_path, store, form):
    first = granular.open(store(tmp_path / "a", rows(1400), form))
    again = store(store(tmp_path / "b", rows(600), form), rows(1400)[600:], form, append=True)
    other = granular.open(store(tmp_path / "c", rows(1400, [1]), form))
    assert first.id == granular.open(again).id == granular.open(again, strict=False).id != other.id
    assert granular.join(first, other).id not in (first.id, granular.join(other, first).id)


@pytest.mark.parametrize("kind", [DatasetWriter, ShardedDatasetWriter])
def test_attributes(anywhere, kind):
    with kind(anywhere, SPEC, attrs={"classes": ("cat", "été"), "rate": 1, "old": 0}) as writer:
        writer.append(rows(1)[0])
        writer.attrs["mean"] = np.float32([0.5, np.inf])
    with kind(anywhere, SPEC, attrs={"rate": 2}, append=True) as writer:
        assert writer.attrs["classes"] == ["cat", "été"]
        del writer.attrs["old"]
    reader = granular.open(anywhere)
    reader.attrs["classes"].clear()
    wanted = {"classes": ["cat", "été"], "rate": 2, "mean": [0.5, np.inf]}
    assert pickle.loads(pickle.dumps(reader)).attrs == granular.join(reader).attrs == wanted


@pytest.mark.parametrize("attrs", [{"names": {0: "cat"}}, {"names": b"cat"}])
def test_attributes_that_would_come_back_changed_are_refused(tmp_path, attrs):
    with pytest.raises(TypeError, match=r"attrs\['names'\]"):
        DatasetWriter(tmp_path, SPEC, attrs=attrs)


@pytest.mark.parametrize("form", FORMS)
def test_a_dataset_without_a_manifest_gains_one(tmp_path, store, form):
    store(tmp_path, rows(1400), form, checksums=False)
    assert not any(tmp_path.rglob("shards*")) and not any(tmp_path.rglob("manifest*"))
    store(tmp_path, rows(1402)[1400:], form, append=True)
    assert sorted(read(tmp_path)["x"]) == [*range(1402)] and tools.verify(tmp_path).ok
    file = max(tmp_path.rglob("spec.json"))
    file.write_text(file.read_text().replace("i64", "u64"))
    with pytest.raises(CorruptBagError, match="was written with"):
        granular.open(tmp_path)


def test_a_shard_that_is_opened_alone_is_bound_too(tmp_path, store):
    ours, other = (store(tmp_path / str(n), rows(1400, [n]), "shards") for n in (0, 704))
    assert len(granular.open(ours / "000001")) == 700 and tools.verify(ours / "000001").ok
    for file in other.glob("000001/y.*"):
        shutil.copy(file, ours / "000001")
    with pytest.raises(CorruptBagError, match=r"y\.bag no longer starts"):
        granular.open(ours / "000001")
    assert not tools.verify(ours / "000001").ok
    assert len(granular.open(shutil.copytree(other / "000001", tmp_path / "copy"))) == 700


def test_only_the_last_shard_is_repaired(tmp_path, write):
    file = write(tmp_path, SPEC, rows(9), shardlen=3) / "000001" / "x.bag"
    sound = file.read_bytes()
    file.write_bytes(sound[:-9])
    with pytest.raises(CorruptBagError, match="copy-to"):
        write(tmp_path, SPEC, [], shardlen=3, append=True, repair=True)
    file.write_bytes(sound)
    assert list(granular.open(tmp_path)) == rows(9)
