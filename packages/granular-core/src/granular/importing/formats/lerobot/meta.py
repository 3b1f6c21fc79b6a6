"""What the folder `meta` of a LeRobot dataset says of its episodes, their videos and tasks."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bagfile.storage import file_size
from granular.codecs import BUILTIN
from granular.importing.formats._binary_files import SourceError, reading
from granular.importing.formats._file_names import extension
from granular.importing.formats._file_rows import read_bytes
from granular.importing.importer import File, Unused

INFO = "meta/info.json"
_EPISODES = re.compile(r"meta/episodes(\.jsonl|/.*\.parquet)")
_STATS = "meta/episodes_stats.jsonl"
_TASKS = "meta/tasks.jsonl", "meta/tasks.parquet"
_MAX_ATTRIBUTE = 1 << 24  # In bytes. Every reader of the dataset loads its attributes.
# These only say where an episode lies in the files.
_PLACES = re.compile(r"(data|videos|meta)/.*|dataset_(from|to)_index|episode_index")

Span = tuple[float, float]  # From and to, in seconds.


class Episode(NamedTuple):
    """An episode's number of steps, each camera's file and its part of that, and other values."""

    length: int
    videos: dict[str, tuple[str, Span | None]]
    packed: bytes  # Statistics are many small lists, and there may be a million episodes.

    def values(self) -> dict[str, Any]:
        """Return what else is known of it, such as its tasks and split."""
        return dict(BUILTIN["msgpack"].decode(self.packed))


class Meta:
    """The metadata of one dataset, given its files by their paths below its folder.

    Attributes:
        data: The files of steps.
        attrs: The content of the files that are not about single episodes.
        unused: The files that have no place in the dataset.
    """

    def __init__(self, files: Mapping[str, File]) -> None:
        self.files, self.attrs = files, dict[str, Any]()
        self.unused: list[Unused] = []
        self.tasks, self.episodes = dict[int, str](), dict[int, Episode]()
        with reading(files[INFO].name, "LeRobot's metadata"):
            self._info = info = json.loads(read_bytes(files[INFO]))
            if not re.match(r"v?[23]\.", version := str(info["codebase_version"])):
                raise SourceError(
                    f"{files[INFO].name} is of LeRobot {version}. Convert it to version 2 or 3."
                )
            self.fps, self.features = info["fps"], dict(info.get("features", {}))
            self._cameras = [k for k, each in self.features.items() if each["dtype"] == "video"]
            self._splits = {name: _range(text) for name, text in (info.get("splits") or {}).items()}
            folder = (info.get("data_path") or "data/").partition("{")[0].rpartition("/")[0]
        stats = {}
        for row in _rows(files[_STATS]) if _STATS in files else ():
            with reading(files[_STATS].name, "LeRobot's metadata"):
                stats[row.pop("episode_index")] = BUILTIN["msgpack"].encode(row)
        others = {}
        for name, file in files.items():
            with reading(file.name, "LeRobot's metadata"):
                if _EPISODES.fullmatch(name):
                    for row in _rows(file):
                        extra = stats.pop(row["episode_index"], b"\x80")  # An empty map.
                        self._add_episode(file, row | BUILTIN["msgpack"].decode(extra))
                elif not name.startswith("meta/"):
                    others[name] = file
                elif name in _TASKS or (name != _STATS and file_size(file.path) <= _MAX_ATTRIBUTE):
                    self._add_attribute(name, file)
                elif name != _STATS:
                    self.unused.append(Unused(file.name, "it is too large for the attributes"))
        if not any(map(_EPISODES.fullmatch, files)):
            raise SourceError(
                f"{files[INFO].name} describes a LeRobot dataset, but neither episodes.jsonl nor "
                "episodes/ is beside it. Copy the whole dataset, and name its folder."
            )
        data = {n for n in others if n.startswith(folder) and extension(n) == "parquet"}
        used = data | {name for each in self.episodes.values() for name, _ in each.videos.values()}
        self.data = [file for name, file in others.items() if name in data]
        self.unused += [
            Unused(file.name, "it belongs to no episode")
            for name, file in others.items()
            if name not in used
        ]

    def _add_attribute(self, name: str, file: File) -> None:
        content = json.loads(read_bytes(file)) if extension(name) == "json" else list(_rows(file))
        self.attrs[file.name] = content
        for row in content if name in _TASKS else ():
            # Version 3 has the text as pandas's index, at first with no name.
            self.tasks[row["task_index"]] = row["task" if "task" in row else "__index_level_0__"]

    def _add_episode(self, file: File, row: dict[str, Any]) -> None:
        if (index := row["episode_index"]) in self.episodes:
            raise SourceError(f"{file.name} lists episode {index} again. Remove one of the two.")
        values = {name: value for name, value in row.items() if not _PLACES.fullmatch(name)}
        for name in [name for name in values if re.fullmatch("stats/.+/.+", name)]:
            key, _, statistic = name.removeprefix("stats/").rpartition("/")
            values.setdefault("stats", {}).setdefault(key, {})[statistic] = values.pop(name)
        if self._splits:
            splits = [name for name, episodes in self._splits.items() if index in episodes]
            if splits[1:]:
                raise SourceError(
                    f"{self.files[INFO].name} has episode {index} in each of the splits {splits}. "
                    "Leave it in one."
                )
            values.setdefault("split", splits[0] if splits else None)
        videos = {key: self._video(key, row) for key in self._cameras}
        self.episodes[index] = Episode(row["length"], videos, BUILTIN["msgpack"].encode(values))

    def _video(self, key: str, row: Mapping[str, Any]) -> tuple[str, Span | None]:
        index, span = row["episode_index"], None
        fields = {"video_key": key, "episode_index": index}
        fields["episode_chunk"] = index // (self._info.get("chunks_size") or 1000)
        if f"videos/{key}/file_index" in row:
            fields |= {
                name: int(row[f"videos/{key}/{name}"]) for name in ("chunk_index", "file_index")
            }
            span = row[f"videos/{key}/from_timestamp"], row[f"videos/{key}/to_timestamp"]
        # The template is data, and `str.format` would follow its attributes and any width.
        name = re.sub(
            r"\{(\w+)(?::(0?\d{0,2}d))?\}",
            lambda match: format(fields[match[1]], match[2] or ""),
            self._info["video_path"],
        )
        return name, span


def _range(text: str) -> range:
    if not (match := re.fullmatch(r"(\d+):(\d+)", str(text))):
        raise ValueError(f"the split {text!r} is no range of episodes, such as '0:50'")
    return range(int(match[1]), int(match[2]))


def _rows(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    with reading(file.name, "LeRobot's metadata"):
        if extension(file.name) != "parquet":
            yield from (json.loads(line) for line in read_bytes(file).splitlines() if line.strip())
            return
        with file.path.open("rb") as handle:
            for batch in pq.ParquetFile(handle).iter_batches(1024):
                yield from batch.to_pylist()
