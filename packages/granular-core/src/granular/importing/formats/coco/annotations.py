"""Read one of COCO's JSON files, and keep each image's annotations in a compact form."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from granular.codecs import BUILTIN
from granular.importing.formats._binary_files import SourceError, reading
from granular.importing.formats._splits import split_words
from granular.importing.formats._text_files import open_text
from granular.importing.importer import File, Skipped
from granular.importing.lossless import parse_json

INSTANCES = "instances"
_NAME = re.compile(
    r"(?:(instances|captions|stuff|panoptic|image_info)|person_(keypoints))(?:_(.+))?"
)


class Form(NamedTuple):
    """What an array needs to know of a value: its class, or its items' and their number."""

    classes: frozenset[type]
    length: int | None


class Entry(NamedTuple):
    """An image's record, its annotations as msgpack, and the name of its panoptic mask."""

    image: dict[str, Any]
    packed: bytes | None
    mask: str


@dataclass
class AnnotationFile:
    """The content of one file.

    Attributes:
        count: The number of annotations.
        forms: How many of them have each form of value, by field.
        broken: The annotations that are unsound, or of images that the file does not list.
        rest: Its other fields, such as `licenses` and `categories`.
    """

    file: File
    task: str
    split: str | None
    categories: dict[Any, str]
    rest: dict[str, Any]
    entries: list[Entry] = field(default_factory=list)
    count: int = 0
    forms: dict[str, Counter[Form]] = field(default_factory=dict)
    broken: list[Skipped] = field(default_factory=list)

    def pack(self, annotations: list[dict[str, Any]]) -> bytes:
        """Count an image's annotations, and return them as msgpack."""
        self.count += len(annotations)
        for annotation in annotations:
            for name, value in annotation.items():
                items, length = (value, len(value)) if type(value) is list else ([value], None)
                form = Form(frozenset(map(type, items)), length)
                self.forms.setdefault(name, Counter())[form] += 1
        try:
            return BUILTIN["msgpack"].encode(annotations)
        except (TypeError, ValueError, OverflowError) as error:
            raise SourceError(
                f"{self.file.name} has a value that cannot be stored unchanged, in "
                f"{annotations!r:.200} ({error}). Round or repair it."
            ) from None


def _task_and_split(file: File, first: Mapping[str, Any]) -> tuple[str, str | None]:
    """Judge by a name such as `captions_val2017.json`, or else by the content and the folders."""
    stem = re.sub(r"(?i)\.json(\.\w+)?$", "", file.path.name)
    match = _NAME.fullmatch(stem.lower())
    if "segments_info" in first:
        task = "panoptic"
    elif "caption" in first and "bbox" not in first:
        task = "captions"
    else:
        task = match[1] or match[2] if match else INSTANCES
    if match and match[3]:
        return task, stem[-len(match[3]) :]
    folders = [name for name in file.name.split("/")[:-1] if split_words(name)]
    return task, "_".join(split_words(stem)) or (folders[-1] if folders else None)


def _records(file: File, content: Any, name: str, *needed: str) -> list[dict[str, Any]]:
    """Return one of the file's lists, once each of its objects is seen to have some fields."""
    records: list[dict[str, Any]] = content.get(name) or []
    for number, record in enumerate(records, 1):
        for key in needed:
            kind = str if key == "file_name" else str | int
            if not isinstance(record, dict) or not isinstance(record.get(key), kind):
                wanted = "text" if kind is str else "text or an integer"
                raise SourceError(
                    f"{file.name}: item {number} of {name!r} needs {wanted} as {key}."
                )
    return records


def read_annotations(file: File, encoding: str) -> AnnotationFile:
    """Read a file, and group its annotations by image."""
    with open_text(file, encoding, None) as stream:
        text = stream.read().strip()
    with reading(file.name, "COCO's JSON"):
        content = parse_json(text)
        del text
        if not isinstance(content, dict) or "images" not in content:
            raise SourceError(f"{file.name} has no list 'images', which COCO's files have.")
        images = _records(file, content, "images", "id", "file_name")
        annotations = _records(file, content, "annotations", "image_id")
        categories = {
            c["id"]: str(c["name"]) for c in _records(file, content, "categories", "id", "name")
        }
        rest = {name: content[name] for name in content if name not in ("images", "annotations")}
        task, split = _task_and_split(file, annotations[0] if annotations else {})
        source = AnnotationFile(file, task, split, categories, rest)
        groups: dict[Any, list[dict[str, Any]]] = {image["id"]: [] for image in images}
        if len(groups) < len(images):
            [(twice, _)] = Counter(image["id"] for image in images).most_common(1)
            raise SourceError(f"{file.name} has two images with the id {twice!r}. Change one.")
        masks = {}
        for number, annotation in enumerate(annotations, 1):
            image_id = annotation.pop("image_id")
            where, box = f"{file.name}, annotation {number}", annotation.get("bbox") or []
            if image_id not in groups:
                source.broken.append(Skipped(where, f"no image has the id {image_id!r}"))
            elif type(box) is not list or not set(map(type, box)) <= {int, float}:
                source.broken.append(Skipped(where, f"its bbox {box!r:.60} is no list of numbers"))
            elif "segments_info" in annotation:
                if image_id in masks:
                    raise SourceError(f"{file.name} has two masks of the image {image_id!r}.")
                masks[image_id], segments = (
                    annotation.pop("file_name"),
                    annotation.pop("segments_info"),
                )
                groups[image_id] += [annotation | segment for segment in segments]
            else:
                groups[image_id].append(annotation)
        for image in images:
            packed = source.pack(groups[image["id"]]) if "annotations" in content else None
            source.entries.append(Entry(image, packed, masks.get(image["id"], "")))
    return source
