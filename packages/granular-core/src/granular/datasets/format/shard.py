"""One folder of a dataset, as it was at one moment."""

import bisect
import re
import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

from bagfile import CorruptBagError
from bagfile.lowlevel import FOLDER_LOCK, Bag, BagFiles, open_bags
from bagfile.storage import AnyPath, is_file, storage_of
from granular.codecs import TypeName
from granular.datasets.format.references import REFS, Refs
from granular.datasets.format.spec import Spec

_SHARD_NAME = re.compile(r"[0-9]{6}|[1-9][0-9]{6,}")


def is_shard_name(name: str) -> bool:
    """Tell a shard's folder from whatever else people keep beside it."""
    return bool(_SHARD_NAME.fullmatch(name))


def shard_folder(directory: AnyPath, number: int) -> AnyPath:
    return directory / f"{number:06}"


def has_refs(folder: AnyPath, spec: Spec) -> bool:
    """Tell whether an existing folder has the `refs` layout, and not `columns`."""
    if any(TypeName(type_name).is_sequence for type_name in spec.values()):
        return True
    try:
        return REFS not in spec and is_file(folder / f"{REFS}.bag")
    except PermissionError as error:
        index = folder / f"{next(iter(spec))}.idx"
        if storage_of(folder).may_mean_missing(error) and is_file(index):
            return False
        raise


def bag_files(folder: AnyPath, spec: Spec, refs: bool) -> dict[str, BagFiles]:
    """Name a folder's bags, in the order of the spec, with the references last."""
    if refs and REFS in spec:
        raise ValueError(
            f"The key {REFS!r} is taken by the references that sequences need in {folder}. "
            "Rename it."
        )
    names = [*spec, REFS] if refs else spec
    return {name: BagFiles.inside(folder, name, None if refs else "idx") for name in names}


@dataclass(frozen=True)
class Shard:
    """The bags of a folder. Without references, each has one record for each datapoint.

    `first` is the shard's length when the dataset was first finished, if a manifest tells.
    """

    folder: AnyPath
    spec: Spec
    refs: bool
    bags: dict[str, Bag]
    first: int | None = None

    @classmethod
    def measure(cls, folder: AnyPath, spec: Spec, strict: bool, before: Self | None = None) -> Self:
        """Look at the files now. They must still start with the datapoints of `before`."""
        refs = before.refs if before else has_refs(folder, spec)
        files = bag_files(folder, spec, refs)

        def measure(name: str) -> Bag:
            try:
                return Bag.measure(files[name], strict, before.bags[name] if before else None)
            except CorruptBagError as error:
                raise CorruptBagError(f"Cannot open the key {name!r}: {error}") from None
            except FileNotFoundError as error:
                lost = f"{error.filename} is missing"
                if not refs and not before and str(error.filename).endswith(".idx"):
                    lost += f" (or, if the dataset never had .idx files, {REFS}.bag is)"
                raise FileNotFoundError(
                    f"Cannot open the key {name!r}: {lost}. Copy the whole folder again."
                ) from None

        # A writer commits references last. If we measure them first, their records are all there.
        bags = storage_of(folder).map_in_order(measure, reversed(files))
        shard = cls(folder, spec, refs, dict(zip(files, [*bags][::-1], strict=True)))
        if refs:
            return shard if strict else shard._cut(REFS, shard.referable())
        counts = {key: bag.records for key, bag in shard.bags.items()}
        length = min(counts.values())
        if strict and max(counts.values()) > length and not is_file(folder / FOLDER_LOCK):
            warnings.warn(
                f"The keys of {folder} have different numbers of records, {counts}, so it is read "
                f"as {length} datapoints. That is right if Granular's writer is at work or was "
                "killed; otherwise an .idx file is cut short. strict=False silences this.",
                stacklevel=2,
            )
        for key in spec:
            shard = shard._cut(key, length)
            if before and strict and counts[key] > length == before.length:
                shard.bags[key] = replace(shard.bags[key], digest=before.bags[key].digest)
        return shard

    def _cut(self, name: str, records: int) -> Self:
        """Return the shard with at most this many records in one bag."""
        bag = self.bags[name]
        if bag.records <= records:
            return self
        return replace(self, bags={**self.bags, name: bag.prefix(records)})

    def referable(self) -> int:
        """Count the datapoints before the first that refers to records which are not there."""
        refs = Refs(self.spec)
        records = open_bags([self.bags[REFS]], cache_index=False, cache_data=False)

        def dangles(row: int) -> bool:
            try:
                spans = refs.parse(records.read(0, row))
            except CorruptBagError:
                return False  # Reading that datapoint will tell.
            keys = zip(self.spec, spans, strict=True)
            return any(first + count > self.bags[key].records for key, (first, count) in keys)

        if not any(map(dangles, range(self.length)[-1:])):
            return self.length
        return bisect.bisect_left(range(self.length), True, key=dangles)

    @property
    def length(self) -> int:
        return next(reversed(self.bags.values())).records

    @property
    def first_length(self) -> int:
        return self.length if self.first is None else self.first

    def describe(self) -> list[list[Any]]:
        """Return what a manifest lists of each bag."""
        return [
            [bag.records, bag.nbytes, bag.fingerprint, bag.leading_zero, bag.digest]
            for bag in self.bags.values()
        ]

    @property
    def size(self) -> int:
        """The size in bytes of the stored values and their indexes."""
        return sum(bag.size for bag in self.bags.values())
