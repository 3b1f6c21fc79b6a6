"""The first half of an audit: what a dataset should hold, and what is left of its files."""

import collections
import re
import unicodedata
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from bagfile import CorruptBagError, StoreError
from bagfile.lowlevel import FOLDER_LOCK, Audit, Fault, audit
from bagfile.storage import AnyPath, is_file, storage_of
from granular.datasets.audit.report import Damage, Report
from granular.datasets.format.finish_checks import why_unfinished
from granular.datasets.format.key_codecs import missing_codec
from granular.datasets.format.manifest import Manifest, read_manifest, root_of
from granular.datasets.format.manifest_checks import (
    measure_shard,
    missing_shards,
    require_listed_spec,
)
from granular.datasets.format.references import REFS
from granular.datasets.format.root import DatasetRoot, require_folder
from granular.datasets.format.shard import Shard, bag_files, has_refs
from granular.datasets.format.spec import SPEC_FILE, Spec, read_spec, require_same_spec


class _Form(NamedTuple):
    """What all shards must share: the spec's items, and whether there are references."""

    items: tuple[tuple[str, str], ...]
    refs: bool


@dataclass
class AuditedFolder:
    """A shard, or the one folder of a plain dataset.

    Attributes:
        number: The shard's number as the report gives it: None if no other shard is checked.
        listed_as: Its number in the manifest.
        listed: The shard as the manifest has it.
        lost: Why none of its datapoints can be read.
        faults: What is wrong besides its records, by key.
        length: How many datapoints it should have.
    """

    number: int | None
    path: AnyPath
    listed_as: int
    listed: Shard | None = None
    spec: Spec = field(default_factory=dict)
    refs: bool = False
    locked: bool = False
    bags: dict[str, Audit] = field(default_factory=dict)
    lost: Fault | None = None
    faults: list[tuple[str | None, Fault]] = field(default_factory=list)
    length: int = 0

    @property
    def leaders(self) -> list[str]:
        """The bags that have one record for each datapoint."""
        return [REFS] if self.refs else list(self.spec)

    def blame(self, file: AnyPath, reason: str) -> None:
        """Note a fault that belongs to no one key."""
        self.faults.append((None, Fault(str(file), reason)))


def check_files(directory: AnyPath, report: Report) -> list[AuditedFolder]:
    """Return a dataset's folders in order, and report on its manifest and its checksums."""
    require_folder(directory)
    plain, manifest = is_file(directory / SPEC_FILE), None
    root, number = root_of(directory) if plain else (DatasetRoot(directory, True), 0)
    try:
        manifest = read_manifest(root)
        report.unfinished = why_unfinished(root, manifest, alive=False)
    except CorruptBagError as error:
        file = _file_named_in(error, root)
        report.add(Damage(range(0), None, None if plain else 0, file, str(error)))
    report.attrs = manifest.attrs if manifest else {}
    folders = [] if plain else _shards(root, manifest)
    if not folders and not plain and not _bag_names(directory):
        raise FileNotFoundError(
            f"{directory} is not a dataset: it has no {SPEC_FILE}, and no shard folders such as "
            "000000. Check the path, or make a dataset with 'granular import'."
        )
    folders = folders or [AuditedFolder(None, directory, number)]
    for folder in folders:
        if manifest and folder.listed_as in manifest.entries:
            folder.listed = manifest.shard(folder.listed_as)
            folder.length = folder.listed.length
    _each(lambda folder: _read_spec(folder, manifest), folders)
    common = _form(manifest.spec, manifest.refs) if manifest else _common_form(folders)
    report.spec = dict(common.items)
    _each(lambda folder: _measure(folder, common), folders)
    if not report.damage:
        _each(lambda folder: _compare_with_manifest(folder, root, manifest), folders)
    if not manifest and not report.damage and not any(folder.faults for folder in folders):
        report.notes.append(
            "There is no manifest, so a lost shard or a column of another version would not show. "
            "'granular index' writes one."
        )
    _note_limits(folders, report)
    return folders


def _each(work: Callable[[AuditedFolder], None], folders: list[AuditedFolder]) -> None:
    there = [folder for folder in folders if not folder.lost]
    storage_of(folders[0].path).map(work, there)


def _bag_names(folder: AnyPath) -> list[str]:
    names = sorted(path.name for path in storage_of(folder).list_folder(folder))
    return [name[:-4] for name in names if name.endswith(".bag") and not name.startswith(".")]


def _file_named_in(error: Exception, root: DatasetRoot, number: int = 0) -> str:
    """Return the file of a folder that an error names first, or else the folder."""
    folder = str(root.folder(number))
    found = re.search(re.escape(folder) + r"[/\\].*?\.(json|sum|bag(?!\.sum)|idx)", str(error))
    return found[0] if found else folder


def _shards(root: DatasetRoot, manifest: Manifest | None) -> list[AuditedFolder]:
    listed = manifest.entries if manifest else {}
    if not listed and not root.storage.can_list:
        raise FileNotFoundError(
            f"{root.directory} has no {SPEC_FILE} and no sound list of shards, and plain HTTP has "
            "no listings. Check the URL, or run 'granular index' where the files are."
        )
    present = root.shard_numbers(listed)
    folders = {number: AuditedFolder(number, root.folder(number), number) for number in present}
    for number in {*missing_shards(present, manifest), *listed}.difference(present):
        path = root.folder(number)
        reason = f"{path} is missing."
        if number not in listed:
            reason += " Later indices do not count its datapoints."
        folders[number] = AuditedFolder(number, path, number, lost=Fault(str(path), reason))
    return [folders[number] for number in sorted(folders)]


def _read_spec(folder: AuditedFolder, manifest: Manifest | None) -> None:
    path = folder.path / SPEC_FILE
    folder.locked = is_file(folder.path / FOLDER_LOCK)
    try:
        folder.spec = read_spec(folder.path) or {}
        if manifest and folder.listed and folder.spec:
            found, folder.spec, folder.refs = folder.spec, manifest.spec, manifest.refs
            return require_listed_spec(folder.path, found, manifest)
    except CorruptBagError as error:
        folder.blame(path, str(error))
        return
    if folder.spec:
        folder.refs = has_refs(folder.path, folder.spec)
    elif manifest and manifest.unfinished and not folder.listed and not _bag_names(folder.path):
        folder.locked = True
    elif not folder.locked:  # Otherwise its writer has only just begun.
        folder.blame(path, f"{path} is missing.")


def _form(spec: Spec, refs: bool) -> _Form:
    return _Form(tuple(spec.items() if refs else sorted(spec.items())), refs)


def _common_form(folders: list[AuditedFolder]) -> _Form:
    """Choose the spec and layout that most shards have."""
    votes = collections.Counter(_form(each.spec, each.refs) for each in folders if each.spec)
    if len(votes) < 2:
        return next(iter(votes), _Form((), False))
    names = {name for folder in folders[:8] for name in _bag_names(folder.path)}

    def merit(form: _Form) -> tuple[int, int, bool]:
        usable = sum(key in names and not missing_codec(key, t) for key, t in form.items)
        return votes[form], usable, form.refs

    return max(votes, key=merit)


def _measure(folder: AuditedFolder, common: _Form) -> None:
    """Find what is left of each bag, and how many datapoints the folder should have."""
    spec_path = folder.path / SPEC_FILE
    if not common.items or (folder.locked and not folder.spec and not folder.faults):
        return
    try:
        if folder.spec and _form(folder.spec, folder.refs) != common:
            require_same_spec(folder.spec, dict(common.items), str(spec_path), "the other shards")
            raise ValueError(
                f"{folder.path} has another layout than the other shards, or lacks {REFS}.bag."
            )
    except ValueError as error:
        folder.lost = Fault(str(spec_path), str(error))
    folder.spec, folder.refs = dict(common.items), common.refs
    try:
        files = bag_files(folder.path, folder.spec, folder.refs)
    except ValueError as error:
        folder.lost = Fault(str(spec_path), str(error))
        return
    # A writer commits references last. If we measure them first, their records are all there.
    folder.bags = bags = {name: audit(files[name]) for name in reversed(files)}
    folder.locked |= is_file(folder.path / FOLDER_LOCK)
    leaders = [bags[name] for name in folder.leaders]
    counts = [max(bag.records, bag.promised or 0) for bag in leaders if bag.bag or bag.promised]
    # Under a writer, some keys may be ahead. Otherwise the short ones have lost records.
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
    # Some file systems list a name in another normal form than it was given in.
    known = {unicodedata.normalize("NFC", name) for name in files}
    for name in _bag_names(folder.path):
        if unicodedata.normalize("NFC", name) not in known:
            folder.blame(spec_path, f"{spec_path} has no key for the file {name}.bag beside it.")


def _compare_with_manifest(
    folder: AuditedFolder, root: DatasetRoot, manifest: Manifest | None
) -> None:
    """Note what a reader would refuse. A bag of another version spoils the whole folder."""
    number = folder.listed_as
    for name, bag in folder.listed.bags.items() if folder.listed and folder.bags else ():
        found = folder.bags[name]
        try:
            if bag.digest and found.promised is not None and not found.fault:
                bag.open().close()
        except (CorruptBagError, StoreError) as error:
            folder.lost = Fault(str(bag.files.data), str(error))
            return
    try:
        if folder.bags and not folder.faults:
            with warnings.catch_warnings(action="ignore"):  # Uneven keys are reported anyway.
                measure_shard(root, number, manifest, True)
    except (CorruptBagError, FileNotFoundError, StoreError) as error:
        folder.blame(_file_named_in(error, root, number), str(error))


def _note_limits(folders: list[AuditedFolder], report: Report) -> None:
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
