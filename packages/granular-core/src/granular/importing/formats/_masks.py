"""Tell masks by their names, and find the image that each belongs to."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from granular.importing.formats._file_names import extension
from granular.importing.importer import File

_MASKS = (
    r"masks|labels|annotations?|segmentations?(?:class|object)?(?:aug)?|trimaps|gt|ground_?truths?"
)
# These may be classes too, so they are masks only beside a folder such as `images`.
_MAYBE_MASKS = r"mask|label|segs?|depths?|targets?"
_IMAGES = r"(?:jpeg)?images?|imgs?|rgb|inputs?"
_MASK_FOLDER, _MAYBE_MASK_FOLDER, _IMAGE_FOLDER = (
    re.compile(rf"(?:^|/)(?:{names})/", re.IGNORECASE) for names in (_MASKS, _MAYBE_MASKS, _IMAGES)
)
_MASK_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|label|gt|depth)$", re.IGNORECASE)
# A folder that says what its files are, perhaps after a split, as `train_masks` does.
_ROLE = re.compile(rf"(?:(.*?)[-_ ])??(?:({_MASKS}|{_MAYBE_MASKS})|{_IMAGES})", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MASK_WORDS = re.compile(
    r"(mask|seg|segmentation|segmap|label|labelid|labelmap|annotation|trimap|pixelmap|gt|groundtruth|truth"
    r"|semantic|panoptic)s?"
)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def names_a_mask(name: str) -> bool:
    """Tell whether a column of images has a name such as `mask`, `seg.png` or `labelIds`."""
    return any(map(_MASK_WORDS.fullmatch, _words(name)))


def _singular(role: str) -> str:
    return re.sub("(?<!s)s$", "", "_".join(_words(role)))


def holds_images(folder: str) -> bool:
    """Tell whether a folder's name, such as `images`, only says that its files are no masks."""
    return bool(_IMAGE_FOLDER.fullmatch(f"{folder}/"))


def _place(file: File, ending: bool) -> tuple[str, str | None]:
    """Return a file's name without its extension and role, and that role unless it is `images`."""
    *folders, stem = posixpath.splitext(file.name)[0].split("/")
    kept, role = [], None
    if ending and (match := _MASK_ENDING.search(stem)):
        stem, role = stem[: match.start()], match[1]
    for folder in folders:
        if match := _ROLE.fullmatch(folder):
            folder, role = match[1], match[2] or role
        if folder:
            kept.append(folder)
    return "/".join([*kept, stem]), role


def find_masks(files: Sequence[File]) -> list[File]:
    """Return the images that annotate others, and so are neither datapoints nor a class."""
    if any(file.path.name.lower().startswith("metadata.") for file in files):
        return []  # That table says what each file is.
    pictures = [file for file in files if extension(file.name) != "txt"]
    beside_images = any(_IMAGE_FOLDER.search(file.name) for file in files)
    stems = {posixpath.splitext(file.name)[0] for file in files}
    names = {posixpath.basename(stem) for stem in stems if not _MASK_FOLDER.search(stem)}
    places = {place for place, role in (_place(file, False) for file in pictures) if not role}

    def is_mask(file: File) -> bool:
        name = file.name
        own = posixpath.basename(posixpath.splitext(name)[0])
        if _MASK_FOLDER.search(name) and (beside_images or _MASK_ENDING.sub("", own) in names):
            return True
        if beside_images and _MAYBE_MASK_FOLDER.search(name):
            return True
        place, role = _place(file, True)
        return bool(role) and place in places

    masks = list(filter(is_mask, pictures))
    return masks if len(masks) < len(files) else []


def pair_masks(files: Sequence[File], masks: Sequence[File]) -> dict[int, dict[str, File]]:
    """Return each image's masks by key, under the image's `id`. Leave out any that is in doubt.

    A mask belongs to the one image whose path is the same, but for words such as `images`, `masks`
    and `_mask`. With one kind of mask its key is `mask`, and with several each has its own name.
    """
    is_mask, images = set(map(id, masks)), defaultdict(list)
    for file in files if masks else ():
        if id(file) not in is_mask and extension(file.name) != "txt":
            images[_place(file, False)[0]].append(file)
    found: list[tuple[int, str, File]] = []
    for mask in masks:
        place, role = _place(mask, True)
        if len(owners := images.get(place) or images.get(_place(mask, False)[0], [])) == 1:
            found.append((id(owners[0]), _singular(role or ""), mask))
    counts = Counter((image, role) for image, role, _ in found)
    kinds = {role for _, role in counts if names_a_mask(role)}
    paired: dict[int, dict[str, File]] = defaultdict(dict)
    for image, role, mask in found:
        if counts[image, role] == 1:
            key = "mask" if kinds == {role} else "label_mask" if role == "label" else role
            paired[image][key] = mask
    return dict(paired)
