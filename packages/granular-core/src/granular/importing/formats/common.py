"""What the importers of binary formats share."""

import contextlib
from collections.abc import Container, Iterator
from typing import Any

from bagfile import LimitError
from bagfile.columns import AnyPath, is_local
from bagfile.extras import require

CHUNK_BYTES = 4 << 20
CHUNK_ROWS = 16384

_EXTENSIONS = {
    "image": "jpg jpeg jpe jfif png webp gif bmp tif tiff pbm pgm ppm pnm",
    "audio": "wav flac mp3 ogg oga opus m4a aif aiff aifc",
    "video": "mp4 m4v mov webm mkv avi",
}
MEDIA = {extension: name for name, known in _EXTENSIONS.items() for extension in known.split()}
"""The type for a file with each extension. The type itself goes by the file's bytes."""
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"}
"""The names of folders and files that make the key `split`."""


def extension(name: str) -> str:
    """Return what follows the last dot of a name, in lower case."""
    return name.rpartition(".")[2].lower() if "." in name else ""


def has_extension(path: AnyPath, extensions: Container[str]) -> bool:
    """Tell whether this is a file of such a name. Spark also calls a folder `table.parquet`."""
    return extension(path.name) in extensions and not (is_local(path) and path.is_dir())


def holds(path: AnyPath, name: str) -> bool:
    """Tell whether this is a folder with such a file, without a request for each remote image."""
    return extension(path.name) not in MEDIA and bool((path / name).exists())


def decode_text(content: bytes, encoding: str, origin: str) -> str:
    """Return a file's text, without a byte-order mark."""
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise SourceError(f"--encoding names {encoding!r}, which is no text encoding.") from None
    except UnicodeError as error:
        raise SourceError(
            f"{origin} is not {encoding} text ({error}). Pass its encoding with --encoding."
        ) from None


def library(module: str, format: str) -> Any:
    """Import a format's library, or say how to get it."""
    return require(module, f"import {format}")


class SourceError(ValueError):
    """A fault of the source, whose message names the file and the remedy."""


@contextlib.contextmanager
def reading(origin: str, format: str) -> Iterator[None]:
    """Name the file in whatever a library raises for a damaged one, which can be anything."""
    try:
        yield
    except (SourceError, ImportError, LimitError, PermissionError):
        raise
    except Exception as error:
        fault = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise SourceError(
            f"{origin}: cannot read it as {format} ({fault}). If it is damaged or was cut short, "
            "copy it again."
        ) from error
