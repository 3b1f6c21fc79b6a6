"""Find the shards of a sharded dataset, and keep the list that makes that cheap."""

import json
import re
from typing import Any

from bagfile import CorruptBagError, StoreError
from bagfile.columns import (
    FOLDER_LOCK,
    AnyPath,
    Bag,
    StorePath,
    concurrently,
    file_size,
    is_local,
    remove_drafts,
    write_file,
)
from granular.storage.shard import Shard, bag_files
from granular.storage.spec import SPEC_FILE, parse_spec, read_json, read_spec, require_same_spec

# Granular's readers take anything at the top for a shard, so the list lives in the first one.
LIST_FILE = "shards.json"
_VERSION = 1
# With more shards than this, only the first and the last are compared with the list on opening.
MAX_COMPARED = 32
_SHARD_NAME = re.compile(r"[0-9]{6}|[1-9][0-9]{6,}")


def shard_folder(directory: AnyPath, number: int) -> AnyPath:
    """Return the folder of one shard."""
    return directory / f"{number:06}"


def is_shard_name(name: str) -> bool:
    """Tell a shard's folder from whatever else people keep beside it."""
    return bool(_SHARD_NAME.fullmatch(name))


def shard_numbers(directory: AnyPath) -> list[int]:
    """List the shards that are there, in order. A web server has only the list to tell."""
    if isinstance(directory, StorePath) and directory.is_web:
        if count := len(ShardList(directory)):
            return list(range(count))
        raise unlisted(directory, "no")
    return sorted(int(path.name) for path in directory.glob("*") if is_shard_name(path.name))


def unlisted(directory: StorePath, which: str) -> OSError:
    """Return the error for a web server's folder that has no list of shards to go by."""
    if not (shard_folder(directory, 0) / SPEC_FILE).is_file():
        return FileNotFoundError(
            f"{directory} is not a dataset: it has neither {SPEC_FILE} nor 000000/{SPEC_FILE}. "
            "Check the URL."
        )
    return StoreError(
        f"{directory} has {which} list of its shards, and plain HTTP cannot list them. Run "
        f"`granular index` on the dataset's folder or bucket, and publish 000000/{LIST_FILE}."
    )


def measure_shard(directory: AnyPath, number: int, strict: bool) -> Shard | None:
    """Return one shard, or None if its writer has not got as far as the spec."""
    folder = shard_folder(directory, number)
    spec = read_spec(folder)
    if spec is None and isinstance(folder, StorePath) and (folder / FOLDER_LOCK).is_file():
        return None  # An upload, whose spec comes last.
    if spec is None and any(file_size(p) for p in folder.glob("*") if p.name.endswith(".bag")):
        spec = read_spec(folder)  # Its writer may have started since the first look.
        if spec is None:
            raise FileNotFoundError(f"{folder / SPEC_FILE} is missing. Copy it from another shard.")
    return Shard.measure(folder, spec, strict) if spec else None


def _measure_all(directory: AnyPath, numbers: list[int], strict: bool) -> dict[int, Shard | None]:
    if is_local(directory):
        return {number: measure_shard(directory, number, strict) for number in numbers}
    threads = 32 if isinstance(directory, StorePath) else 16
    shards = concurrently(lambda number: measure_shard(directory, number, strict), numbers, threads)
    return dict(zip(numbers, shards, strict=True))


def find_shards(directory: AnyPath, start: int, step: int, strict: bool) -> list[Shard]:
    """Return every `step`-th shard from `start`. If `strict`, none may be missing or short."""
    present = shard_numbers(directory)
    listed = ShardList(directory) if strict else None
    if listed is not None:
        _require_complete(directory, present, len(listed))
    numbers = [number for number in present if number >= start and (number - start) % step == 0]
    known = listed is not None and len(listed) == len(present) and len(numbers) > MAX_COMPARED
    found = _measure_all(directory, [numbers[0], numbers[-1]] if known else numbers, strict)
    if listed is not None and not listed.agrees(found):
        found = _measure_all(directory, numbers, strict)
        listed.agrees(found)
    elif listed is not None and known:
        local = all(bag.local for shard in found.values() if shard for bag in shard.bags.values())
        found = {number: found.get(number) or listed.shard(number, local) for number in numbers}
    stored = isinstance(directory, StorePath)
    # An upload counts as not there, so one before a whole shard is a gap.
    last = max((n for n in found if found[n]) if stored else present, default=0)
    for number, shard in found.items():
        lock = shard_folder(directory, number) / FOLDER_LOCK
        # Only a writer that has just started, or the last one if killed, leaves no spec.
        if strict and not shard and number < last and (stored or not lock.exists()):
            found[number] = measure_shard(directory, number, strict)
            if not found[number]:
                _require_complete(directory, [n for n in present if n != number], 0)
    shards = [shard for shard in found.values() if shard]
    if stored and present and numbers == present and not shards:
        raise FileNotFoundError(
            f"{directory} has no whole shard. Wait for its writer or, if that died, run it again."
        )
    for shard in shards[1:]:
        require_same_spec(shards[0].spec, shard.spec, str(shards[0].folder), str(shard.folder))
        if shard.refs != shards[0].refs or (shard.refs and [*shard.spec] != [*shards[0].spec]):
            raise ValueError(
                f"{shards[0].folder} and {shard.folder} have different layouts. Open each with "
                "DatasetReader, and write them again with one writer."
            )
    return shards


def _require_complete(directory: AnyPath, present: list[int], listed: int) -> None:
    count = max(present[-1] + 1 if present else 0, listed)
    if len(present) < count:
        first = next((at for at, number in enumerate(present) if at != number), len(present))
        more = f", and {count - len(present) - 1} more" if count - len(present) > 1 else ""
        raise FileNotFoundError(
            f"{directory} lacks the shard {first:06}{more}. Restore it or wait for its writer. "
            "To read the shards that are there, as after uneven writers, pass strict=False."
        )


def _row(shard: Shard) -> list[list[Any]]:
    return [[b.records, b.nbytes, b.fingerprint, b.leading_zero] for b in shard.bags.values()]


class ShardList:
    """What the list of shards says. It is empty where there is none."""

    def __init__(self, directory: AnyPath) -> None:
        self._directory = directory
        self._path = shard_folder(directory, 0) / LIST_FILE
        self._rows: list[list[list[Any]]] = []
        try:
            found: Any = read_json(self._path)
            if not found:
                return
            if found["version"] != _VERSION:
                raise ValueError(f"it has format {found['version']}, not {_VERSION}")
            self._spec, self._refs = parse_spec(found["spec"], "it"), bool(found["refs"])
            self._rows = list(found["shards"])
            for row in self._rows:
                if len(row) != len(self._spec) + self._refs or not all(
                    [*map(type, bag)] == [int, int, str, bool] and not (bag[0] | bag[1]) >> 48
                    for bag in row
                ):
                    raise ValueError(f"{row!r:.80} does not describe a shard")
        except (KeyError, TypeError, ValueError) as error:
            raise CorruptBagError(
                f"Cannot use the list of shards {self._path} ({error}). Deleting it loses no data."
            ) from None

    def __len__(self) -> int:
        return len(self._rows)

    def shard(self, number: int, local: bool) -> Shard:
        """Return a shard as it is listed, without a look at its files."""
        folder = shard_folder(self._directory, number)
        files = bag_files(folder, self._spec, self._refs)
        rows = zip(files.items(), self._rows[number], strict=True)
        bags = {name: Bag(paths, *row, local=local) for (name, paths), row in rows}  # type: ignore[misc]
        return Shard(folder, self._spec, self._refs, bags)

    def agrees(self, found: dict[int, Shard | None]) -> bool:
        """Return False if another program has changed a shard. Raise if one lost datapoints."""
        same = True
        for number, shard in found.items():
            if number < len(self):
                wanted, length = self._rows[number][-1][0], shard.length if shard else 0
                if length < wanted:
                    raise CorruptBagError(
                        f"{shard_folder(self._directory, number)} has {length} datapoints, but "
                        f"{self._path} lists {wanted}. Restore the shard, or pass strict=False."
                    )
                same &= bool(
                    shard and (_row(shard), shard.spec) == (self._rows[number], self._spec)
                )
        return same


def require_listed(directory: AnyPath, shards: list[Shard]) -> None:
    """Raise if the list knows of data that these first shards lack, before a writer hides that."""
    listed = ShardList(directory)
    if len(listed) > len(shards):
        raise FileNotFoundError(
            f"{directory} lacks the shard {len(shards):06}. Restore it or, to write in its place, "
            f"delete {shard_folder(directory, 0) / LIST_FILE}."
        )
    listed.agrees(dict(enumerate(shards)))


def list_if_complete(directory: AnyPath, count: int) -> None:
    """Write the list, unless the dataset has more than `count` shards: those of other writers."""
    if shard_numbers(directory) == list(range(count)):
        shards = [
            shard for shard in _measure_all(directory, [*range(count)], True).values() if shard
        ]
        write_list(directory, shards)


def write_list(directory: AnyPath, shards: list[Shard]) -> None:
    """Write the list. The shards may have been measured elsewhere, before they were moved."""
    rows = [_row(shard) for shard in shards]
    content = {"version": _VERSION, "spec": shards[0].spec, "refs": shards[0].refs, "shards": rows}
    write_file(shard_folder(directory, 0) / LIST_FILE, [json.dumps(content).encode()])


def remove_list(directory: AnyPath) -> None:
    """Remove the list, which new data is about to outdate."""
    path = shard_folder(directory, 0) / LIST_FILE
    if is_local(path):
        path.unlink(missing_ok=True)
        remove_drafts(path.parent, [LIST_FILE])
    elif path.exists():  # Path objects agree on no way to remove a file.
        write_file(path, [b"{}"])
