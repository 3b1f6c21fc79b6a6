"""Measure the files of shards, and check them against the manifest and against each other."""

from dataclasses import replace

from bagfile import CorruptBagError
from bagfile.lowlevel import FOLDER_LOCK
from bagfile.storage import AnyPath, file_size, is_file, storage_of
from granular.datasets.format.finish_checks import require_finished
from granular.datasets.format.manifest import ACCEPT, Manifest, read_manifest
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import SPEC_FILE, Mark, Spec, read_marked_spec, require_same_spec


def measure_shard(
    root: DatasetRoot, number: int, manifest: Manifest | None, strict: bool, bound: bool = True
) -> Shard | None:
    """Return one shard, or None if its writer has not got as far as the spec.

    Args:
        strict: Refuse files that are cut short.
        bound: Refuse files that are not the manifest's.
    """
    folder = root.folder(number)
    listed = manifest.shard(number) if manifest and number in manifest.entries else None
    spec, mark = read_marked_spec(folder)
    if spec is None and root.sharded and _lacks_only_spec(folder):
        spec, mark = read_marked_spec(folder)  # Its writer may have started since the first look.
        if spec is None:
            raise FileNotFoundError(f"{folder / SPEC_FILE} is missing. Copy it from another shard.")
    if spec is None:
        if listed and listed.length and strict and bound:
            raise FileNotFoundError(
                f"{folder / SPEC_FILE} is missing, with the {listed.length} datapoints that "
                f"{root.manifest_file()} lists there. Restore them, or pass strict=False."
            )
        return None
    if manifest and listed and bound:
        require_listed_spec(folder, spec, manifest)
    if root.sharded and not listed and mark is Mark.PLAIN:
        # A plain dataset has been moved here to serve as a shard, with its own manifest.
        own = DatasetRoot(folder, False)
        inner = read_manifest(own) if bound else None
        if strict and bound:
            require_finished(own, inner)
        shard = measure_shard(own, 0, inner, strict, bound)
    else:
        shard = Shard.measure(folder, spec, strict, listed if bound else None)
    if shard and strict and bound:
        _require_bound(root, shard, listed, manifest, mark)
    if shard and listed and not strict and not bound:
        shard = _with_listed_digests(shard, listed)
    if shard and manifest and manifest.version > 1 and (listed or manifest.length):
        shard = replace(shard, first=min(listed.first or 0, shard.length) if listed else 0)
    return shard


def _with_listed_digests(shard: Shard, listed: Shard) -> Shard:
    """Borrow the manifest's digests if all else agrees, so that `strict=False` keeps the id."""
    ours, theirs = ([bag[:4] for bag in each.describe()] for each in (shard, listed))
    if ours != theirs:
        return shard
    pairs = zip(shard.bags.items(), listed.bags.values(), strict=True)
    return replace(shard, bags={name: replace(bag, digest=b.digest) for (name, bag), b in pairs})


def measure_shards(
    root: DatasetRoot, numbers: list[int], manifest: Manifest | None, strict: bool, bound: bool
) -> dict[int, Shard | None]:
    shards = root.storage.map(lambda n: measure_shard(root, n, manifest, strict, bound), numbers)
    return dict(zip(numbers, shards, strict=True))


def _lacks_only_spec(folder: AnyPath) -> bool:
    """Tell whether a folder without a spec has records, other than those of an upload."""
    storage = storage_of(folder)
    if not storage.writes_in_place and is_file(folder / FOLDER_LOCK):
        return False
    return any(file_size(p) for p in storage.list_folder(folder) if p.name.endswith(".bag"))


def require_listed_spec(folder: AnyPath, spec: Spec, manifest: Manifest) -> None:
    reordered = manifest.refs and [*spec] != [*manifest.spec]
    if spec != manifest.spec or reordered:
        raise CorruptBagError(
            f"{folder / SPEC_FILE} has {spec}, but the dataset was written with {manifest.spec}, "
            f"as {manifest.root.manifest_file()} says. Restore the spec. {ACCEPT}"
        )


def _require_bound(
    root: DatasetRoot, shard: Shard, listed: Shard | None, manifest: Manifest | None, mark: Mark
) -> None:
    """Refuse records of our writers that the manifest lacks. Upstream's have no checksums."""
    if manifest and manifest.unfinished:
        return
    if not manifest and mark is root.mark:
        raise FileNotFoundError(
            f"{root.manifest_file()} is missing, so nothing shows that the files of "
            f"{shard.folder} belong together. Restore it, or read with strict=False. {ACCEPT}"
        )
    grown = manifest and shard.length > (listed.length if listed else 0)
    for name, bag in shard.bags.items() if grown else ():
        if bag.checked > (listed.bags[name].records if listed else 0):
            raise CorruptBagError(
                f"{bag.files.data} has records that {root.manifest_file()} does not list. One of "
                "the two is left over from another version of the dataset: copy that whole. "
                f"{ACCEPT}"
            )


def require_alike(shards: list[Shard]) -> None:
    """Refuse shards that differ in their spec or their layout."""
    for shard in shards[1:]:
        require_same_spec(shards[0].spec, shard.spec, str(shards[0].folder), str(shard.folder))
        if shard.refs != shards[0].refs or (shard.refs and [*shard.spec] != [*shards[0].spec]):
            raise ValueError(
                f"{shards[0].folder} and {shard.folder} have different layouts. Open each with "
                "DatasetReader, and write them again with one writer."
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
