"""Print the mean, deviation and quantiles of some keys, and store them in the dataset's attributes.

There is a line for each feature of an array, and for each channel of an image or a sound.

example:
  granular stats data/train action state
"""

import argparse
import json

from granular import tools
from granular_cli import terminal

_FACTS = ["count", "mean", "std", "min", "max"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder or URL")
    parser.add_argument("keys", metavar="KEY", nargs="+", help="a key that holds numbers")
    parser.add_argument("--no-store", action="store_true", help="leave the dataset as it is")
    parser.add_argument("--overwrite", action="store_true", help="replace other stored statistics")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    with terminal.progress("Reading", "rows") as progress:
        found = tools.stats(
            args.dataset,
            args.keys,
            store=not args.no_store,
            overwrite=args.overwrite,
            progress=progress,
        )
    if args.json:
        terminal.say(json.dumps(found))
        return
    lines = [["key", *_FACTS, *(f"q{level}" for level in found[args.keys[0]]["quantiles"])]]
    for key, stats in found.items():
        columns = [*(stats[name] for name in _FACTS), *stats["quantiles"].values()]
        pooled = not isinstance(stats["count"], list)
        for at, (count, *rest) in enumerate([columns] if pooled else zip(*columns, strict=True)):
            cells = ("" if number is None else f"{number:.6g}" for number in rest)
            lines.append([key if pooled else f"{key}[{at}]", f"{count:,}", *cells])
    terminal.table(lines)
