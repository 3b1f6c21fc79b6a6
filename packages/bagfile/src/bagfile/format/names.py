"""The names of a bag's files."""

from dataclasses import dataclass
from typing import Literal, Self, get_args

from bagfile.storage import PATH_OBJECTS, AnyPath, Storage, storage_of

Layout = Literal["idx", "tail", "tail-zero"]

FOLDER_LOCK = "writer.lock"


def is_bagz(path: AnyPath) -> bool:
    """Tell whether a name has the suffix by which bagz marks compressed records."""
    return bool(getattr(path, "name", "").endswith(".bagz"))


@dataclass(frozen=True, slots=True)
class BagFiles:
    """Where a bag's files are, or would be. Without a `layout`, the files tell it."""

    data: AnyPath  # For a reader, `data` and `index` may also be the files' bytes.
    index: AnyPath = None
    sums: AnyPath = None
    lock: AnyPath = None
    limits: AnyPath = None
    layout: Layout | None = None

    def __post_init__(self) -> None:
        if self.layout is not None and self.layout not in get_args(Layout):
            raise ValueError(f"layout must be one of {get_args(Layout)}, not {self.layout!r}.")

    @property
    def storage(self) -> Storage:
        """The files' storage. If the index is in another kind, each is only opened and read."""
        storage = storage_of(self.data)
        mixed = self.index is not None and type(storage_of(self.index)) is not type(storage)
        return PATH_OBJECTS if mixed else storage

    @classmethod
    def beside(cls, path: AnyPath | bytes, layout: Layout | None = None) -> Self:
        """Name the files of a bag that stands alone."""
        folder = getattr(path, "parent", None)
        if folder is None or isinstance(path, bytes):
            return cls(path, layout=layout)
        name = path.name
        if name.endswith((".idx", ".sum", ".lock")):
            raise ValueError(f"{path} has the suffix of a side file. Name the .bag file.")
        # Granular replaces the suffix, so `x.train` and `x.test` have the same index.
        stem = name if is_bagz(path) else name.rpartition(".")[0] or name
        index, sums = folder / f"{stem}.idx", folder / f"{name}.sum"
        return cls(
            path, index, sums, folder / f"{stem}.idx.lock", folder / f"limits.{name}", layout
        )

    @classmethod
    def inside(cls, folder: AnyPath, name: str, layout: Layout | None = None) -> Self:
        """Name the files of one of several bags that are written together in a folder."""
        data, index, sums = (folder / f"{name}.{suffix}" for suffix in ("bag", "idx", "bag.sum"))
        return cls(data, index, sums, folder / FOLDER_LOCK, layout=layout)
