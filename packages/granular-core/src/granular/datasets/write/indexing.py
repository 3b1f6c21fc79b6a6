"""Write the manifest of a dataset's files as they are."""

from bagfile import BagLockedError, CorruptBagError
from bagfile.lowlevel import FOLDER_LOCK
from bagfile.storage import AnyPath, is_file
from granular.datasets.format.finish_checks import require_finished, why_unfinished
from granular.datasets.format.manifest import Manifest, UnfinishedError, join_parts, read_parts
from granular.datasets.format.manifest_checks import measure_shards, missing_shards, require_alike
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import SPEC_FILE
from granular.datasets.write.manifest_writer import mark_specs, replace_parts, with_digests


def index(dataset: AnyPath) -> int:
    """Rewrite a dataset's manifest to list its current files, and return the number of shards.

    Use it after changing files on purpose, or on a dataset that has no manifest. It refuses a
    dataset that is unfinished, has a gap in its shard numbers, or has less data than its current
    manifest lists.
    """
    root, old = DatasetRoot.of(dataset), None
    texts = read_parts(root)
    try:
        old = join_parts(root, texts)
    except UnfinishedError:
        raise
    except CorruptBagError:
        pass  # The new one replaces it.
    if old:  # Whoever runs this says that no more writers are to come.
        while absent := old.absent_writer():
            old.writers = {writer for writer in old.writers if writer[1] != absent[1]}
    require_finished(root, old)
    if message := why_unfinished(root, old):
        raise BagLockedError(message)
    shards = _measure(root, old)
    for number, shard in shards.items():
        before = old.entries.get(number) if old else None
        if before and shard.length < before.length:
            raise CorruptBagError(
                f"{shard.folder} has {shard.length} datapoints, but {root.manifest_file()} lists "
                f"{before.length}. Restore them or, to accept the loss, delete that file."
            )
    new = Manifest.of(root, shards, old.serial + 1 if old else 1)
    if old:
        new.attrs, new.writers, new.serial = old.attrs, new.writers | old.writers, old.serial
        if old.finishes and old.id == new.id:
            new.finishes = old.finishes
    if read_parts(root) != texts:
        raise BagLockedError(f"A writer is adding to {root.directory}. Wait for it.")
    replace_parts(new, texts)
    mark_specs(root, shards.values())
    return len(shards)


def _measure(root: DatasetRoot, old: Manifest | None) -> dict[int, Shard]:
    directory = root.directory
    numbers = root.shard_numbers(old.entries if old else ()) if root.sharded else [0]
    if not numbers:
        raise FileNotFoundError(f"{directory} has no shard folders such as 000000. Check the path.")
    if lost := missing_shards(numbers, old):
        raise FileNotFoundError(
            f"{directory} lacks the shard {lost[0]:06}. Restore it or wait for its writer. To "
            f"accept the loss, delete {root.manifest_file()} and rename the later shards to close "
            "the gap."
        )
    for number in () if old and old.finishes else numbers:
        if is_file(lock := root.folder(number) / FOLDER_LOCK):
            raise BagLockedError(
                f"A writer has not closed {lock.parent}. Wait for it or, if it was killed, run it "
                "again with append=True."
            )
    shards = {}
    for number, shard in measure_shards(root, numbers, old, strict=True, bound=False).items():
        if not shard:
            raise FileNotFoundError(
                f"{root.folder(number)} has no {SPEC_FILE}. Wait for its writer, or restore it."
            )
        shards[number] = shard
    require_alike(list(shards.values()))
    return {number: with_digests(shard) for number, shard in shards.items()}
