"""Refuse a source whose files are not what they seem, or hold data that would be left behind."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bagfile.storage import file_size, local_path
from granular.importing.formats import lerobot
from granular.importing.formats._file_names import extension, is_about_data
from granular.importing.importer import Chunk, File, Skipped, Unused

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_JOURNAL = "000000/import.json"
_DOCUMENTS, _FEW = {"md", "rst", "pdf", "html"}, 3  # More than a few of them are a corpus.


def refuse_known_traps(files: Sequence[File], format_name: str | None) -> None:
    """Refuse the layouts whose tables would import well, and give a wrong dataset."""
    for file in files:
        parts = file.name.split("/")
        if "_delta_log" in parts:
            raise ValueError(
                f"{file.name} is the log of a Delta table, whose files also hold rows that were "
                "deleted or replaced. Save it as plain Parquet first."
            )
        if format_name not in (None, "lerobot") and lerobot.claims(file.path):
            raise ValueError(
                f"{file.name} describes a LeRobot dataset, whose files {format_name} would mix up. "
                "Leave out --format. To import only the steps, name its folder data/."
            )


def refuse_pointers(files: Sequence[File], loose: bool) -> None:
    """Refuse a Git LFS pointer. In a store, that is not worth a request for each loose file."""
    for file in files:
        local = local_path(file.path)
        small = local.is_file() and local.stat().st_size < 1024 if local else not loose
        if small and _start(file, len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(
                f"{file.name} is a Git LFS pointer, and not the file itself. Run `git lfs pull`."
            )


def _start(file: File, size: int) -> bytes:
    try:
        with file.path.open("rb") as handle:
            return bytes(handle.read(size))
    except OSError:  # It is a folder, or its importer will report this.
        return b""


def refuse_unused_data(others: Sequence[File], format_name: str) -> None:
    """Refuse to leave out any of these files that may hold data."""
    # The datasets of earlier imports may lie among their sources.
    ours = tuple(f.name.removesuffix(_JOURNAL) for f in others if f.name.endswith(f"/{_JOURNAL}"))
    data = [f for f in others if not (is_about_data(f.name) or f.name.startswith(ours))]
    if sum(extension(file.name) in _DOCUMENTS for file in data) <= _FEW:
        data = [file for file in data if extension(file.name) not in _DOCUMENTS]
    if first := next((file for file in data if _has_content(file)), None):
        refuse_pointers([first], loose=False)
        more = f", and so would up to {len(data) - 1:,} more files" if data[1:] else ""
        advice = ""
        if format_name in ("images", "audio", "video"):
            advice = (
                " To keep labels, transcripts or masks, list them in a metadata.csv, with columns "
                "such as file_name, text and mask_file_name."
            )
        raise ValueError(
            f"{first.name} may hold data, but would be left out of this import of {format_name}"
            f"{more}.{advice} To import without such files, pass --skip-unused."
        )


def refusing_unused(
    split: Callable[..., Iterable[Chunk | Skipped]], /, *args: Any, **options: Any
) -> Iterator[Chunk | Skipped]:
    """Yield what an importer's `split` does, until it would leave out data."""
    for item in split(*args, **options):
        if isinstance(item, Unused):
            raise ValueError(
                f"{item.what} would be left out: {item.reason}. To import without such data, pass "
                "--skip-unused."
            )
        yield item


def _has_content(file: File) -> bool:
    try:
        return file_size(file.path) > 0
    except OSError:  # A link that leads nowhere stands for data that is missing.
        return True
