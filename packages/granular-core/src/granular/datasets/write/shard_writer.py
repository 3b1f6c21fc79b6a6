"""Write the bags of one shard, or of a plain dataset."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bagfile import CorruptBagError
from bagfile.lowlevel import SALVAGE, Bag, GroupWriter, copy_access
from bagfile.storage import (
    AnyPath,
    file_size,
    local_path,
    make_folder,
    remove_drafts,
    storage_of,
    sync_folder,
)
from granular.arguments import whole
from granular.codecs import TypeName
from granular.datasets.format.references import REFS, Refs
from granular.datasets.format.shard import Shard, bag_files, has_refs, is_shard_name, shard_folder
from granular.datasets.format.spec import (
    SPEC_FILE,
    Mark,
    Spec,
    read_spec,
    require_same_spec,
    write_spec,
)
from granular.datasets.write.encoding import ColumnRecords, Row

Layout = Literal["columns", "refs"]


@dataclass
class ShardOptions:
    """What shards a writer makes, and how full. Making one refuses a layout that cannot be.

    Attributes:
        rerunnable: The writer belongs to a job that makes its datapoints again after a kill. So it
            leaves none in a spool, takes none from one, and leaves an import's journal alone.
    """

    spec: Spec
    layout: Layout | None = None
    checksums: bool = True
    repair: bool = False
    shardlen: int | None = None
    shardsize: int | None = None
    start: int = 0
    step: int = 1
    rerunnable: bool = False
    mark: Mark = Mark.NONE

    def __post_init__(self) -> None:
        self.max_length, self.max_size = (
            math.inf if limit is None else whole(name, limit, 1, None)
            for name, limit in [("shardlen", self.shardlen), ("shardsize", self.shardsize)]
        )
        sequences = [key for key, type_name in self.spec.items() if TypeName(type_name).is_sequence]
        if self.layout not in (None, "columns", "refs"):
            raise ValueError(f"layout must be 'columns', 'refs' or None, not {self.layout!r}.")
        if sequences and self.layout == "columns":
            raise ValueError(f"The sequence {sequences[0]!r} needs layout='refs', not 'columns'.")
        for key in self.spec if self.refs else ():
            if key.casefold() == REFS:
                raise ValueError(
                    f"The key {key!r} would share a file with the references. Rename it."
                )

    @property
    def refs(self) -> bool:
        """Whether a new dataset gets references."""
        return self.layout == "refs" or any(TypeName(t).is_sequence for t in self.spec.values())

    def numbers(self) -> range:
        """Return the numbers of the writer's shards, in the order in which it fills them."""
        return range(self.start, 1 << 63, self.step)

    def is_full(self, length: int, size: int) -> bool:
        return length >= self.max_length or size >= self.max_size

    def refs_in(self, folder: AnyPath, found: Spec) -> bool:
        """Tell whether a folder has references, after checking that a writer can continue it."""
        require_same_spec(self.spec, found, "your spec", str(folder))
        refs = has_refs(folder, found)
        if self.layout is not None and refs != (self.layout == "refs"):
            raise ValueError(
                f"{folder} does not have the layout {self.layout!r}. Leave `layout` out."
            )
        if refs and list(found) != list(self.spec):
            raise ValueError(
                f"Cannot append to {folder}: the keys in its {SPEC_FILE} are not sorted."
            )
        return refs


class ShardWriter(GroupWriter):
    """The open bags of one folder, with one record in each for a datapoint.

    Attributes:
        reference_bytes: What a datapoint's reference adds to its size.
    """

    reference_bytes = 0

    def __init__(self, folder: AnyPath, spec: Spec, refs: bool = False, **options: Any) -> None:
        self.folder = folder
        files = list(bag_files(folder, spec, refs).values())
        super().__init__(files, "tail" if refs else "idx", aligned=not refs, **options)

    def append_columns(self, columns: Sequence[ColumnRecords]) -> int:
        """Commit datapoints, and return the index of the first."""
        return self.append_batch([column.records for column in columns])


class _ReferencingWriter(ShardWriter):
    """A datapoint has any number of records in each bag, and a reference to them in the last."""

    def __init__(self, folder: AnyPath, spec: Spec, **options: Any) -> None:
        super().__init__(folder, spec, refs=True, **options)
        self._references = Refs(spec)
        self._sequences = self._references.sequences
        self.reference_bytes = self._references.width + 8
        # Where in each bag a datapoint starts, by its index. A write keeps its own entry beside
        # that of its successor, so nothing needs to be undone if it fails.
        self._starts = {len(self): [tip.records for tip in self.tips[:-1]]}

    def append_columns(self, columns: Sequence[ColumnRecords]) -> int:
        with self.mutex:
            index = len(self)
            starts = self._starts[index]
            edges = [column.edges + start for column, start in zip(columns, starts, strict=True)]
            self._starts = {index: starts, index + len(columns[0]): [int(e[-1]) for e in edges]}
            references = self._references.pack_many((each[:-1], np.diff(each)) for each in edges)
            return self.append_batch([*(column.records for column in columns), references])

    def append(self, row: Row, nbytes: int, flush: bool) -> int:
        with self.mutex:
            index = self.committed + len(self.rows)
            starts = self._starts[index]
            numbers: list[int] = []
            ends = []
            for sequence, value, start in zip(self._sequences, row, starts):  # noqa: B905
                if sequence:
                    numbers += start, len(value)
                    ends.append(start + len(value))
                else:
                    numbers.append(start)
                    ends.append(start + 1)
            self._starts = {index: starts, index + 1: ends}
            row = (*row, self._references.pack(numbers))
            return GroupWriter.append(self, row, nbytes + self.reference_bytes, flush)


def open_shard(folder: AnyPath, options: ShardOptions) -> ShardWriter:
    """Make a folder with its spec and bags, or continue one."""
    spec, repair, found = options.spec, options.repair, read_spec(folder)
    refs = options.refs_in(folder, found) if found else options.refs
    data = [files.data for files in bag_files(folder, spec, refs).values()]
    if found and refs:
        _refuse_old_encodings(spec, Shard.measure(folder, spec, strict=not repair).bags)
    like = None
    if not found:
        _refuse_other_data(folder, data)
        make_folder(folder)
        like = _inherit_access(folder, options, data[0].name)
    if local := storage_of(folder).local_path_for_writing(folder / SPEC_FILE if found else data[0]):
        folder = local.parent
    writer = (_ReferencingWriter if refs else ShardWriter)(
        folder,
        spec,
        must_exist=bool(found),
        checksums=options.checksums,
        repair=repair,
        length=functools.partial(_sound_length, folder, spec, repair) if found else None,
        like=like,
    )
    try:
        # Look again, now that the folder is locked.
        if found := read_spec(folder):
            require_same_spec(spec, found, "your spec", str(folder))
        else:
            write_spec(folder, spec, options.mark, like)
            if local:
                sync_folder(folder.parent)
        remove_drafts(folder, [SPEC_FILE])
    except BaseException:
        writer.close()
        raise
    return writer


def _inherit_access(folder: AnyPath, options: ShardOptions, bag_name: str) -> AnyPath:
    """Make a later shard no more readable than the first. Return the model for its files."""
    if options.mark is Mark.PLAIN or not (local_path(folder) and is_shard_name(folder.name)):
        return None
    first = shard_folder(folder.parent, 0)
    if not (first / SPEC_FILE).exists():
        return None
    copy_access(first, folder, writable=True)
    return first / bag_name


def _sound_length(folder: AnyPath, spec: Spec, repair: bool) -> int:
    """Return how many references to keep. One that dangles would come to mean a new record."""
    shard = Shard.measure(folder, spec, strict=not repair)
    if shard.referable() < shard.length:
        raise CorruptBagError(
            f"{folder} has {shard.length} datapoints, but the records of only "
            f"{shard.referable()}. Restore it from a copy. {SALVAGE}"
        )
    # A writer also drops a last flush that never returned, if it may not have reached the disk.
    return shard.length if repair else Shard.measure(folder, spec, strict=False).length


def _refuse_other_data(folder: AnyPath, bags: list[AnyPath]) -> None:
    if (shard_folder(folder, 0) / SPEC_FILE).exists():
        raise FileExistsError(f"{folder} holds a sharded dataset. Use ShardedDatasetWriter.")
    for path in bags:
        if file_size(path) and not read_spec(folder):
            raise FileExistsError(
                f"{path} exists, but {folder} has no {SPEC_FILE}. Restore that, or write to "
                "another folder."
            )


def _refuse_old_encodings(spec: Spec, bags: dict[str, Bag]) -> None:
    """Integers in the oldest layout are unsigned, so ours would be misread among them."""
    for key, type_name in spec.items():
        if (bag := bags[key]).leading_zero and TypeName(type_name).item == "int":
            raise ValueError(
                f"Cannot append to {bag.files.data}: Granular wrote it before 0.20, when 'int' had "
                "another encoding. Copy its datapoints to a new dataset."
            )
