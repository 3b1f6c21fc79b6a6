"""Import in two passes: survey every row to find the spec, and then write."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bagfile import as_path
from bagfile.storage import AnyPath
from granular.codecs import TypeName, encoders, find_encoder
from granular.datasets import ImportJournal
from granular.datasets import open as open_dataset
from granular.importing import leftovers, memory, naming
from granular.importing.appending import Addition, Entry, find_addition
from granular.importing.discovery import Source, find_source, fingerprint, modification_stamp
from granular.importing.encode import encode_chunk
from granular.importing.fitting import fit_plan
from granular.importing.importer import Chunk, Importer, Skipped
from granular.importing.named_files import media_types, reading_named_files
from granular.importing.plan import CUTS, ImportOptions, Plan, split_dtype
from granular.importing.splits import chunks_with_splits
from granular.importing.survey import Earlier, Survey, survey_chunk
from granular.importing.workers import Task, Workers

SHARD_BYTES = 1 << 30

Progress = Callable[[int, int | None], None]


@dataclass(frozen=True)
class Imported:
    """What an import found and did.

    Attributes:
        format: The importer's name.
        spec: The type of each key, in the order of the source's columns.
        length: The number of datapoints in the source or, with `append`, in its new files.
        written: How many of them this call wrote. The rest were there already.
        renamed: For each key that is not its column's name, that name.
        notes: What to check, such as why a column of numbers stayed text.
        skipped: The first 100 things that were left out, each with the reason.
        skipped_count: How many were left out.
        RENAMING_RULE: How names become keys, in words for the user.
    """

    format: str
    spec: dict[str, str]
    length: int
    written: int
    renamed: dict[str, str]
    notes: list[str]
    skipped: list[Skipped]
    skipped_count: int

    RENAMING_RULE: ClassVar[str] = naming.RULE


def import_data(
    source: Any,
    dataset: AnyPath,
    *,
    format: str | None = None,
    types: Mapping[str, str] | None = None,
    keys: Sequence[str] | None = None,
    missing: Sequence[str] = (),
    decimal_comma: bool = False,
    skip_broken: bool = False,
    skip_unused: bool = False,
    media_root: AnyPath | None = None,
    append: bool = False,
    shardlen: int | None = None,
    shardsize: int | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    planned: Callable[[Imported], None] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Imported:
    """Make a sharded dataset from files or from data in memory, and return a summary.

    The format and the types are detected automatically. If the call is interrupted, the same call
    continues where it stopped.

    Args:
        source: A file or folder, or a list of them. It may also be data in memory: a DataFrame, an
            Arrow table or stream, a Hugging Face dataset, a dict of columns, or an iterable of
            dicts.
        dataset: The destination. It must be new or empty, or hold an earlier run of this import.
        format: The name of the format, if the files' names do not show it.
        types: Types to use in place of the inferred ones, by column or key. A `?` is added where
            values are missing. If you give a column of file names a media type, such as `"audio"`,
            the files themselves are stored.
        keys: The columns or keys to import. By default all are imported.
        missing: Strings that stand for a missing value, such as `"NA"`.
        decimal_comma: Whether to read the text `1,5` as a number, and `1.5` as text.
        skip_broken: Whether to leave out, and count, rows that cannot be read and datapoints whose
            media does not decode. Otherwise the first of them stops the import.
        skip_unused: Whether to leave out, and count, files that may hold data but that the format
            does not use. Otherwise they stop the import.
        media_root: Another folder in which to look for the media files that rows name.
        append: Whether to add the files that a finished import in `dataset` does not hold yet.
        shardlen: Start a new shard after this many datapoints.
        shardsize: Start a new shard after this many bytes. Without this or `shardlen`, it is 1 GiB.
        workers: The number of threads or processes. The default is one for each core.
        dry_run: Whether to only find the spec, and write nothing.
        planned: Called with the summary after the first pass, before anything is written.
        progress: Called with the number of rows done and, after the first pass, the total.
        options: The options of the format, such as `encoding`.
    """
    is_data, source = memory.in_memory(source)
    paths, dataset = [] if is_data else list(map(as_path, source)), as_path(dataset)
    keys, missing = None if keys is None else _words(keys), _words(missing)
    asked = ImportOptions(keys, dict(types or {}), missing, bool(decimal_comma), bool(skip_broken))
    shards = {
        "shardlen": _count("shardlen", shardlen, 1),
        "shardsize": _count("shardsize", shardsize, 1),
    }
    workers = _count("workers", workers, 0)
    if not (paths or is_data) or keys == ():
        empty = "keys" if keys == () else "source"
        raise ValueError(f"There is nothing to import: {empty} is empty.")
    if is_data and format:
        raise ValueError(f"Data in memory has no format. Leave out format={format!r}.")
    for key, type_name in asked.types.items():
        if not isinstance(type_name, str):
            raise TypeError(f"types[{key!r}] must be a name such as 'float', not {type_name!r}.")
    _require_codecs(split_dtype(type_name)[0] for type_name in asked.types.values())
    history = ImportJournal(dataset, {}).history() if append else None
    if history:  # How the first files were read holds for the new ones too.
        before = history.request
        asked = asked._replace(
            keys=keys or before.get("keys"),
            types=before.get("types", {}) | dict(asked.types),
            missing=missing or before.get("missing", ()),
            decimal_comma=asked.decimal_comma or before.get("decimal_comma", False),
        )
        shards = shards if any(shards.values()) else {name: before.get(name) for name in shards}
    if not any(shards.values()):
        shards["shardsize"] = SHARD_BYTES

    with contextlib.ExitStack() as stack:
        if is_data:
            found = stack.enter_context(memory.spooled(source))
            if media_root is None and media_types(asked.types):
                media_root = "."
        else:
            names_media = bool(media_types(asked.types))
            found = find_source(paths, format, dataset, bool(skip_unused), names_media)
        options = _format_options(found.importer, options)
        pool = stack.enter_context(contextlib.closing(Workers(workers)))
        job = _Job(dataset, asked, options, media_root, shards, pool, dry_run, planned, progress)
        stamp, (whole, contents) = modification_stamp(found.files), fingerprint(found.files)
        entries = list(map(Entry.of, found.files, contents))

        def changed() -> bool:
            touched = modification_stamp(found.files) != stamp
            return touched and fingerprint(found.files)[0] != whole

        if not (history and history.finished):
            return job.run(Addition(found, entries, whole), changed)
        before, plan, finished, stopped = history
        known = {column.name: column.key for column in Plan.from_journal(plan, dataset).columns}
        job.earlier = Earlier([*(before["keys"] or ()), *before["types"]], known)
        addition = find_addition(found, entries, finished, stopped, dataset, asked)
        if not (addition.entries or stopped):
            with open_dataset(dataset, None) as reader:
                return Imported(found.importer.name, reader.spec, 0, 0, {}, [], [], 0)
        result = job.run(addition, changed)
        if addition.more and not dry_run:
            addition = find_addition(found, entries, [*finished, stopped], None, dataset, asked)
            rest = job.run(addition, changed)
            length, written = result.length + rest.length, result.written + rest.written
            return replace(rest, length=length, written=written)
        return result


@dataclass
class _Job:
    """The arguments of `import_data`, once they are checked."""

    dataset: AnyPath
    asked: ImportOptions
    options: dict[str, Any]
    media_root: AnyPath | None
    shards: dict[str, Any]
    pool: Workers
    dry_run: bool
    planned: Callable[[Imported], None] | None
    progress: Progress | None
    earlier: Earlier | None = None

    def run(self, addition: Addition, changed: Callable[[], bool]) -> Imported:
        """Import some files, or go on with them. `changed` tells whether they have changed."""
        found, dataset, asked = addition.source, self.dataset, self.asked
        appends = bool(addition.earlier)
        root = None if self.media_root is None else as_path(self.media_root)
        importer = reading_named_files(found.importer, asked, root)
        given = self.options | ({} if root is None else {"media_root": self.media_root})
        takes_root = any(option.name == "media_root" for option in importer.options)
        options = given if takes_root else self.options
        split = functools.partial(
            chunks_with_splits, importer, found.files, options, addition.earlier
        )
        request = _request(importer.name, addition.fingerprint, asked, given, self.shards)
        journal = ImportJournal(dataset, request, appends)
        if earlier := None if self.dry_run else journal.read():
            plan = Plan.from_journal(earlier.plan, dataset)
            if plan.cuts != CUTS and not earlier.finished:
                plan = self._counted_again(plan, split(), found)
        else:
            survey = _first_pass(split(), found, asked, self.pool, self.progress, self.earlier)
            plan = survey.plan
            if appends:
                fit_plan(plan, survey.columns, dataset)
        spec, end = {column.key: column.type for column in plan.columns}, plan.start + plan.length
        renamed = {
            c.key: naming.spelling(c.name) for c in plan.columns if c.key != naming.spelling(c.name)
        }
        report = plan.notes, plan.skipped, plan.skipped_count
        result = Imported(importer.name, spec, plan.length, 0, renamed, *report)
        _require_codecs(spec.values())
        if self.planned:
            self.planned(result)
        if self.dry_run or (appends and not plan.length):
            return result
        if earlier and earlier.finished:
            _require_length(dataset, len(open_dataset(dataset, None)), end)
            return result
        summary = replace(plan, counts=[], attrs={}, cuts=0).to_journal()
        with journal.writing(
            spec,
            end,
            plan.to_journal(),
            summary=summary,
            inputs=addition.entries,
            start=plan.start,
            **self.shards,
        ) as writer:
            writer.attrs = dict(plan.attrs)
            done = len(writer) - plan.start
            for _, columns in self.pool.map(_second_pass(split(), plan, asked, done)):
                writer.extend_encoded(columns)
                if self.progress:
                    self.progress(len(writer) - plan.start, plan.length)
            _require_length(dataset, len(writer), end)
            if changed():
                remedy = f"Delete {dataset}, and import it again"
                if appends:
                    remedy = f"Only the first {plan.start:,} datapoints of {dataset} are sure"
                raise ValueError(f"The source changed while it was read. {remedy}.")
        return replace(result, written=plan.length - done)

    def _counted_again(self, plan: Plan, stream: Iterable[Chunk | Skipped], source: Source) -> Plan:
        """Fit the plan of another release to the chunks of this one."""
        try:
            now = _first_pass(
                stream, source, self.asked, self.pool, self.progress, self.earlier
            ).plan
            if now.length != plan.length:
                raise ValueError(f"It finds {now.length:,} rows, and not {plan.length:,}.")
        except ValueError as error:
            raise ValueError(
                f"Another release began the import in {self.dataset}, and this one reads its "
                f"source otherwise. Delete that folder, and import again. {error}"
            ) from None
        return replace(plan, counts=now.counts, broken=now.broken)


def _first_pass(
    stream: Iterable[Chunk | Skipped],
    source: Source,
    options: ImportOptions,
    pool: Workers,
    progress: Progress | None,
    earlier: Earlier | None,
) -> Survey:
    """Survey every chunk, and finish the plan."""
    survey, work = Survey(options, earlier), functools.partial(survey_chunk, options=options)

    def tasks() -> Iterator[Task]:
        for item in itertools.chain(source.others, stream):
            if isinstance(item, Skipped):
                survey.plan.skip(item)
            elif isinstance(item, Chunk):
                yield item, work
            else:
                name = source.importer.name
                raise TypeError(f"The importer {name} yields {item!r:.60}, no Chunk.")

    for chunk, found in pool.map(tasks()):
        survey.add(chunk, found)
        if progress:
            progress(survey.plan.length, None)
    plan = survey.finish()
    if not plan.columns and (plan.length or not earlier):
        first, *rest = source.files
        more = f" and {len(rest):,} more" if rest else ""
        why = "".join(f" Skipped {what}: {reason}." for what, reason in plan.skipped[-3:])
        raise ValueError(f"Found no data in {first.path}{more}.{why}")
    has_media = any(TypeName(c.type).media or c.type.startswith("bytes") for c in plan.columns)
    if options.keys is None and not has_media:
        leftovers.refuse_unused_data(source.media, source.importer.name)
    return survey


def _second_pass(
    stream: Iterable[Chunk | Skipped], plan: Plan, options: ImportOptions, written: int
) -> Iterator[Task]:
    """Yield the work of encoding each chunk that has rows past the first `written`."""
    encode = functools.partial(encode_chunk, columns=plan.columns, options=options)
    counts, keys = iter(plan.counts), {column.name: column.key for column in plan.columns}
    for number, chunk in enumerate(item for item in stream if isinstance(item, Chunk)):
        if (length := next(counts, None)) is None:
            raise ValueError(f"{chunk.origin} has grown. Delete the dataset, and start again.")
        for name in chunk.class_names.keys() & keys:
            names = list(chunk.class_names[name])
            if plan.attrs.get("class_names", {}).get(keys[name], [])[: len(names)] != names:
                raise ValueError("The classes have changed. Delete the dataset, and start again.")
        if written < length:
            broken = plan.broken.get(str(number), [])
            yield chunk, functools.partial(encode, length=length, broken=broken, written=written)
        written = max(written - length, 0)


def _request(
    format_name: str,
    source: str,
    asked: ImportOptions,
    options: Mapping[str, Any],
    shards: Mapping[str, Any],
) -> Any:
    """Describe this import as the journal stores it. Only an equal request may continue it."""
    request = {
        **asked._asdict(),
        "keys": asked.keys and sorted(set(asked.keys)),
        "missing": sorted(asked.missing),
        "format": format_name,
        "source": source,
        "options": options,
        **shards,
    }
    return json.loads(json.dumps(request, default=_as_json, sort_keys=True))


def _as_json(value: Any) -> Any:
    """Spell an option's value so that it is the same in the next run."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _require_codecs(types: Iterable[str]) -> None:
    for type_name in set(types):
        find_encoder(TypeName(type_name).item, encoders)


def _format_options(importer: Importer, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that were given, once each is seen to be one of the importer's."""
    given = {name: value for name, value in options.items() if value is not None}
    known = [option.name for option in importer.options]
    for name in given:
        if name not in known:
            raise ValueError(
                f"The format {importer.name} has no option {name!r}. "
                + (f"Its options are: {', '.join(known)}." if known else "It has no options.")
            )
    return given


def _words(words: Iterable[str]) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else tuple(words)


def _count(name: str, value: Any, least: int) -> int | None:
    if value is None:
        return None
    if (
        isinstance(value, bool) or not isinstance(value, int | float | np.integer) or value % 1
    ):  # 1e6 passes.
        raise TypeError(f"{name} must be an integer, but it is {value!r}.")
    if (number := int(value)) < least:
        raise ValueError(f"{name} must be at least {least}, but it is {number}.")
    return number


def _require_length(dataset: AnyPath, found: int, wanted: int) -> None:
    if found != wanted:
        raise ValueError(
            f"{dataset} has {found:,} datapoints, but its import has {wanted:,}: one of them was "
            "changed. Name a new folder, or delete this one."
        )
