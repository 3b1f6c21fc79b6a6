"""What an importer plugin provides: a way to cut files into chunks of rows."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from bagfile.storage import AnyPath

ColumnName = str | tuple[str, int]
"""A column's name in the source. A repeat of a name is `(name, 2)`, `(name, 3)` and so on."""


class File(NamedTuple):
    """A file, or a folder that an importer claimed whole.

    Attributes:
        path: Has `/`, `name`, `exists`, `glob` and `open`, and may not be local.
        name: The path below the folder that the user gave, with `/` between its parts, or the
            file's own name if the user gave the file.
    """

    path: AnyPath
    name: str


class Skipped(NamedTuple):
    """Something in the source that is not imported, for the user to be told."""

    what: str
    reason: str


class Unused(Skipped):
    """Data that an importer cannot place. It stops the import, unless the user skips such data."""

    __slots__ = ()


@dataclass(eq=False, repr=False)
class Table(dict[ColumnName, Sequence[Any]]):
    """A dict of columns that a chunk's `read` can return, to give the user notes as well.

    Attributes:
        notes: Sentences, by topic. Of all chunks, the first note on each topic is shown.
        broken: For each row that cannot be read, where it is and why. Its values are ignored.
    """

    notes: dict[str, str] = field(default_factory=dict)
    broken: dict[int, Skipped] = field(default_factory=dict)


@dataclass(frozen=True)
class Chunk:
    """A run of rows, of a few megabytes where the format allows. It must pickle.

    Attributes:
        read: Returns the rows, as dicts, as one dict of equally long lists, or as an Arrow table
            or batch, maybe in another process. None, or an absent key, is a missing value. A
            `Skipped` in place of a dict is a broken row, which stops the import unless the user
            skips such rows.
        origin: The file, for messages.
        start: The number of the first row in that file, for messages.
        locate: Optionally says where row `i` of this chunk is, as in "a.csv, line 7".
        types: The type of each column whose type the format knows. Others are inferred.
        length: The number of rows. Give it only if `types` has every column, with a `?` where
            values are missing. Unless it has media, the chunk is then read only once.
        text: Whether the values are text that may spell numbers or booleans, as in CSV.
        point_may_group: Whether such text may have points between thousands, as in `1.234`.
        class_names: For each column of labels, the classes' names in the order of their numbers.
        source_types: For each column whose values our types hold in a wider form, Arrow's name
            of the type that an export should give back, such as `int32`.
        attrs: Attributes for the dataset, of JSON's types. The first chunk to name one sets it.
        exact: Whether to keep `types` even for values so uneven that they would get a `?`.
        threads: Whether `read` may run on a thread, beside those of other chunks. That pays if it
            leaves its work to Arrow.
    """

    read: Callable[[], Iterable[Mapping[Any, Any] | Skipped] | Mapping[Any, Sequence[Any]]]
    origin: str
    _: KW_ONLY
    start: int = 1
    locate: Callable[[int], str] | None = None
    types: Mapping[Any, str] = field(default_factory=dict)
    length: int | None = None
    text: bool = False
    point_may_group: bool = False
    class_names: Mapping[Any, Sequence[str]] = field(default_factory=dict)
    source_types: Mapping[Any, str] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    exact: bool = False
    threads: bool = False

    def where(self, row: int) -> str:
        """Say where one of this chunk's rows came from."""
        return self.locate(row) if self.locate else f"{self.origin}, row {self.start + row}"


@dataclass(frozen=True)
class Option:
    """An importer's own option: `name=` in Python, and `--name` with dashes on the command line.

    Attributes:
        parse: Turns the command line's text into the value. `bool` makes a flag with no text,
            and `list` an option that may be repeated.
    """

    name: str
    help: str
    parse: Callable[[str], Any] = str


@dataclass(frozen=True)
class Importer:
    """How the files of one format become rows.

    Attributes:
        name: The format's name, for `--format`.
        claims: Says from a path, cheaply, whether it has this format. It is asked about each
            file and folder, and a folder that it claims is not searched further.
        split: Takes a list of `File`, and as keywords the options that the user gave. Yields each
            `Chunk` in order, and a `Skipped` for what it leaves out. It is called twice, and
            again after a kill, and must yield the same each time. If the files' names show
            splits, and the importer is not `loose` and has no `companions`, it gets one split's
            files at a time, and the import adds the column `split`.
        options: The keywords of `split`.
        loose: Whether each file is one datapoint, as an image is. Such files also lie beside
            data of other formats, so a folder has this format only if most of its files do.
        companions: Given the files that it claims and all the others, returns those others that
            describe them, as captions do. They count as its own, and `split` gets them too. An
            importer that finds some, and is not `loose`, goes before all other formats.
    """

    name: str
    _: KW_ONLY
    claims: Callable[[AnyPath], bool]
    split: Callable[..., Iterable[Chunk | Skipped]]
    options: Sequence[Option] = ()
    loose: bool = False
    companions: Callable[[list[File], list[File]], Iterable[File]] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[a-z][a-z0-9_.-]*", self.name)):
            raise ValueError(
                f"Cannot name an importer {self.name!r}. Start with a-z, and go on with those, "
                "digits, '_', '.' or '-'."
            )
        for role in "claims", "split":
            if not callable(function := getattr(self, role)):
                raise TypeError(
                    f"Importer {self.name!r}: {role} must be callable, not {function!r}."
                )
        if not all(isinstance(option, Option) for option in self.options):
            raise TypeError(f"Importer {self.name!r}: options must be a list of Option.")


def distinct(names: Iterable[str]) -> list[ColumnName]:
    """Return a header's names so that they can key a dict, even if some repeat."""
    seen: dict[str, int] = {}
    result: list[ColumnName] = []
    for name in names:
        seen[name] = seen.get(name, 0) + 1
        result.append(name if seen[name] == 1 else (name, seen[name]))
    return result
