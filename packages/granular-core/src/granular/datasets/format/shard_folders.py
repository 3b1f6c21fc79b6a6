"""Which folders make up a dataset: plain or sharded, the shards there are, and those missing."""

import contextlib

from bagfile import CorruptBagError, StoreError
from bagfile.storage import AnyPath, is_file, local_path, storage_of
from granular.datasets.format.manifest import DatasetRoot, Manifest, read_manifest
from granular.datasets.format.shard import is_shard_name, shard_folder
from granular.datasets.format.spec import SPEC_FILE, Mark, read_marked_spec


def is_plain(directory: AnyPath) -> bool:
    """Tell whether a folder holds a dataset that is not sharded."""
    try:
        return is_file(directory / SPEC_FILE)
    except PermissionError:
        # A bucket that may not be listed refuses what is missing.
        with contextlib.suppress(PermissionError):
            if is_file(shard_folder(directory, 0) / SPEC_FILE):
                return False
        raise


def root_of(folder: AnyPath) -> tuple[DatasetRoot, int]:
    """Return the sharded dataset that a folder is in and its number, or else itself and 0."""
    named = is_shard_name(folder.name) and hasattr(folder, "parent")
    if named and read_marked_spec(folder)[1] is not Mark.PLAIN:
        with contextlib.suppress(CorruptBagError):
            if read_manifest(around := DatasetRoot(folder.parent, True)):
                return around, int(folder.name)
    return DatasetRoot(folder, False), 0


def refuse_plain(directory: AnyPath, remedy: str) -> None:
    if is_plain(directory):
        raise ValueError(f"{directory} holds a dataset that is not sharded. Use {remedy}.")


def not_a_folder(file: AnyPath) -> NotADirectoryError:
    return NotADirectoryError(
        f"{file} is a file, but a dataset is a folder. Make one with 'granular import' or, for a "
        "bag, use BagReader."
    )


def require_folder(directory: AnyPath) -> None:
    """Refuse a local file. In a store, asking would cost a round trip."""
    if (path := local_path(directory)) and path.is_file():
        raise not_a_folder(directory)


def shard_numbers(directory: AnyPath) -> list[int]:
    """List the shards that are there, in order. A web server has only the manifest to tell."""
    storage = storage_of(directory)
    if not storage.can_list:
        if manifest := read_manifest(DatasetRoot(directory, True)):
            return sorted(manifest.entries)
        raise unlisted(directory, "no")
    names = (path.name for path in storage.list_folder(directory))
    return sorted(map(int, filter(is_shard_name, names)))


def unlisted(directory: AnyPath, which: str) -> OSError:
    """Return the error for a web server's folder that has no list of shards to go by."""
    if not is_file(shard_folder(directory, 0) / SPEC_FILE):
        return FileNotFoundError(
            f"{directory} is not a dataset: it has neither {SPEC_FILE} nor 000000/{SPEC_FILE}. "
            "Check the URL."
        )
    return StoreError(
        f"{directory} has {which} list of its shards, and plain HTTP cannot list them. Run "
        "`granular index` on the dataset's folder or bucket, and publish 000000/shards.json."
    )


def missing_shards(present: list[int], manifest: Manifest | None) -> list[int]:
    """Return the first thousand shards that should be there, and are not."""
    lost, before = set(manifest.entries if manifest else ()).difference(present), -1
    for number in present:
        gap = range(before + 1, number)[:1000]
        lost.update(n for n in gap if not (manifest and manifest.explains_gap(n)))
        before = number
    return sorted(lost)[:1000]


def require_complete(directory: AnyPath, present: list[int], manifest: Manifest | None) -> None:
    if lost := missing_shards(present, manifest):
        more = f", and {len(lost) - 1} more" if lost[1:] else ""
        raise FileNotFoundError(
            f"{directory} lacks the shard {lost[0]:06}{more}. Restore it or wait for its writer. "
            "To read the shards that are there, pass strict=False."
        )
