"""Open one folder of a dataset for writing."""

import functools
from typing import Literal

from bagfile import CorruptBagError
from bagfile.columns import (
    SALVAGE,
    AnyPath,
    Bag,
    GroupWriter,
    Tip,
    by_column,
    copy_access,
    file_size,
    is_local,
    make_folder,
    on_disk,
    remove_drafts,
    sync_folder,
)
from granular.datasets.format.references import REFS, Refs
from granular.datasets.format.shard import Shard, bag_files, has_refs, is_shard_name, shard_folder
from granular.datasets.format.spec import (
    SPEC_FILE,
    Mark,
    Spec,
    is_sequence,
    item_type,
    read_spec,
    require_same_spec,
    write_spec,
)
from granular.datasets.write.encoding import Row

Layout = Literal["columns", "refs"]


def wants_refs(spec: Spec, layout: Layout | None) -> bool:
    """Tell whether a new dataset gets references."""
    sequences = [key for key, type_name in spec.items() if is_sequence(type_name)]
    if layout not in (None, "columns", "refs"):
        raise ValueError(f"layout must be 'columns', 'refs' or None, not {layout!r}.")
    if sequences and layout == "columns":
        raise ValueError(f"The sequence {sequences[0]!r} needs layout='refs', not 'columns'.")
    refs = bool(sequences) or layout == "refs"
    for key in spec:
        if refs and key.casefold() == REFS:
            raise ValueError(f"The key {key!r} would share a file with the references. Rename it.")
    return refs


def existing_refs(folder: AnyPath, found: Spec, spec: Spec, layout: Layout | None) -> bool:
    """Tell whether a folder has references, after checking that a writer can continue it."""
    require_same_spec(spec, found, "your spec", str(folder))
    refs = has_refs(folder, found)
    if layout is not None and refs != (layout == "refs"):
        raise ValueError(f"{folder} does not have the layout {layout!r}. Leave `layout` out.")
    if refs and list(found) != list(spec):
        raise ValueError(f"Cannot append to {folder}: the keys in its {SPEC_FILE} are not sorted.")
    return refs


def _split_with_refs(refs: Refs, rows: list[Row], tips: list[Tip]) -> list[list[bytes]]:
    bases = [tip.records for tip in tips[:-1]]
    columns: list[list[bytes]] = [[] for _ in bases]
    references = [refs.add(row, columns, bases) for row in rows]
    return [*columns, references]


class FolderWriter:
    """The open bags of one folder. `row_bytes` is what a datapoint's reference adds to its size."""

    def __init__(
        self,
        folder: AnyPath,
        spec: Spec,
        layout: Layout | None,
        checksums: bool,
        repair: bool,
        mark: Mark,
    ) -> None:
        found = read_spec(folder)
        refs = existing_refs(folder, found, spec, layout) if found else wants_refs(spec, layout)
        files = bag_files(folder, spec, refs)
        if found and refs:
            _refuse_old_encodings(spec, Shard.measure(folder, spec, strict=not repair).bags)
        like = None
        if not found:
            _refuse_other_data(folder, [each.data for each in files.values()])
            make_folder(folder)
            # A later shard is no more readable than the first.
            first = (
                shard_folder(folder.parent, 0)
                if mark is not Mark.PLAIN and is_local(folder)
                else None
            )
            if first and is_shard_name(folder.name) and (first / SPEC_FILE).exists():
                like = bag_files(first, spec, refs)[next(iter(spec))].data
                copy_access(first, folder, writable=True)
        if local := on_disk(folder / SPEC_FILE if found else next(iter(files.values())).data):
            folder = local.parent
        references = Refs([is_sequence(type_name) for type_name in spec.values()])
        self.row_bytes = references.width + 8 if refs else 0
        self.group = GroupWriter(
            list(bag_files(folder, spec, refs).values()),
            "tail" if refs else "idx",
            functools.partial(_split_with_refs, references) if refs else by_column,
            aligned=not refs,
            must_exist=bool(found),
            checksums=checksums,
            repair=repair,
            length=functools.partial(_sound_length, folder, spec, repair) if found else None,
            like=like,
        )
        try:
            # Look again, now that the folder is locked.
            if found := read_spec(folder):
                require_same_spec(spec, found, "your spec", str(folder))
            else:
                write_spec(folder, spec, mark, like)
                sync_folder(getattr(folder, "parent", None))
            if is_local(folder):
                remove_drafts(folder, [SPEC_FILE])
        except BaseException:
            self.group.close()
            raise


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
        if (bag := bags[key]).leading_zero and item_type(type_name) == "int":
            raise ValueError(
                f"Cannot append to {bag.files.data}: Granular wrote it before 0.20, when 'int' had "
                "another encoding. Copy its datapoints to a new dataset."
            )
