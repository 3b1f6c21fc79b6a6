"""Import in two passes: survey every row to find the spec, and then write."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import granular
from bagfile.columns import AnyPath, as_path
from granular.arguments import whole
from granular.codecs import encoders, find_encoder
from granular.datasets.format.spec import item_type
from granular.importing import columns, finding, journal, names, output
from granular.importing.cells import Spelling
from granular.importing.columns import Wishes
from granular.importing.importer import Chunk, Importer, Skipped
from granular.importing.plan import Plan, decide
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
    """

    format: str
    spec: dict[str, str]
    length: int
    written: int
    renamed: dict[str, str]
    notes: list[str]
    skipped: list[Skipped]
    skipped_count: int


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
        skip_broken: Leave out, and count, each datapoint with an image, sound or video that does
            not decode. Otherwise the first one stops the import, before anything is written.
        shardlen: The number of datapoints that fills a shard.
        shardsize: The number of bytes that fills a shard. With neither, 1 GiB does.
        workers: The number of processes. By default one for each core, once the work proves long.
        dry_run: Find the spec, and write nothing.
        planned: Called with the findings, before anything is written.
        progress: Called with the rows done, and their total once the first pass has found it.
        options: The importer's own, such as `encoding`.
    """
    sources = [as_path(s) for s in (source if isinstance(source, list | tuple) else [source])]
    dataset = as_path(dataset)
    spelling = Spelling(_words(missing), "," if decimal_comma else ".")
    wishes = Wishes(
        None if keys is None else _words(keys), dict(types or {}), spelling, skip_broken
    )
    if shardlen is None and shardsize is None:
        shardsize = SHARD_BYTES
    shards: dict[str, Any] = {
        "shardlen": _count("shardlen", shardlen, 1),
        "shardsize": _count("shardsize", shardsize, 1),
    }
    workers = _count("workers", workers, 0)
    if not sources or wishes.keys == ():
        raise ValueError(f"There is nothing to import: {'keys' if sources else 'source'} is empty.")
    for key, type_name in wishes.types.items():
        if not isinstance(type_name, str):
            raise TypeError(f"types[{key!r}] must be a name such as 'float', not {type_name!r}.")
    _require_codecs(columns.split_dtype(type_name)[0] for type_name in wishes.types.values())
    found = finding.find(sources, format, dataset)
    options = _check_options(found.importer, options)
    split = functools.partial(found.importer.split, found.files, **options)
    stamp = finding.stamp(found.files)
    request = {
        "format": found.importer.name,
        "source": finding.fingerprint(found.files),
        "options": options,
        "types": wishes.types,
        "keys": wishes.keys and sorted(set(wishes.keys)),
        "missing": sorted(spelling.missing),
        "decimal_comma": bool(decimal_comma),
        "skip_broken": bool(skip_broken),
        **shards,
    }
    request = json.loads(json.dumps(request, default=_plain, sort_keys=True))
    before = None if dry_run else journal.recall(dataset, request)
    with contextlib.closing(Workers(workers)) as pool:
        plan = before.plan if before else _survey(split(), found, wishes, pool, progress)
        result = _describe(found.importer, plan)
        _require_codecs(result.spec.values())
        if planned:
            planned(result)
        if dry_run:
            return result
        if before and before.finished:
            _require_length(dataset, len(granular.open(dataset, None)), plan.length)
            return result
        output.allow_open_files(len(plan.columns))
        with output.locked(dataset):
            if not journal.recall(dataset, request):  # Another import may have begun meanwhile.
                journal.write(dataset, request, plan, finished=False)
            with output.RecordWriter(dataset, result.spec, None, append=True, **shards) as writer:
                done = len(writer)
                for _, (records, sizes) in pool.map(_tasks(split(), plan, spelling, done)):
                    writer.add_all(zip(*records, strict=True), sizes)
                    if progress:
                        progress(len(writer), plan.length)
                _require_length(dataset, len(writer), plan.length)
                if finding.stamp(found.files) != stamp and (
                    finding.fingerprint(found.files) != request["source"]
                ):
                    raise ValueError(
                        f"The source changed while it was read. Delete {dataset}, and import it "
                        "again."
                    )
            journal.write(dataset, request, plan, finished=True)
    return replace(result, written=plan.length - done)


def _words(words: Iterable[str]) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else tuple(words)


def _count(name: str, value: Any, least: int) -> int | None:
    return None if value is None else whole(name, value, least)


def _plain(value: Any) -> Any:
    """Spell an option's value so that it is the same in the next run."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _require_codecs(types: Iterable[str]) -> None:
    for type_name in set(types):
        find_encoder(item_type(type_name), encoders)


def _check_options(importer: Importer, options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    known = [option.name for option in importer.options]
    for name in given:
        if name not in known:
            raise ValueError(
                f"The format {importer.name} has no option {name!r}. "
                + (f"Its options are: {', '.join(known)}." if known else "It has no options.")
            )
    return given


def _survey(
    stream: Iterable[Chunk | Skipped],
    found: finding.Found,
    wishes: Wishes,
    pool: Workers,
    progress: Progress | None,
) -> Plan:
    plan, survey = Plan(), functools.partial(columns.survey, wishes=wishes)
    for skipped in found.others:
        plan.skip(skipped)

    def tasks() -> Iterator[Task]:
        for item in stream:
            if isinstance(item, Skipped):
                plan.skip(item)
            elif isinstance(item, Chunk):
                yield item, survey
            else:
                raise TypeError(
                    f"The importer {found.importer.name} yields {item!r:.60}, no Chunk."
                )

    def surveys() -> Iterator[tuple[Chunk, columns.Survey]]:
        rows = 0
        for chunk, result in pool.map(tasks()):
            rows += result.length
            if progress:
                progress(rows, None)
            yield chunk, result

    decide(plan, surveys(), wishes)
    if not plan.columns:
        more = f" and {len(found.files) - 1:,} more" * (len(found.files) > 1)
        why = "".join(f" Skipped {what}: {reason}." for what, reason in plan.skipped[-3:])
        raise ValueError(f"Found no data in {found.files[0].path}{more}.{why}")
    return plan


def _describe(importer: Importer, plan: Plan) -> Imported:
    spec = {column.key: column.type for column in plan.columns}
    renamed = {c.key: names.text(c.name) for c in plan.columns if c.key != c.name}
    return Imported(
        importer.name, spec, plan.length, 0, renamed, plan.notes, plan.skipped, plan.skipped_count
    )


def _tasks(
    stream: Iterable[Chunk | Skipped], plan: Plan, spelling: Spelling, done: int
) -> Iterator[Task]:
    """Yield the chunks that have rows past the first `done`."""
    ordered = sorted(plan.columns, key=lambda column: column.key)
    encode = functools.partial(columns.encode, plan=ordered, spelling=spelling)
    counts = iter(plan.counts)
    for number, chunk in enumerate(item for item in stream if isinstance(item, Chunk)):
        if (length := next(counts, None)) is None:
            raise ValueError(f"{chunk.origin} has grown. Delete the dataset, and start again.")
        if done < length:
            broken = plan.broken.get(str(number), [])
            yield chunk, functools.partial(encode, length=length, skip=done, broken=broken)
        done = max(done - length, 0)


def _require_length(dataset: AnyPath, found: int, wanted: int) -> None:
    if found != wanted:
        raise ValueError(
            f"{dataset} has {found:,} datapoints, but its import has {wanted:,}: one of them was "
            "changed. Name a new folder, or delete this one."
        )
