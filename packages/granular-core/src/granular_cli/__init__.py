"""The `granular` command. It is a package apart, so that `granular --help` imports no NumPy."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from granular_cli import commands, terminal

_DESCRIPTION = """Import, check and look at Granular datasets.

example:
  granular import reviews.csv data/reviews
  granular info data/reviews
  granular show --help
"""


class _UsageError(Exception):
    """The command line makes no sense."""


class _Terminated(KeyboardInterrupt):
    """SIGTERM arrived. It cleans up as Ctrl-C does."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message.rstrip('.')}. See '{self.prog} --help'.")

    def print_help(self, file: Any = None) -> None:
        sys.stdout.write(self.format_help())  # argparse would hide a failed write.


def _parser(prog: str, text: str | None) -> _Parser:
    description, heading, examples = (text or "").partition("example:")
    return _Parser(
        prog=prog,
        description=description,
        epilog=heading + examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def _run(argv: Sequence[str]) -> int:
    if argv[:1] == ["--version"]:
        import granular

        terminal.say(granular.__version__)
        return 0
    if not argv or argv[0] not in commands.COMMANDS:
        parser = _parser("granular", _DESCRIPTION)
        parser.add_argument("--version", action="store_true", help="print the version and exit")
        choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for name, summary in commands.COMMANDS.items():
            choices.add_parser(name, help=summary)
        parser.parse_args(argv)
        parser.error("the command must come first")
    command = commands.load(argv[0])
    parser = _parser(f"granular {argv[0]}", command.__doc__)
    command.add_arguments(parser)
    return command.run(parser.parse_args(argv[1:])) or 0


def _explain(error: BaseException) -> tuple[int, str]:
    """Return the exit status and the message for an error."""
    if isinstance(error, _UsageError):
        return 2, str(error)
    if isinstance(error, KeyboardInterrupt):
        return (143, "Terminated.") if isinstance(error, _Terminated) else (130, "Interrupted.")
    if isinstance(error, BrokenPipeError):
        return 141, "The output was closed before all of it was written."
    return 1, terminal.describe(error)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    words = sys.argv[1:] if argv is None else argv
    with terminal.session():
        try:
            try:
                status = _run(words)
            except SystemExit as stop:  # After --help.
                if stop.code:
                    raise
                status = 0
            sys.stdout.flush()
        except (Exception, KeyboardInterrupt) as error:
            if os.environ.get("GRANULAR_TRACEBACK"):
                raise
            status, message = _explain(error)
            terminal.complain(terminal.hide_secrets(message, words))
        else:
            terminal.show_warnings()
    return status


def script() -> NoReturn:
    """Run as a program."""
    pid = os.getpid()

    def terminate(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != pid:  # A forked worker has nothing of ours to clean up.
            signal.raise_signal(number)
        raise _Terminated

    signal.signal(signal.SIGTERM, terminate)
    sys.set_int_max_str_digits(100_000)  # An `int` can have more digits than Python prints.
    if sys.stdout and isinstance(sys.stdout.buffer, io.RawIOBase):
        # Under `python -u`, the rest of a short write, as on a full disk, would be lost unnoticed.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(sys.stdout.buffer), sys.stdout.encoding)
    status = main()
    if status:
        # Drop what is still buffered. On exit, Python would wait for it, or fail on it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
