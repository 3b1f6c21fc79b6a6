"""An outsider's import, which goes on after it was stopped."""

import pytest

import granular
from granular.datasets import EncodedColumn, ImportJournal

SPEC, REQUEST = {"n": "int"}, {"source": "v1", "scale": (1, 2)}


def run(path, stop=10, request=REQUEST):
    """Import the numbers below 10, or fail at `stop`. Return where this run began."""
    journal = ImportJournal(path, request)
    with journal.writing(SPEC, 10, {"long": [1, 2]}, summary={"short": 1}, shardlen=4) as writer:
        done = len(writer)
        writer.extend_encoded({"n": EncodedColumn("int", range(done, stop))})
        if stop < 10:
            raise ZeroDivisionError
    return done


def test_a_second_run_goes_on_from_the_first(anywhere):
    journal = ImportJournal(anywhere, REQUEST)
    assert journal.read() is None
    with pytest.raises(ZeroDivisionError):
        run(anywhere, stop=6)
    assert journal.read()._asdict() == {"plan": {"long": [1, 2]}, "length": 10, "finished": False}
    with pytest.raises(granular.UnfinishedError, match="should reach 10 datapoints"):
        granular.open(anywhere)
    assert run(anywhere) == 6
    assert journal.read()._asdict() == {"plan": {"short": 1}, "length": 10, "finished": True}
    assert granular.open(anywhere)[:]["n"] == list(range(10))


@pytest.mark.parametrize(
    ("change", "message"), [({"source": "v2"}, "of other files"), ({"scale": 3}, "with scale")]
)
def test_another_request_is_refused(tmp_path, change, message):
    run(tmp_path)
    with pytest.raises(FileExistsError, match=message):
        run(tmp_path, request=REQUEST | change)
    assert len(granular.open(tmp_path)) == 10


def test_a_folder_with_other_data_is_refused_and_left_as_it_is(tmp_path, write):
    write(tmp_path, SPEC, [{"n": 1}])
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(FileExistsError, match="is no import"):
        run(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_run_at_work_keeps_a_second_out(tmp_path):
    with ImportJournal(tmp_path, REQUEST).writing(SPEC, 0), pytest.raises(granular.BagLockedError):
        run(tmp_path)


def test_a_run_that_ends_at_another_length_does_not_finish(tmp_path):
    journal = ImportJournal(tmp_path, REQUEST)
    with pytest.raises(ValueError, match="has 0 datapoints, but its import has 10"):  # noqa: SIM117
        with journal.writing(SPEC, 10):
            pass
    with pytest.raises(granular.UnfinishedError):
        granular.open(tmp_path)
    assert run(tmp_path) == 0
