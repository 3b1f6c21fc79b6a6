"""Show, search and sort a dataset on a page in your browser, until Ctrl-C.

The page is served to this machine only, at an address that holds a secret.

example:
  granular view data/train --open
  granular view data/train --port 8000
"""

import argparse
import contextlib
import time

from granular import tools
from granular_cli.terminal import say, show_warnings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder or URL")
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--open", action="store_true", help="open the page in your browser")
    parser.add_argument(
        "--no-strict",
        dest="strict",
        action="store_false",
        help="show what is left of a dataset that lacks a shard or has a file cut short",
    )


def run(args: argparse.Namespace) -> None:
    """Serve the page. Being interrupted is the usual way to end, so it is no failure."""
    try:
        viewer = tools.view(args.dataset, port=args.port, strict=args.strict)
    except (OSError, ValueError) as error:
        if "strict=False" in str(error):  # The remedy is spelled for Python.
            error.args = (str(error).replace("strict=False", "--no-strict"),)
        raise
    with viewer, contextlib.suppress(KeyboardInterrupt):
        show_warnings()
        say(f"Viewing at {viewer.url} (Ctrl-C stops)")
        if args.open:
            import webbrowser

            webbrowser.open(viewer.one_time_url())
        while True:
            time.sleep(3600)
