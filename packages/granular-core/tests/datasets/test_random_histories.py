"""Random histories of one dataset, against a list of dicts."""

import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import granular

BLOBS = st.builds(
    lambda byte, size: bytes([byte]) * size,
    st.integers(0, 3),
    st.sampled_from([0, 1, 8, 4095, 70_000]),
)
VALUES = {"int": st.integers(), "bytes": BLOBS, "bytes[]": st.lists(BLOBS, max_size=3)}
SPECS = [{"a": "int", "b": "bytes"}, {"a": "bytes[]", "b": "int"}, {"a": "bytes"}]


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.path, self.writer = self.root / "0", None
        self.rows, self.flushed, self.readers = [], 0, []

    @initialize(spec=st.sampled_from(SPECS), sharded=st.booleans(), refs=st.booleans())
    def create(self, spec, sharded, refs):
        self.spec, self.sharded, self.layout = spec, sharded, "refs" if refs else None
        self.reopen(True, 3)

    @rule(checksums=st.booleans(), shardlen=st.integers(1, 4))
    def reopen(self, checksums, shardlen):
        if self.writer is not None:
            self.writer.close()
        self.flushed = len(self.rows)
        options = {"append": True, "checksums": checksums, "layout": self.layout}
        if self.sharded:
            options["shardlen"] = shardlen
        kind = granular.ShardedDatasetWriter if self.sharded else granular.DatasetWriter
        self.writer = kind(self.path, self.spec, **options)
        assert len(self.writer) == len(self.rows)

    @rule(data=st.data(), flushes=st.lists(st.booleans(), min_size=1, max_size=4))
    def append(self, data, flushes):
        for flush in flushes:
            row = {key: data.draw(VALUES[kind]) for key, kind in self.spec.items()}
            assert self.writer.append(row, flush) == len(self.rows)
            self.rows.append(row)
            self.flushed = len(self.rows) if flush else self.flushed

    @rule(data=st.data())
    def append_a_bad_datapoint(self, data):
        row = {key: data.draw(VALUES[kind]) for key, kind in self.spec.items()}
        with pytest.raises(TypeError):
            self.writer.append(row | {max(row): 0.5})

    @rule(checksums=st.booleans())
    def crash(self, checksums):
        """Go on in a copy of the files as they are, which is what a kill leaves."""
        self.path = shutil.copytree(self.path, self.root / str(int(self.path.name) + 1))
        self.rows = self.open_a_reader(False, strict=False)
        self.reopen(checksums, 2)

    @rule(cached=st.booleans())
    def read(self, cached):
        self.open_a_reader(cached)

    def open_a_reader(self, cached, strict=True):
        reader = granular.open(self.path, cache_keys=["a"] * cached, strict=strict)
        assert self.flushed <= len(reader) <= len(self.rows)
        self.readers.append((reader, self.rows[: len(reader)]))
        return self.rows[: len(reader)]

    @precondition(lambda self: self.readers)
    @rule(data=st.data(), copied=st.booleans())
    def use_an_earlier_reader(self, data, copied):
        reader, rows = self.readers[data.draw(st.integers(0, len(self.readers) - 1))]
        reader = pickle.loads(pickle.dumps(reader)) if copied else reader
        span = data.draw(st.slices(len(rows)))
        assert reader[span] == {key: [row[key] for row in rows[span]] for key in reader.spec}
        assert list(reader) == rows

    def teardown(self):
        try:
            if self.writer is not None:
                self.writer.close()
                assert list(granular.open(self.path)) == self.rows
            assert all(list(reader) == rows for reader, rows in self.readers)
        finally:
            shutil.rmtree(self.root)


TestHistory = History.TestCase
TestHistory.settings = settings(
    max_examples=40, stateful_step_count=20, deadline=None, derandomize=True, database=None
)
