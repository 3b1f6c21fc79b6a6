"""Write a dataset as one JSON Lines or Parquet file.

The file gets its name only once it is whole. Images, audio and video keep their bytes.

example:
  granular export data/train train.parquet
  granular export data/train labels.jsonl.gz --keys label caption
  granular export data/train - | jq .label
"""

import argparse
import sys

from granular import tools
from granular_cli import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder or URL")
    parser.add_argument(
        "file", metavar="FILE", help="a .jsonl, .jsonl.gz or .parquet file or URL; - is stdout"
    )
    parser.add_argument("--format", choices=["jsonl", "parquet"], help="if FILE does not tell")
    parser.add_argument("--keys", nargs="+", metavar="KEY", help="write only these, in this order")
    parser.add_argument(
        "--raw", nargs="+", metavar="KEY", default=(), help="write these as their stored bytes"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> None:
    piped = args.file == "-"
    on_screen = piped and sys.stdout.isatty()
    if on_screen and args.format == "parquet":
        raise ValueError("Parquet is not text. Name a file, or redirect the output.")
    with terminal.progress("Exporting", "rows") as progress:
        rows = tools.export(
            args.dataset,
            sys.stdout.buffer if piped else args.file,
            format=args.format or ("jsonl" if piped else None),
            keys=args.keys,
            raw=args.raw,
            overwrite=args.overwrite,
            progress=None if on_screen else progress,
        )
    if not piped:
        terminal.say(
            f"Wrote {terminal.count(rows, 'row')} to {terminal.without_secrets(args.file)}."
        )
