"""The file in which a dataset records its import, so that a second run can go on from the first."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from bagfile import CorruptBagError
from bagfile.columns import FOLDER_LOCK, AnyPath, is_local, remove_drafts, write_file
from granular.datasets.format.finish_checks import IMPORT_FILE
from granular.datasets.format.shard import shard_folder
from granular.datasets.format.spec import read_json
from granular.importing.plan import Plan

# Like the manifest, these live in the first shard, where upstream's readers ignore them.
FILE, LOCK = IMPORT_FILE, "import.lock"
_VERSION = 1


class Earlier(NamedTuple):
    """What an earlier run of the same import decided, and whether it got to the end."""

    plan: Plan
    finished: bool


def _read(dataset: AnyPath) -> dict[str, Any] | None:
    """Return the journal, or None if no import made this dataset."""
    path = shard_folder(dataset, 0) / FILE
    found = read_json(path)
    fields = {"version": int, "finished": bool, "length": int, "request": dict, "plan": dict}
    if found is None:
        return None
    if not (
        isinstance(found, dict)
        and all(type(found.get(name)) is kind for name, kind in fields.items())
        and found["version"] == _VERSION
    ):
        raise CorruptBagError(
            f"{path} is damaged, or from a later release. If the import had finished, deleting "
            "this file loses no data."
        )
    return found


def write(dataset: AnyPath, request: Mapping[str, Any], plan: Plan, finished: bool) -> None:
    """Record what is imported, and how."""
    content = {"version": _VERSION, "finished": finished, "length": plan.length}
    kept = dataclasses.replace(plan, counts=[]) if finished else plan
    folder = shard_folder(dataset, 0)
    if is_local(folder):
        remove_drafts(folder, [FILE])
    write_file(
        folder / FILE, [json.dumps({**content, "request": request, "plan": vars(kept)}).encode()]
    )


def recall(dataset: AnyPath, request: Mapping[str, Any]) -> Earlier | None:
    """Return what is known of this same import, or None for an empty folder. Refuse all else."""
    if is_local(dataset) and dataset.exists() and not dataset.is_dir():
        raise FileExistsError(f"{dataset} is a file. Name a new folder for the dataset.")
    found = _read(dataset)
    if found is None:
        first = shard_folder(dataset, 0)
        held = [path.name for path in dataset.glob("*") if path.name != first.name]
        held += [f"{first.name}/{path.name}" for path in first.glob("*")]
        ours = (".", *(f"{first.name}/{name}" for name in (FILE, LOCK, FOLDER_LOCK)))
        if held := [name for name in held if not name.startswith(ours)]:
            raise FileExistsError(
                f"{dataset} already holds {min(held)}, and is no import. Name a new folder."
            )
        return None
    for name, value in request.items():
        if (before := found["request"].get(name)) != value:
            how = (
                "of other files, or of these before they changed"
                if name == "source"
                else f"with {name} {before}, not {value}"
            )
            raise FileExistsError(
                f"{dataset} holds {'an' if found['finished'] else 'an unfinished'} import {how}. "
                "Name a new folder, or delete this one."
            )
    try:
        return Earlier(Plan.from_json(found["plan"]), found["finished"])
    except (TypeError, ValueError) as error:
        raise CorruptBagError(f"The {FILE} in {dataset} is damaged: {error}.") from None
