"""COCO: a datapoint for each image, with what all the annotation files of its split say of it."""

import contextlib
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from bagfile.storage import AnyPath
from granular.importing.formats._classes import names_by_label
from granular.importing.formats._file_names import MEDIA, extension, is_about_data
from granular.importing.formats._file_rows import file_chunks
from granular.importing.formats._splits import split_words
from granular.importing.formats._text_files import ENCODING, open_text, suffix
from granular.importing.formats.coco.annotations import AnnotationFile, Entry, read_annotations
from granular.importing.formats.coco.columns import Column, find_columns, key_of, unpack
from granular.importing.formats.coco.images import Images
from granular.importing.formats.coco.orientation import ORIENTATION, as_annotated
from granular.importing.importer import Chunk, ColumnName, File, Importer, Skipped, Unused

# Either list may come first, and be too long to read past.
_SIGNS = (
    (r'"images"\s*:\s*\[\s*\{', r'"file_name"\s*:', r'"id"\s*:'),
    (r'"annotations"\s*:\s*\[\s*\{', r'"image_id"\s*:', r'"(bbox|caption|segmentation)"\s*:'),
)
_PIXEL_MAPS = re.compile(r"(?:^|/)stuff[^/]*(?:pixel|thing)maps[^/]*/")
_TYPES = {"image": "image", "path": "utf8"}
_SHAPES = "bbox", "segmentation", "keypoints", "mask"


@dataclass
class _Datapoint:
    """An image in one split, with each task's entry for it and that entry's file."""

    split: str | None
    image: File
    entries: dict[str, tuple[AnnotationFile, Entry]] = field(default_factory=dict)
    masks: dict[str, File] = field(default_factory=dict)
    broken: Skipped | None = None


def _claims(path: AnyPath) -> bool:
    if suffix(path) != "json":
        return False
    with (
        contextlib.suppress(OSError, ValueError),
        open_text(File(path, path.name), "latin-1", None) as stream,
    ):
        start = stream.read(1 << 20).replace("\0", "")  # It may be UTF-16.
        is_object = re.match(r"[\s\xbb-\xff]*\{", start) and not re.search(r"\}\s*\n\s*\{", start)
        return bool(is_object) and any(all(re.search(s, start) for s in each) for each in _SIGNS)
    return False


def _companions(files: list[File], others: list[File]) -> list[File]:
    return list(filter(_is_image, others))


def _is_image(file: File) -> bool:
    return MEDIA.get(extension(file.name)) == "image"


def _join(
    source: AnnotationFile, images: Images, points: dict[tuple[Any, ...], _Datapoint]
) -> Unused | None:
    """Add a file's entries to the datapoints, unless the source lacks all its images or masks."""
    names = [entry.image["file_name"] for entry in source.entries]
    mask_names = [entry.mask for entry in source.entries if entry.mask]
    found = images.find(names, source.file, source.split)
    masks = images.find(mask_names, source.file, source.file.path.name.partition(".")[0])
    for what, wanted, there in ("images", names, found), ("masks", mask_names, masks):
        if wanted and not there:
            reason = f"none of its {what}, such as {wanted[0]!r}, is in the source"
            return Unused(source.file.name, reason)
    for entry in source.entries:
        name = entry.image["file_name"]
        image = found.get(name) or File(None, name)
        place = source.split, str(image.path or name), entry.image["id"]
        point = points.setdefault(place, _Datapoint(source.split, image))
        if source.task in point.entries:
            raise ValueError(
                f"{point.entries[source.task][0].file.name} and {source.file.name} both give the "
                f"{source.task} of {image.name}. Name one of them and the images as the sources."
            )
        point.entries[source.task] = source, entry
        if entry.mask in masks:
            point.masks[source.task] = masks[entry.mask]
        if name not in found or (entry.mask and entry.mask not in masks):
            absent = entry.mask if name in found else name
            reason = f"it names {absent!r}, which is not among the files to import"
            point.broken = Skipped(source.file.name, reason)
    return None


def _refuse_shared_images(points: Sequence[_Datapoint]) -> None:
    """Refuse an image that is in both `train` and `val`, as when one's folder is not there."""
    seen: dict[str, tuple[set[str], _Datapoint]] = {}
    for point in points:
        if not point.broken and (words := set(split_words(point.split or ""))):
            earlier, other = seen.setdefault(str(point.image.path), (words, point))
            if not earlier & words:
                raise ValueError(
                    f"{point.image.name} fits the annotations of both {other.split} and "
                    f"{point.split}. If a folder of images is missing, add it. Otherwise import "
                    "each annotation file apart, with its images."
                )


def _add_pixel_maps(points: Sequence[_Datapoint], pictures: Sequence[File]) -> None:
    """Give each image its map of COCO-Stuff. No annotation names those, but their folder does."""
    maps: dict[str, list[File]] = {}
    for file in pictures:
        if _PIXEL_MAPS.search(file.name):
            maps.setdefault(_stem(file), []).append(file)
    images = Counter(map(_stem, {p.image.name: p.image for p in points}.values())) if maps else {}
    for point in points if maps else ():
        own = maps.get(stem := _stem(point.image), [])
        if len(own) == images[stem] == 1 and own[0] is not point.image:
            point.masks.setdefault("stuff", own[0])


def _stem(file: File) -> str:
    return posixpath.splitext(posixpath.basename(file.name))[0]


def _class_names(sources: Sequence[AnnotationFile]) -> dict[str, list[str]]:
    """Return each task's names of categories, by their ids."""
    tasks: dict[str, dict[Any, str]] = {}
    for source in sources:
        names = tasks.setdefault(key_of(source.task, "category_id"), {})
        for number, name in source.categories.items():
            if names.setdefault(number, name) != name:
                raise ValueError(
                    f"The category {number} is {name!r} in {source.file.name}, but "
                    f"{names[number]!r} in an earlier file. Import the files apart."
                )
    found = {k: names_by_label(v) for k, v in tasks.items() if set(map(type, v)) == {int}}
    return {key: names for key, names in found.items() if names}


def _row(point: _Datapoint, types: Mapping[str, str]) -> dict[ColumnName, Any]:
    """Return a datapoint's values, with each task's annotations still packed."""
    row: dict[ColumnName, Any] = {"image": point.image, "path": point.image.name}
    row |= {"split": point.split} if "split" in types else {}
    for task, (_, entry) in point.entries.items():
        row["image_id"] = entry.image["id"]
        for name, value in entry.image.items():
            # A name that is ours, or a value on which files differ, gets another column.
            column: ColumnName = name
            numbers = itertools.count(2)
            while column in types or (column in row and row[column] != value):
                column = name, next(numbers)
            if name not in ("id", "file_name"):
                row[column] = value
        row[task, 0] = entry.packed
    return row | {key_of(task, "mask"): mask for task, mask in point.masks.items()}


def _split(
    files: Sequence[File], encoding: str = "utf-8", orientation: str | None = None
) -> Iterator[Chunk | Skipped]:
    if orientation not in (None, "apply", "ignore"):
        raise ValueError(f"--orientation must be 'apply' or 'ignore', not {orientation!r}.")
    pictures = list(filter(_is_image, files))
    images, sources = Images(pictures), []
    joined: dict[tuple[Any, ...], _Datapoint] = {}
    for file in itertools.filterfalse(_is_image, files):
        if suffix(file.path) != "json" and is_about_data(file.name):  # It came by --format.
            yield Skipped(file.name, "not coco")
        elif unused := _join(source := read_annotations(file, encoding), images, joined):
            yield unused
        else:
            sources.append(source)
    points = list(joined.values())
    _refuse_shared_images(points)
    _add_pixel_maps(points, pictures)
    named = {id(file) for point in points for file in (point.image, *point.masks.values())}
    for file in pictures:
        if id(file) not in named:
            yield Unused(file.name, "no annotation file names it")

    columns = find_columns(sources)
    types = _TYPES | ({"split": "utf8"} if any(source.split for source in sources) else {})
    types |= {column.key: column.type for column in columns}
    types |= {key_of(task, "mask"): "image" for point in points for task in point.masks}
    rows = itertools.chain(
        ((each.what, each) for source in sources for each in source.broken),
        ((point.image.name, point.broken or _row(point, types)) for point in points),
    )
    attrs = {source.file.name: source.rest for source in sources if source.rest}
    class_names = _class_names(sources)
    for chunk in file_chunks(rows, types=types):
        read = partial(_read, chunk.read, columns, orientation)
        yield replace(chunk, read=read, attrs=attrs, class_names=class_names)


def _read(read: Any, columns: Sequence[Column], orientation: str | None) -> Any:
    table = read()
    for name in [name for name in table if isinstance(name, tuple) and name[1] == 0]:
        table |= unpack(table.pop(name), [each for each in columns if each.task == name[0]])
    shapes = [table[name] for name in table if isinstance(name, str) and name.endswith(_SHAPES)]
    for at, image in enumerate(table.get("image", ())):
        width, height = (table[name][at] if name in table else None for name in ("width", "height"))
        has_shapes = any(isinstance(each[at], Sized) and len(each[at]) for each in shapes)
        try:
            table["image"][at] = image and as_annotated(
                image, (width, height), has_shapes, orientation
            )
        except ValueError as error:
            table.broken[at] = Skipped(table["path"][at], str(error))
    return table


COCO = Importer(
    "coco", claims=_claims, split=_split, options=[ENCODING, ORIENTATION], companions=_companions
)
