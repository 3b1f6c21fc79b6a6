"""Find what a dataset should hold and what is left of it, without reading its records."""

import collections
import itertools
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from bagfile import CorruptBagError
from bagfile.audit import Audit, Fault, audit
from bagfile.columns import FOLDER_LOCK, AnyPath, StorePath, concurrently, is_file, is_local
from granular.importing import journal
from granular.storage import listing
from granular.storage.refs import REFS
from granular.storage.shard import Shard, bag_files, has_refs
from granular.storage.spec import SPEC_FILE, Spec, read_spec, require_same_spec
from granular.tools.indexing import listed_shards
from granular.tools.report import Damage, Report
from granular.tools.shards import unfinished
from granular.tools.values import is_undecodable

# A spec's items, and whether there are references.
_Form = tuple[tuple[tuple[str, str], ...], bool]


@dataclass
class Folder:
    """A shard, or the one folder of a plain dataset.

    Attributes:
        listed: The shard as the list of shards has it.
        lost: Why none of its datapoints can be read.
        faults: What is wrong besides its records, by key.
        length: How many datapoints it should have.
    """

    number: int | None
    path: AnyPath
    listed: Shard | None = None
    spec: Spec = field(default_factory=dict)
    refs: bool = False
    locked: bool = False
    bags: dict[str, Audit] = field(default_factory=dict)
    lost: Fault | None = None
    faults: list[tuple[str | None, Fault]] = field(default_factory=list)
    length: int = 0

    def blame(self, file: AnyPath, reason: str) -> None:
        """Note a fault that belongs to no one key."""
        self.faults.append((None, Fault(str(file), reason)))


def survey(directory: AnyPath, report: Report) -> list[Folder]:
    """Return a dataset's folders in order, and report on its list and its checksums."""
    plain = is_file(directory / SPEC_FILE)
    if not plain:
        try:
            report.unfinished = unfinished(directory)
        except CorruptBagError as error:
            path = listing.shard_folder(directory, 0) / journal.FILE
            report.add(Damage(range(0), None, 0, str(path), str(error)))
    folders = [] if plain else _shards(directory, report)
    if not folders and not plain and not _bag_names(directory):
        raise FileNotFoundError(
            f"{directory} is not a dataset: it has no {SPEC_FILE}, and no shard folders such as "
            "000000. Check the path, or make a dataset with 'granular import'."
        )
    folders = folders or [Folder(None, directory)]
    _each(_read_spec, folders)
    common = _common_form(folders)
    report.spec = dict(common[0])
    _each(lambda folder: _measure(folder, common), folders)
    _note_limits(folders, report)
    return folders


def _each(work: Callable[[Folder], None], folders: list[Folder]) -> None:
    there = [folder for folder in folders if not folder.lost]
    list(map(work, there) if is_local(folders[0].path) else concurrently(work, there))


def _is_web(path: AnyPath) -> bool:
    return isinstance(path, StorePath) and path.is_web


def _bag_names(folder: AnyPath) -> list[str]:
    names = [] if _is_web(folder) else sorted(path.name for path in folder.glob("*"))
    return [name[:-4] for name in names if name.endswith(".bag") and not name.startswith(".")]


def _shards(directory: AnyPath, report: Report) -> list[Folder]:
    path, listed = listing.shard_folder(directory, 0) / listing.LIST_FILE, []
    try:
        listed = listed_shards(directory)
    except CorruptBagError as error:
        report.add(Damage(range(0), None, 0, str(path), f"{error} Run 'granular index'."))
    if not _is_web(directory):
        present = set(listing.shard_numbers(directory))
    elif not (present := set(range(len(listed)))):
        raise FileNotFoundError(
            f"{directory} has no {SPEC_FILE} and no sound list of shards, and plain HTTP has no "
            "listings. Check the URL, or run 'granular index' where the files are."
        )
    numbers = sorted(present | set(range(len(listed))))
    folders = []
    for before, number in itertools.pairwise([-1, *numbers]):
        if number > before + 1:
            gap = listing.shard_folder(directory, before + 1)
            more = f", up to {number - 1:06}" if number > before + 2 else ""
            reason = f"{gap} is missing{more}. Later indices do not count its datapoints."
            folders.append(Folder(before + 1, gap, lost=Fault(str(gap), reason)))
        folder = Folder(number, listing.shard_folder(directory, number))
        if number < len(listed):
            folder.listed, folder.length = listed[number], listed[number].length
        elif number == len(listed) > 0:
            folder.blame(path, f"{path} does not list {folder.path}. Run 'granular index'.")
        if number not in present:
            folder.lost = Fault(str(folder.path), f"{folder.path} is missing.")
        folders.append(folder)
    if folders and not listed:
        report.notes.append(
            "There is no list of shards, so the loss of the last ones would not show. "
            "'granular index' writes one."
        )
    return folders


def _read_spec(folder: Folder) -> None:
    path = folder.path / SPEC_FILE
    folder.locked = is_file(folder.path / FOLDER_LOCK)
    try:
        folder.spec = read_spec(folder.path) or {}
    except CorruptBagError as error:
        folder.blame(path, str(error))
        return
    if folder.spec:
        folder.refs = has_refs(folder.path, folder.spec)
    elif not folder.locked:  # Otherwise its writer has only just begun.
        folder.blame(path, f"{path} is missing.")


def _form(spec: Spec, refs: bool) -> _Form:
    return tuple(spec.items() if refs else sorted(spec.items())), refs


def _common_form(folders: list[Folder]) -> _Form:
    """Choose the spec and layout that most shards have. The list of shards has a vote too."""
    voters: Iterable[Any] = [*folders, *[f.listed for f in folders if f.listed][:1]]
    votes = collections.Counter(_form(each.spec, each.refs) for each in voters if each.spec)
    if len(votes) < 2:
        return next(iter(votes), ((), False))
    names = {name for folder in folders[:8] for name in _bag_names(folder.path)}

    def merit(form: _Form) -> tuple[int, int, bool]:
        usable = sum(key in names and not is_undecodable(key, t) for key, t in form[0])
        return votes[form], usable, form[1]

    return max(votes, key=merit)


def _measure(folder: Folder, common: _Form) -> None:
    spec_path = folder.path / SPEC_FILE
    if not common[0] or (folder.locked and not folder.spec and not folder.faults):
        return
    try:
        if folder.spec and _form(folder.spec, folder.refs) != common:
            require_same_spec(folder.spec, dict(common[0]), str(spec_path), "the other shards")
            raise ValueError(
                f"{folder.path} has another layout than the other shards, or lacks {REFS}.bag."
            )
    except ValueError as error:
        folder.lost = Fault(str(spec_path), str(error))
    folder.spec, folder.refs = dict(common[0]), common[1]
    try:
        files = bag_files(folder.path, folder.spec, folder.refs)
    except ValueError as error:
        folder.lost = Fault(str(spec_path), str(error))
        return
    # References are committed last, so measured first they point only at what is there.
    folder.bags = bags = {name: audit(files[name]) for name in reversed(files)}
    folder.locked |= is_file(folder.path / FOLDER_LOCK)
    leaders = [bags[REFS]] if folder.refs else bags.values()
    counts = [
        max(each.records, each.promised or 0) for each in leaders if each.bag or each.promised
    ]
    # A writer commits one key after another.
    folder.length = max(folder.length, (min if folder.locked else max)(counts, default=0))
    if folder.lost:
        return
    for name, each in bags.items():
        key = name if name in folder.spec else None
        if each.fault:
            folder.faults.append((key, each.fault))
        elif each.surplus and not folder.locked and each.promised != each.records:
            data, index = files[name].data, files[name].index
            reason = f"{index} is cut short, or its writer was killed: {data} has more bytes."
            folder.faults.append((key, Fault(str(index), reason)))
    for name in _bag_names(folder.path):
        if name not in files and not _is_renamed(name, folder):
            folder.blame(spec_path, f"{spec_path} has no key for the file {name}.bag beside it.")
    if folder.listed and not folder.faults and not _is_as_listed(folder, folder.listed):
        folder.blame(
            folder.path,
            f"{folder.path} is not as {listing.LIST_FILE} describes it. If it was changed on "
            "purpose, run 'granular index'.",
        )


def _is_renamed(name: str, folder: Folder) -> bool:
    """Tell whether a file system that normalises names lists one of the keys like this."""
    return unicodedata.normalize("NFC", name) in {
        unicodedata.normalize("NFC", key) for key in folder.spec
    }


def _is_as_listed(folder: Folder, listed: Shard) -> bool:
    if _form(listed.spec, listed.refs) != _form(folder.spec, folder.refs):
        return False
    pairs = [(folder.bags[name].bag, bag) for name, bag in listed.bags.items()]
    return all(
        found
        and (found.records, found.nbytes, found.fingerprint, found.leading_zero)
        == (bag.records, bag.nbytes, bag.fingerprint, bag.leading_zero)
        for found, bag in pairs
    )


def _note_limits(folders: list[Folder], report: Report) -> None:
    bags = [each for folder in folders for each in folder.bags.values() if each.bag]
    bare = [each for each in bags if each.promised is None or each.promised < each.records]
    consequence = "so a changed value that still decodes would not show."
    if bags and all(each.promised is None for each in bags):
        report.notes.append(f"The dataset has no checksums, {consequence}")
    elif bare and bare[0].bag:
        more = f" and {len(bare) - 1:,} more" if len(bare) > 1 else ""
        report.notes.append(
            f"There are no checksums for some or all of {bare[0].bag.files.data}{more}, "
            + consequence
        )
    if locked := [folder for folder in folders if folder.locked]:
        report.notes.append(
            f"A writer is at work in {locked[0].path}, or was killed there. Only what it has "
            "committed was checked."
        )
