"""The steps of a change of columns, wherever the dataset lies."""

import itertools
from collections.abc import Mapping

import numpy as np

from bagfile import BagLockedError, as_path
from bagfile.lowlevel import open_bags
from bagfile.storage import AnyPath, local_path, storage_of
from granular.datasets.format.key_attrs import attrs_of_keys
from granular.datasets.format.manifest import Manifest, UnfinishedError, root_of
from granular.datasets.format.opening import Found, find_plain, find_sharded, unfinished
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import Spec, check_spec
from granular.datasets.write.columns.draft import REMEDY, Draft, NextShard, spans
from granular.datasets.write.columns.in_store import StoreDraft
from granular.datasets.write.columns.on_disk import DiskDraft
from granular.datasets.write.encoding import EncodedColumn, check_encoded
from granular.datasets.write.shard_writer import ShardOptions, ShardWriter, open_shard
from granular.utils import Closing


def _open_draft(directory: AnyPath) -> Draft:
    local, storage = local_path(directory), storage_of(directory)
    if not local and (storage.writes_in_place or not storage.can_list):
        raise ValueError(
            f"Cannot change {directory}, which is not on a disk or in a bucket. {REMEDY}"
        )
    draft = DiskDraft(local) if local else StoreDraft(directory)
    if (around := root_of(draft.root.directory)[0]).sharded:
        raise ValueError(f"{directory} is only a shard. Change all of {around.directory}.")
    return draft


class ColumnChange(Closing):
    """Changes the columns of a finished dataset, on a disk or in a bucket.

    To add columns, call `begin` and then `extend_encoded`. Readers see nothing until `commit`.

    Args:
        request: A text that names this change. In a bucket, opening finishes a commit that was
            stopped, and raises if that was another request's.

    Attributes:
        directory: The dataset's folder.
        spec: The spec that the dataset has now.
        recovered: If opening has finished this very request, the keys that it added. Else None.
    """

    def __init__(self, dataset: AnyPath, request: str = "") -> None:
        super().__init__()
        self._draft = draft = _open_draft(as_path(dataset))
        self.directory, self._request = draft.root.directory, request
        self._writer: ShardWriter | None = None
        self._shards, self._manifest = self._find()  # No lock goes where there is no dataset.
        self.spec: Spec = dict(self._shards[0].spec)
        self.recovered = draft.recovered[1] if draft.recovered else None
        if draft.recovered and not (request and draft.recovered[0] == request):
            raise BagLockedError(
                f"Another change of the columns of {dataset} had been stopped. It is now "
                f"finished, which leaves the keys {list(self.spec)}. This call has done nothing "
                "else, so run it again if you still need it."
            )
        try:
            draft.lock()
        except BaseException:
            self.close()
            raise
        self._added: Spec = {}
        self._ends = list(itertools.accumulate(shard.length for shard in self._shards))
        self._parts: list[Shard] = []  # The new columns of the shards that have all of theirs.
        self._done = 0

    def _find(self) -> Found:
        found = (find_sharded if self._draft.root.sharded else find_plain)(self.directory, True)
        if reason := unfinished(self.directory, at_work=True):
            raise UnfinishedError(reason)
        return found

    def _options(self, spec: Spec) -> ShardOptions:
        return ShardOptions(check_spec(spec), "refs" if self._shards[0].refs else None)

    def begin(self, spec: Mapping[str, str], job: str) -> int:
        """Start on columns of this spec, and return how many of their rows are there already.

        Rows are kept from an earlier run only if it had the same dataset, spec and `job` text.
        """
        self._added = check_spec(spec)
        whole = self._options(self.spec | self._added)
        self._part_options = ShardOptions(self._added, "refs" if whole.refs else None, repair=True)
        self._job = repr([job, self._added, [shard.describe() for shard in self._shards]]).encode()
        self._start(fresh=False)
        return self._done

    def discard(self) -> None:
        """Delete the rows of the new columns so far, to start again from the first."""
        self._start(fresh=True)

    def _start(self, fresh: bool) -> None:
        self._close_writer()
        self._parts = []
        self._draft.begin(self._job, fresh)
        self._advance()

    def _advance(self) -> None:
        """Close the parts that are complete, and open the first that is not."""
        while (at := len(self._parts)) < len(self._shards):
            length = self._shards[at].length
            if self._writer is None and not self._draft.has_part(at, self._added, length):
                self._writer = open_shard(self._draft.folder(at), self._part_options)
            if self._writer is not None and len(self._writer) < length:
                self._done = self._ends[at] - length + len(self._writer)
                return
            self._close_writer()
            self._parts.append(self._draft.part(at, self._added))
            self._done = self._ends[at]

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def matches(self, columns: Mapping[str, EncodedColumn], start: int) -> bool:
        """Tell whether the datapoints from `start` have these values, as far as they are stored."""
        records = check_encoded(columns, self._added)
        stop = min(start + len(records[0]), self._done)
        for at, (begin, end) in enumerate(itertools.pairwise([0, *self._ends])):
            if not (rows := np.arange(max(start, begin), min(stop, end))).size:
                continue
            if at < len(self._parts):
                part = self._parts[at]
            else:
                part = Shard.measure(self._draft.folder(at), self._added, strict=True)
            located = spans(part, rows - begin)
            for key, column in zip(self._added, records, strict=True):
                given = column.part(rows[0] - start, rows[-1] + 1 - start)
                first, counts = located[key]
                if not np.array_equal(np.diff(given.edges), counts):
                    return False
                bags = open_bags([part.bags[key]], cache_index=False, cache_data=False)
                stored = bags.take(0, first[0] + np.arange(counts.sum()))
                if stored.tolist() != given.records.tolist():
                    return False
        return True

    def extend_encoded(self, columns: Mapping[str, EncodedColumn], start: int) -> None:
        """Store the new columns of the datapoints from `start`, but for those that are there."""
        records = check_encoded(columns, self._added)
        stop = start + len(records[0])
        if start > self._done or stop > self._ends[-1]:
            raise ValueError(f"Rows {start} to {stop} do not follow the {self._done} so far.")
        while self._writer is not None and self._done < stop:
            rows = self._done - start, min(stop, self._ends[len(self._parts)]) - start
            self._writer.append_columns([column.part(*rows) for column in records])
            self._advance()

    def commit(self, kept: Mapping[str, str]) -> None:
        """Replace the dataset by one with the added columns, and those that are `kept`.

        Args:
            kept: From the name that a key is to have, to the name that it has now.
        """
        if self._added and len(self._parts) < len(self._shards):
            raise ValueError(f"The new columns have {self._done} of {self._ends[-1]} rows.")
        options = self._options({new: self.spec[old] for new, old in kept.items()} | self._added)
        shards = {}
        for at, old in enumerate(self._shards):
            origins = {new: (old, name) for new, name in kept.items()}
            origins |= {key: (self._parts[at], key) for key in self._added}
            number = int(old.folder.name) if self._draft.root.sharded else 0
            shards[number] = NextShard(old, options, {key: origins[key] for key in options.spec})

        def make_manifest(root: DatasetRoot, built: dict[int, Shard]) -> Manifest:
            before = self._manifest
            manifest = Manifest.of(root, built, before.serial + 1 if before else 1)
            if before:
                manifest.attrs = attrs_of_keys(before.attrs, kept, self._added)
                manifest.serial = before.serial
                manifest.writers |= before.writers
            return manifest

        record = self._request, self._added
        self._draft.commit(shards, make_manifest, self._require_unchanged, record)

    def _require_unchanged(self) -> None:
        def state(shards: list[Shard], manifest: Manifest | None) -> str:
            return repr([manifest and manifest.attrs, [(s.spec, s.describe()) for s in shards]])

        if state(*self._find()) != state(self._shards, self._manifest):
            raise BagLockedError(f"A writer has changed {self.directory} meanwhile. Try again.")

    def close(self) -> None:
        """Let writers in again. Rows that were not committed stay for the next `begin`."""
        if not self.closed:
            super().close()
            try:
                self._close_writer()
            finally:
                self._draft.release()
