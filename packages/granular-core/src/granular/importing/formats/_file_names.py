"""What the name of a file or folder says about its content."""

import posixpath
import re
import unicodedata
from collections.abc import Container

from bagfile.storage import AnyPath, local_path

_EXTENSIONS = {
    "image": "jpg jpeg jpe jfif png webp gif bmp tif tiff pbm pgm ppm pnm",
    "audio": "wav flac mp3 ogg oga opus m4a aif aiff aifc",
    "video": "mp4 m4v mov webm mkv avi",
}
MEDIA = {extension: name for name, known in _EXTENSIONS.items() for extension in known.split()}
"""The type for a file with each extension. The type itself goes by the file's bytes."""
_ABOUT_DATA = re.compile(
    r"""
    ( readme([-_. ][-\w ]*)? | licen[cs]e | copying | copyright | notice | citation | changelog
    | authors | contributing | datasheet | (?-i:(LICEN[CS]E|COPYING|NOTICE|TERMS)[-_.A-Z0-9]*)
    )(\.(md|txt|rst|html|pdf))?(?<!\.csv)(?<!\.tsv)(?<!\.json)(?<!\.jsonl)
    | (dataset_infos?|dataset-metadata|datapackage|croissant|config|info|state|.*_stats
        |.*\.granular)\.json
    | _(success|metadata|common_metadata|(started|committed)_.*)
    | (md5|sha[0-9]*|check)sums?(\.txt)? | requirements\.txt | makefile
    | .*\.(py|pyc|sh|ipynb|bib|cff|log|lock|md5|sha[0-9]+|crc|tar\.idx)
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_about_data(name: str) -> bool:
    """Tell whether a file only comes with data, as a README, licence, script or checksum does."""
    return bool(_ABOUT_DATA.fullmatch(name.rpartition("/")[2]))


def is_clutter(name: str) -> bool:
    """Tell whether a file or folder is hidden, or one that an operating system leaves around."""
    return name.startswith((".", "~$")) or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def normal_path(path: AnyPath, *below: str) -> str:
    """Spell a path so that two spellings of one file are equal."""
    local = None if isinstance(path, str) else local_path(path)
    parts = [str(local.absolute() if local else path), *below]
    joined = posixpath.join(*(part.replace("\\", "/") for part in parts))
    # macOS may spell an accent apart from its letter.
    return unicodedata.normalize("NFC", posixpath.normpath(joined))


def extension(name: str) -> str:
    """Return what follows the last dot of a name, in lower case."""
    return name.rpartition(".")[2].lower() if "." in name else ""


def has_extension(path: AnyPath, extensions: Container[str]) -> bool:
    """Tell whether this is a file with one of the extensions. Spark gives folders such names."""
    # Only a disk is asked, as a store would take a request for each file.
    return extension(path.name) in extensions and not ((disk := local_path(path)) and disk.is_dir())


def has_child(path: AnyPath, name: str) -> bool:
    """Tell whether this is a folder that holds `name`."""
    # Every path is asked about, and in a store the look would cost a request for each image.
    return extension(path.name) not in MEDIA and bool((path / name).exists())
