"""WebDataset: tar files in which neighbours whose names agree up to a dot are one sample."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from bagfile import limits
from bagfile.storage import AnyPath
from granular.codecs import BUILTIN
from granular.importing.formats._binary_files import SourceError, in_chunks, reading
from granular.importing.formats._file_names import MEDIA, extension, is_about_data
from granular.importing.formats._text_files import ENCODING, ZstdFile, decode_text
from granular.importing.formats.librispeech import TRANSCRIPTS
from granular.importing.importer import Chunk, File, Importer, Option, Skipped, Unused
from granular.importing.lossless import parse_json

Sample = tuple[str, dict[str, bytes]]  # Its key, and the content of each field.

_KEY = "__key__"
# A member's key and field, by the dot at which the key ends.
_NAMES = {
    "first": re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL),
    "last": re.compile(r"(.+)\.([^./]*)", re.DOTALL),
}
_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_METADATA = re.compile(r"__[^/]*__($|/)")  # WebDataset keeps such names for what is no sample.
_NOT_DATA = re.compile(r"(^|/)(\.[^/]*$|__MACOSX/|(?i:thumbs\.db|desktop\.ini)$)")
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh": bz2.open,
    rb"\xfd7z": lzma.open,
    # pzstd starts with a frame that is to be skipped.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda raw: _Forward(ZstdFile(raw)),
}
_REMEMBERED = 50_000  # Samples in which to notice that a tar is not sorted.
_TYPES = {
    **MEDIA,
    **dict.fromkeys(["img", "image"], "image"),
    **dict.fromkeys(["txt", "text", "transcript", "html", "htm"], "utf8"),
    **dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], "int"),
    **dict.fromkeys(["json", "jsn", "mp", "msg", "msgpack"], "msgpack"),
    "npy": "array",
    "npz": "tree",
}


class _Header(tarfile.TarInfo):
    """Refuses a damaged or missing header, which `tarfile` takes for the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        ended, tar.ended = getattr(tar, "ended", False), False
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            fault = type(error).__name__
            tar.ended = fault == "EOFHeaderError"  # A block of zeros.
            if tar.ended or (ended and fault == "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"{error} at byte {tar.offset}") from None


class _Forward(io.BufferedReader):
    """Lets `tarfile` seek ahead in a stream that can only be read."""

    _at = 0

    def read(self, size: int | None = -1) -> bytes:
        self._at += len(data := super().read(size))
        return data

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence or offset < self._at:
            raise io.UnsupportedOperation("it cannot be read backwards")
        while self._at < offset and self.read(min(offset - self._at, 1 << 20)):
            pass
        return self._at


def _members(file: File, skipped: Counter[Any], dot: str) -> Iterator[tuple[str, str, bytes]]:
    """Yield the key, the field and the content of each member that is part of a sample."""
    with reading(file.name, "a tar file"), contextlib.ExitStack() as stack:
        stream = stack.enter_context(file.path.open("rb"))
        start = stream.read(262)
        stream.seek(0)
        if isinstance(stream, io.RawIOBase):  # Each read of a URL is a request.
            stream = io.BufferedReader(stream, 1 << 22)
        for magic, decompress in _COMPRESSIONS.items():
            if re.match(magic, start) and start[257:] != b"ustar":
                stream = stack.enter_context(decompress(stream))
        # Reading past the zeros finds tars that were joined, and reaches gzip's checksum.
        tar: Any = stack.enter_context(
            tarfile.TarFile(fileobj=stream, tarinfo=_Header, ignore_zeros=True, encoding="utf-8")
        )
        while member := tar.next():
            tar.members.clear()
            if member.isdir():
                continue
            if _NOT_DATA.search(member.name):
                skipped[Skipped, "hidden"] += 1
            elif _METADATA.match(member.name):
                skipped[Unused, "a name like __meta__ is no sample's"] += 1
            elif member.islnk():
                raise SourceError(
                    f"{file.name}: {member.name} is a hard link, without content of its own. "
                    "Pack the files again with tar --hard-dereference."
                )
            elif _is_readme(member.name):
                skipped[Skipped, "a README or licence"] += 1
            elif not member.isreg():
                raise SourceError(
                    f"{file.name}: {member.name} is a link or a device, without content of its "
                    "own. Pack the files again with tar --dereference."
                )
            elif not (match := _NAMES[dot].fullmatch(member.name)):
                if member.size:
                    raise SourceError(
                        f"{file.name}: {member.name} has no extension to name its key. Pack the "
                        "files again with one, or without this file."
                    )
                skipped[Skipped, "empty, and no extension"] += 1
            else:
                limits.check("record_bytes", member.size, f"{file.name}: {member.name}'s size")
                content = tar.extractfile(member).read()
                _refuse_corpus(file, member.name, content)
                yield match[1], match[2].lower(), content


def _refuse_corpus(file: File, name: str, content: bytes) -> None:
    """Refuse an archive of LibriSpeech or LeRobot, whose files would each pass for a sample."""
    is_lerobot = name.endswith("meta/info.json") and b'"codebase_version"' in content
    if is_lerobot or TRANSCRIPTS.fullmatch(name.rpartition("/")[2]):
        raise SourceError(
            f"{file.name} is no WebDataset shard, as {name} describes other files. Unpack it, and "
            "import the folder."
        )


def _is_readme(name: str) -> bool:
    stem, _, ending = name.rpartition("/")[2].partition(".")
    return ending in ("", "md", "txt") and stem.isupper() and is_about_data(name)


def _refuse_dotted_stems(file: File, samples: Iterator[Sample]) -> Iterator[Sample]:
    """Pass on the samples, unless their fields look like the ends of names, as `25.png` does."""
    counts, examples = Counter[str](), dict[str, str]()
    for key, fields in samples:
        yield key, fields
        for field in fields if all("." in field for field in fields) else ():
            counts[field] += 1
            examples.setdefault(field, key)
        if len(counts) > 1000:
            break
    for field, count in counts.items():
        compressed = field.count(".") == 1 and extension(field) in ("gz", "bz2", "xz", "zst")
        if len(counts) > 1000 or (not compressed and (count == 1 or field[0].isdigit())):
            raise SourceError(
                f"{file.name}: {examples[field]}.{field} has several dots. Pass --key-dot last if "
                f"its name is a sample's, or --key-dot first if {field!r} is a key, as WebDataset "
                "has it."
            )


def _samples(file: File, skipped: Counter[Any], dot: str) -> Iterator[Sample]:
    earlier: OrderedDict[str, tuple[str, ...]] = OrderedDict()
    current, fields = "", dict[str, bytes]()
    for key, field, content in _members(file, skipped, dot):
        if key != current and fields:
            yield current, fields
            earlier[current], fields = tuple(fields), {}
            if len(earlier) > _REMEMBERED:
                earlier.popitem(last=False)
        if not fields and field not in earlier.get(key, [field]):
            raise SourceError(
                f"{file.name}: {key}.{field} lies apart from {key}.{earlier[key][0]}, so they "
                "would be two samples. Pack the files again with tar --sort=name."
            )
        if field in fields or field == _KEY:
            raise SourceError(f"{file.name} has {key}.{field} twice. Pack it again with one.")
        current, fields[field] = key, content
    if fields:
        yield current, fields


def _type(field: str, content: bytes) -> str:
    ending = extension(f".{field}")
    name = _TYPES.get(ending, "bytes")
    if name == "int":
        # Zeros in front are padding in a class number, but a part of an id.
        digits = rb"0|[1-9]\d*" if ending == "id" else rb"\d+"
        return name if re.fullmatch(rb"\s*-?(%s)\s*" % digits, content) else "utf8"
    return "bytes" if name == "array" and b"'|O'" in content.partition(b"\n")[0][:256] else name


def _value(field: str, name: str, content: bytes) -> Any:
    if name == "msgpack":
        if extension(f".{field}") in ("json", "jsn"):
            return parse_json(content.decode().strip())
        return BUILTIN["msgpack"].decode(content)
    if name == "tree":
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            size = sum(entry.file_size for entry in arrays.zip.filelist)
            limits.check("decoded_bytes", size, "The size of its arrays")
            # zipfile would unpack bzip2 and LZMA without regard to those sizes.
            if any(entry.compress_type > zipfile.ZIP_DEFLATED for entry in arrays.zip.filelist):
                raise ValueError("it is not compressed as numpy.savez_compressed does it")
            return dict(arrays)
    if name == "array":
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    return int(content) if name == "int" else content


def _row(origin: str, sample: Sample, encoding: str) -> dict[str, Any] | Skipped:
    key, fields = sample
    row: dict[str, Any] = {_KEY: key}
    for field, content in fields.items():
        member = f"{key}.{field} in {origin}"
        if (name := _type(field, content)) == "utf8":
            row[field] = decode_text(content, encoding, member)
            continue
        try:
            row[field] = _value(field, name, content)
        except Exception as error:
            return Skipped(member, f"it cannot be read ({str(error).rstrip('.')})")
    return row


def _read(origin: str, samples: list[Sample], encoding: str) -> list[dict[str, Any] | Skipped]:
    return [_row(origin, sample, encoding) for sample in samples]


def _locate(origin: str, keys: list[str], row: int) -> str:
    return f"{origin}, sample {keys[row]}"


def _chunk(origin: str, samples: list[Sample], encoding: str) -> Chunk:
    # Without a length, the members are parsed once before anything is written.
    found = dict.fromkeys((f, _type(f, content)) for _, s in samples for f, content in s.items())
    counts = Counter(field for field, _ in found)
    types = {_KEY: "utf8"} | {field: name for field, name in found if counts[field] == 1}
    locate = partial(_locate, origin, [key for key, _ in samples])
    return Chunk(partial(_read, origin, samples, encoding), origin, locate=locate, types=types)


def _split(
    files: Sequence[File], encoding: str = "utf-8", key_dot: str | None = None
) -> Iterator[Chunk | Skipped]:
    if key_dot not in (None, *_NAMES):
        raise ValueError(f"--key-dot must be first or last, not {key_dot!r}.")
    for file in files:
        skipped = Counter[tuple[type[Skipped], str]]()
        samples = _samples(file, skipped, key_dot or "first")
        if key_dot is None:
            samples = _refuse_dotted_stems(file, samples)
        for run in in_chunks(samples, lambda s: sum(map(len, s[1].values()))):
            yield _chunk(file.name, run, encoding)
        for (sort, reason), count in skipped.items():
            yield sort(f"{count} member{'s' if count > 1 else ''} of {file.name}", reason)


def _claims(path: AnyPath) -> bool:
    return bool(_SUFFIX.search(path.name))


_KEY_DOT = Option("key_dot", "the dot that ends a sample's name: first or last (default: first)")
WEBDATASET = Importer("webdataset", claims=_claims, split=_split, options=[ENCODING, _KEY_DOT])
