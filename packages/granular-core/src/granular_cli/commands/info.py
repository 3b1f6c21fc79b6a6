"""Print a dataset's length and shards, and each key's type, size and spread of lengths.

This is quick on a huge dataset: the lengths of a large key come from a sample, and are marked.

example:
  granular info data/train
  granular info s3://bucket/train --json
"""

import argparse
import json
from typing import Any

from granular import tools
from granular.utils import size_text
from granular_cli import terminal
from granular_cli.terminal import count, say

_POINTS = ["min", "median", "p95", "max"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder or URL")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    with terminal.progress("Measuring", "keys") as progress:
        found = tools.info(args.dataset, progress=progress)
    if args.json:
        say(json.dumps(found))
        return
    shards = f"in {count(found['shards'], 'shard')}" if found["sharded"] else "not sharded"
    say(f"{count(found['length'], 'datapoint')}, {size_text(found['bytes'])}, {shards}")
    if found["unfinished"]:
        say(found["unfinished"])
    say()
    header = ["key", "type", "size", "length in", *_POINTS, ""]
    terminal.table([header, *(_row(key, facts) for key, facts in found["keys"].items())])


def _row(key: str, facts: dict[str, Any]) -> list[str]:
    lengths, notes = facts["lengths"], []
    spread = [lengths["unit"], *(f"{lengths[p]:,}" for p in _POINTS)] if lengths else [""] * 5
    if facts["missing"] is not None:
        notes.append(f"{facts['missing']:,} missing")
    if facts["sample"] is not None:
        notes.append(f"from a sample of {facts['sample']:,}")
    if not facts["installed"]:
        notes.append("codec not installed")
    return [key, facts["type"], size_text(facts["bytes"]), *spread, ", ".join(notes)]
