"""Make a dataset of files, and print its spec.

Types are inferred from all rows, so that no value changes. A type that ends in ? has missing
values. If the import is interrupted, run the same command again to go on.

example:
  granular import reviews.csv data/reviews
  granular import part-*.jsonl.gz data/web --keys text,url --type text=utf8+zstd --shard-size 500M
  granular import export.csv data/sales --encoding cp1252 --decimal-comma --missing NA --dry-run
"""

import argparse
import contextlib
import csv
import re
from typing import Any

from granular import tools
from granular.importing import installed_importers
from granular_cli import terminal
from granular_cli.terminal import count, say

_SHOWN = 10  # How many of the skipped things are printed.
_FORMAT_OPTION = "format option "  # Keeps an importer's options apart from ours in the namespace.


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500M or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _pair(text: str) -> tuple[str, str]:
    key, equals, type_name = text.rpartition("=")
    if not (equals and type_name):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=TYPE, such as id=utf8")
    return key, type_name


def _keys(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True), [])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments, and those of every installed importer."""
    importers = installed_importers().usable
    add = parser.add_argument
    add("source", metavar="SRC", nargs="+", help="files or folders, or their URLs")
    add("dataset", metavar="DST", help="a new folder, or its URL")
    add("--format", metavar="NAME", help=f"{', '.join(importers)} (default: by the files' names)")
    add("--type", metavar="KEY=TYPE", type=_pair, action="append", help="override a key's type")
    add("--keys", metavar="KEY,...", type=_keys, action="extend", help="import only these")
    add("--missing", metavar="TEXT", action="append", help="text that marks a missing value")
    add("--decimal-comma", action="store_true", help="read 1,5 as a number")
    add("--skip-broken", action="store_true", help="leave out broken rows and media")
    add("--skip-unused", action="store_true", help="leave out files that the format does not take")
    add("--media-root", metavar="DIR", help="the folder of the media files that rows name")
    add("--append", action="store_true", help="add new files to the finished import in DST")
    add("--shard-len", metavar="N", type=int, help="the datapoints that fill a shard")
    add("--shard-size", metavar="SIZE", type=_size, help="the bytes that do (default: 1GiB)")
    add("--workers", metavar="N", type=int, help="processes (default: one for each core)")
    add("--dry-run", action="store_true", help="print the spec, and write nothing")
    group = parser.add_argument_group("options of some formats")
    options = {option.name: option for each in importers.values() for option in each.options}
    for name, option in options.items():
        users = [n for n, each in importers.items() if any(o.name == name for o in each.options)]
        how: dict[str, Any] = {"metavar": name.split("_")[-1].upper()}
        if option.parse is bool:
            how = {"action": "store_true", "default": None}
        else:
            how |= {"action": "append"} if option.parse is list else {"type": option.parse}
        text = f"{', '.join(users)}: {option.help}".replace("%", "%%")
        with contextlib.suppress(argparse.ArgumentError):  # A plugin cannot take one of ours.
            group.add_argument(
                f"--{name.replace('_', '-')}", dest=_FORMAT_OPTION + name, help=text, **how
            )


def _report(found: "tools.Imported") -> None:
    say(f"Found {count(found.length, 'datapoint')} in {found.format} format, with this spec:")
    origins = {key: f"from {name!r}" for key, name in found.renamed.items()}
    terminal.table([[f"  {key}", kind, origins.get(key, "")] for key, kind in found.spec.items()])
    if found.renamed:
        say(found.RENAMING_RULE)
    for note in found.notes:
        say(note)
    for what, reason in found.skipped[:_SHOWN]:
        say(f"Skipped {what}: {reason}.")
    if found.skipped_count > _SHOWN:
        say(f"Skipped {found.skipped_count - _SHOWN:,} more.")


def run(args: argparse.Namespace) -> None:
    """Import, and say what was found and done."""
    options = {
        name.removeprefix(_FORMAT_OPTION): value
        for name, value in vars(args).items()
        if name.startswith(_FORMAT_OPTION) and value is not None
    }
    with contextlib.ExitStack() as bars:
        draw = bars.enter_context(terminal.progress("Reading", "rows"))

        def planned(found: "tools.Imported") -> None:
            nonlocal draw
            bars.close()
            _report(found)
            draw = bars.enter_context(terminal.progress("Writing", "rows"))

        done = tools.import_data(
            args.source,
            args.dataset,
            format=args.format,
            types=dict(args.type or ()),
            keys=args.keys,
            missing=args.missing or (),
            decimal_comma=args.decimal_comma,
            skip_broken=args.skip_broken,
            skip_unused=args.skip_unused,
            media_root=args.media_root,
            append=args.append,
            shardlen=args.shard_len,
            shardsize=args.shard_size,
            workers=args.workers,
            dry_run=args.dry_run,
            planned=planned,
            progress=lambda rows, total: draw(rows, total) if draw else None,
            **options,
        )
    dataset = terminal.without_secrets(args.dataset)
    if args.dry_run:
        say("Wrote nothing.")
    elif (done.length or args.append) and not done.written:
        say(f"{dataset} already has them all.")
    else:
        before = done.length - done.written
        rest = f", after the {before:,} from an earlier run" if before else ""
        say(f"Wrote {count(done.written, 'datapoint')} to {dataset}{rest}.")
