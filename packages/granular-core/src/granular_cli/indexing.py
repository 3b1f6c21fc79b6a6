"""Write the list of a sharded dataset's shards.

The list makes opening quick, shows when a shard is lost, and lets a plain web server serve the
dataset. Run this when several writers have finished, or on a dataset from upstream Granular.

example:
  granular index data/train
"""

import argparse

from granular import tools
from granular_cli.terminal import count, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("dataset", metavar="DATASET", help="a folder or URL")


def run(args: argparse.Namespace) -> None:
    """Write the list."""
    say(f"Listed {count(tools.index(args.dataset), 'shard')}.")
