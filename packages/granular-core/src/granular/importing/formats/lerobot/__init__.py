"""LeRobot's versions 2 and 3: a datapoint for each episode, with its steps and its cameras."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bagfile.storage import AnyPath
from granular.importing.formats._file_names import MEDIA, extension, normal_path
from granular.importing.formats._file_rows import checked_size
from granular.importing.formats.lerobot.clips import Clip, ClipError, read_clip
from granular.importing.formats.lerobot.meta import INFO, Meta
from granular.importing.importer import Chunk, File, Importer, Skipped, Unused

_EPISODE_TYPES = {"fps": "float", "split": "utf8", "stats": "msgpack?"}


def claims(path: AnyPath) -> bool:
    """Tell whether this is the `info.json` of a LeRobot dataset."""
    if path.name == "info.json" and normal_path(path).endswith(f"/{INFO}"):
        with contextlib.suppress(OSError), path.open("rb") as handle:
            return b'"codebase_version"' in handle.read(1 << 20)
    return False


def _by_root(infos: Sequence[File], files: Sequence[File]) -> list[dict[str, File]]:
    """Return the files of each dataset, by their paths below its folder."""
    roots: dict[str, dict[str, File]] = {normal_path(info.path, "../.."): {} for info in infos}
    for file in files:
        root = path = normal_path(file.path)
        while root and root not in roots:
            root = root.rpartition("/")[0]
        if root:
            roots[root][path[len(root) + 1 :]] = file
    return list(roots.values())


def _companions(files: list[File], others: list[File]) -> list[File]:
    def is_own(name: str) -> bool:
        ending = extension(name)
        is_meta = name.startswith("meta/") and ending in ("json", "jsonl")
        return is_meta or ending == "parquet" or MEDIA.get(ending) == "video"

    return [file for root in _by_root(files, others) for n, file in root.items() if is_own(n)]


def _read(where: str, row: dict[str, Any]) -> list[Any]:
    try:
        return [{k: read_clip(v) if isinstance(v, Clip) else v for k, v in row.items()}]
    except ClipError as error:
        return [Skipped(where, str(error))]


def _broken(where: str, reason: str) -> Chunk:
    return Chunk(partial(list, [Skipped(where, reason)]), where, locate=[where].__getitem__)


def _episode(meta: Meta, file: File, index: int, steps: Any, constants: dict[str, Any]) -> Chunk:
    """Return the chunk of one episode, given the table of its steps."""
    from granular.importing.formats.lerobot.steps import to_values

    where, length = f"{file.name}, episode {index}", len(steps)
    if (episode := meta.episodes.pop(index, None)) is None:
        return _broken(where, "meta/ does not list it, or an earlier file has it too")
    if episode.length != length:
        return _broken(where, f"it has {length} steps, but meta/ gives it {episode.length}")
    row, types = to_values(steps.drop_columns("episode_index"), meta.features, where)
    for key, (name, span) in episode.videos.items():
        if not (video := meta.files.get(name)):
            return _broken(where, f"its video {name!r} is not among the files to import")
        if not span:
            checked_size(video)
        row[key], types[key] = Clip(video, length, span, meta.fps), "video"
    if "task_index" in row and "task" not in row and meta.tasks:
        numbers = steps["task_index"].to_pylist()
        numbers = [n[0] if isinstance(n, list) and len(n) == 1 else n for n in numbers]
        if unknown := [number for number in numbers if number not in meta.tasks]:
            return _broken(where, f"meta/ has no task {unknown[0]}")
        row["task"], types["task"] = [meta.tasks[number] for number in numbers], "utf8[]"
    for key, value in ({"episode_index": index} | constants | episode.values()).items():
        column: Any = (key, 2) if key in row else key
        row[column] = value
        types |= {column: _EPISODE_TYPES[key]} if key in _EPISODE_TYPES else {}
    return Chunk(partial(_read, where, row), where, locate=[where].__getitem__, types=types)


def _chunks(meta: Meta, constants: dict[str, Any]) -> Iterator[Chunk | Skipped]:
    from granular.importing.formats.lerobot.steps import read_episodes

    yield from meta.unused
    for file in meta.data:
        for index, steps in read_episodes(file):
            yield _episode(meta, file, index, steps, constants)
    for index in meta.episodes:
        yield _broken(f"{meta.files[INFO].name}, episode {index}", "no file has its steps")


def _split(files: Sequence[File]) -> Iterator[Chunk | Skipped]:
    roots = _by_root([file for file in files if claims(file.path)], files)
    if not roots:
        raise ValueError(f"Found no {INFO}. Name the folder that holds meta/ and data/.")
    inside = {id(file) for root in roots for file in root.values()}
    yield from (Unused(f.name, "it is in no LeRobot dataset") for f in files if id(f) not in inside)
    metas = list(map(Meta, roots))
    attrs = {name: value for meta in metas for name, value in meta.attrs.items()}
    attrs |= {"fps": metas[0].fps} if len({meta.fps for meta in metas}) == 1 else {}
    for meta in metas:
        folder = meta.files[INFO].name.removesuffix(INFO).rstrip("/")
        constants = {"fps": float(meta.fps)} | ({"path": folder} if metas[1:] else {})
        for item in _chunks(meta, constants):
            if isinstance(item, Chunk) and attrs:  # They are too large to send with each chunk.
                item, attrs = replace(item, attrs=attrs), {}
            yield item


LEROBOT = Importer("lerobot", claims=claims, split=_split, companions=_companions)
