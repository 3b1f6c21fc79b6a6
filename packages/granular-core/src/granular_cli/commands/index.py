"""Write a dataset's manifest from its files as they are.

The manifest makes opening quick, shows when a file is lost or stale, and lets a plain web server
serve shards. Run this on a dataset from upstream Granular, or after you changed files on purpose.

example:
  granular index data/train
"""

import argparse

from granular import tools
from granular_cli.terminal import count, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder or URL")


def run(args: argparse.Namespace) -> None:
    say(f"Listed {count(tools.index(args.dataset), 'shard')}.")
