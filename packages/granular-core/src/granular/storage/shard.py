"""One folder of a dataset, as it was at one moment."""

from dataclasses import dataclass
from typing import Self

from bagfile import CorruptBagError
from bagfile.columns import AnyPath, Bag, BagFiles
from granular.storage.refs import REFS
from granular.storage.spec import Spec, is_sequence


def has_refs(folder: AnyPath, spec: Spec) -> bool:
    """Tell which of the two layouts an existing folder has."""
    return any(map(is_sequence, spec.values())) or (
        REFS not in spec and bool((folder / f"{REFS}.bag").exists())
    )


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
    """The bags of a folder. Without references, each has one record for each datapoint."""

    folder: AnyPath
    spec: Spec
    refs: bool
    bags: dict[str, Bag]

    @classmethod
    def measure(cls, folder: AnyPath, spec: Spec, strict: bool) -> Self:
        """Look at the files now."""
        refs = has_refs(folder, spec)
        bags = {}
        # References are committed last, so measured first they point only at what is there.
        for name, files in reversed(bag_files(folder, spec, refs).items()):
            try:
                bags[name] = Bag.measure(files, strict)
            except CorruptBagError as error:
                raise CorruptBagError(f"Cannot open the key {name!r}: {error}") from None
            except FileNotFoundError as error:
                lost = f"{error.filename} is missing"
                if not refs and str(error.filename).endswith(".idx"):
                    lost += f" (or, if the dataset never had .idx files, {REFS}.bag is)"
                raise FileNotFoundError(
                    f"Cannot open the key {name!r}: {lost}. Copy the whole folder again."
                ) from None
        if not refs:
            length = min(bag.records for bag in bags.values())
            bags = {name: bag.prefix(length) for name, bag in bags.items()}
        return cls(folder, spec, refs, dict(reversed(bags.items())))

    @property
    def length(self) -> int:
        """The number of datapoints."""
        return next(reversed(self.bags.values())).records

    @property
    def size(self) -> int:
        """The bytes of the records and of their tables."""
        return sum(bag.size for bag in self.bags.values())
