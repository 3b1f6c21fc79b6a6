"""List the types and import formats, their packages, and whether their libraries are installed.

example:
  granular codecs
"""

import argparse
import json

from granular import tools
from granular_cli import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    found = tools.codecs()
    if args.json:
        terminal.say(json.dumps(found))
        return
    rows = []
    for heading, items in ("type", found["types"]), ("import format", found["importers"]):
        rows += [["", "", ""], [heading, "package", "installed"]]
        for item in items:
            status = "yes" if item["installed"] else f"no: {item['problem']}"
            rows.append([item["name"], item["package"], status])
    terminal.table(rows[1:])
