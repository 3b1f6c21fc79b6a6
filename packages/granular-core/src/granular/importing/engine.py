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
from granular.importing import leftovers, naming
from granular.importing.discovery import Source, find_source, fingerprint, modification_stamp
from granular.importing.encode import encode_chunk
from granular.importing.importer import Chunk, Importer, Skipped
from granular.importing.plan import ImportOptions, Plan, split_dtype
from granular.importing.splits import chunks_with_splits
from granular.importing.survey import Survey, survey_chunk
from granular.importing.workers import Task, Workers

SHARD_BYTES = 1 << 30

Progress = Callable[[int, int | None], None]


@dataclass(frozen=True)
class Imported:
    """What an import found and did.

    Attributes:
        format: The importer's name.
        spec: The type of each key, in the order of the source's columns.
        length: The number of datapoints in the source.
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
    source: AnyPath | Sequence[AnyPath],
    dataset: AnyPath,
    *,
    format: str | None = None,
    types: Mapping[str, str] | None = None,
    keys: Sequence[str] | None = None,
    missing: Sequence[str] = (),
    decimal_comma: bool = False,
    skip_broken: bool = False,
    skip_unused: bool = False,
    shardlen: int | None = None,
    shardsize: int | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    planned: Callable[[Imported], None] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Imported:
    """Make a sharded dataset of files. After a kill, the same call goes on where it stopped.

    Args:
        source: A file or folder, or a list of them.
        dataset: A folder that is new, empty, or from this same import.
        format: An importer's name, if the files' names do not show it.
        types: Types to use instead of the inferred ones, by column or key. A `?` is added where
            values are missing.
        keys: The columns or keys to import. By default all.
        missing: Texts that stand for a missing value, such as `"NA"`.
        decimal_comma: Read the text `1,5` as a number, and `1.5` as text.
        skip_broken: Leave out, and count, each row of text that cannot be read and each datapoint
            whose media does not decode. Otherwise the first one stops the import.
        skip_unused: Leave out, and count, the files of a folder that may hold data but that the
            importer does not take. Otherwise they stop the import.
        shardlen: The number of datapoints that fills a shard.
        shardsize: The number of bytes that fills a shard. With neither, 1 GiB does.
        workers: The number of processes. By default one for each core, once the work proves long.
        dry_run: Find the spec, and write nothing.
        planned: Called with the findings, before anything is written.
        progress: Called with the rows done, and their total once the first pass has found it.
        options: The importer's own, such as `encoding`.
    """
    paths = [as_path(s) for s in (source if isinstance(source, list | tuple) else [source])]
    dataset = as_path(dataset)
    keys, missing = None if keys is None else _words(keys), _words(missing)
    asked = ImportOptions(keys, dict(types or {}), missing, bool(decimal_comma), bool(skip_broken))
    if shardlen is None and shardsize is None:
        shardsize = SHARD_BYTES
    shardlen, shardsize = _count("shardlen", shardlen, 1), _count("shardsize", shardsize, 1)
    shards: dict[str, Any] = {"shardlen": shardlen, "shardsize": shardsize}
    workers = _count("workers", workers, 0)
    if not paths or keys == ():
        raise ValueError(f"There is nothing to import: {'keys' if paths else 'source'} is empty.")
    for key, type_name in asked.types.items():
        if not isinstance(type_name, str):
            raise TypeError(f"types[{key!r}] must be a name such as 'float', not {type_name!r}.")
    _require_codecs(split_dtype(type_name)[0] for type_name in asked.types.values())

    found = find_source(paths, format, dataset, bool(skip_unused))
    options = _format_options(found.importer, options)
    split = functools.partial(chunks_with_splits, found.importer, found.files, options)
    stamp = modification_stamp(found.files)
    request = _request(found, asked, options, shards)
    journal = ImportJournal(dataset, request)
    earlier = None if dry_run else journal.read()
    with contextlib.closing(Workers(workers)) as pool:
        if earlier:
            plan = Plan.from_journal(earlier.plan, dataset)
        else:
            plan = _first_pass(split(), found, asked, pool, progress)
        spec = {column.key: column.type for column in plan.columns}
        renamed = {
            c.key: naming.spelling(c.name) for c in plan.columns if c.key != naming.spelling(c.name)
        }
        report = plan.notes, plan.skipped, plan.skipped_count
        result = Imported(found.importer.name, spec, plan.length, 0, renamed, *report)
        _require_codecs(spec.values())
        if planned:
            planned(result)
        if dry_run:
            return result
        if earlier and earlier.finished:
            _require_length(dataset, len(open_dataset(dataset, None)), plan.length)
            return result
        summary = replace(plan, counts=[], attrs={}).to_journal()
        stored = plan.to_journal()
        with journal.writing(spec, plan.length, stored, summary=summary, **shards) as writer:
            writer.attrs |= plan.attrs
            done = len(writer)
            for _, columns in pool.map(_second_pass(split(), plan, asked, done)):
                writer.extend_encoded(columns)
                if progress:
                    progress(len(writer), plan.length)
            _require_length(dataset, len(writer), plan.length)
            touched = modification_stamp(found.files) != stamp
            if touched and fingerprint(found.files) != request["source"]:
                raise ValueError(
                    f"The source changed while it was read. Delete {dataset}, and import it again."
                )
    return replace(result, written=plan.length - done)


def _first_pass(
    stream: Iterable[Chunk | Skipped],
    source: Source,
    options: ImportOptions,
    pool: Workers,
    progress: Progress | None,
) -> Plan:
    """Survey every chunk, and return the plan."""
    survey, work = Survey(options), functools.partial(survey_chunk, options=options)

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
    if not plan.columns:
        first, *rest = source.files
        more = f" and {len(rest):,} more" if rest else ""
        why = "".join(f" Skipped {what}: {reason}." for what, reason in plan.skipped[-3:])
        raise ValueError(f"Found no data in {first.path}{more}.{why}")
    has_media = any(TypeName(c.type).media or c.type.startswith("bytes") for c in plan.columns)
    if options.keys is None and not has_media:
        leftovers.refuse_unused_data(source.media, source.importer.name)
    return plan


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
    source: Source, asked: ImportOptions, options: Mapping[str, Any], shards: Mapping[str, Any]
) -> Any:
    """Describe this import as the journal stores it. Only an equal request may continue it."""
    request = {
        **asked._asdict(),
        "keys": asked.keys and sorted(set(asked.keys)),
        "missing": sorted(asked.missing),
        "format": source.importer.name,
        "source": fingerprint(source.files),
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
