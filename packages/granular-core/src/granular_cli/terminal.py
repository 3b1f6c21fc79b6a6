"""All that the commands write: text, tables, progress, warnings and errors."""

import contextlib
import io
import logging
import os
import re
import sys
import threading
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# Warnings wait until the command has worked, so that a failure is one line.
_warnings: dict[str, None] = {}
_MAX_WARNINGS = 20
_PAUSE = 0.2  # Seconds before the bar is drawn, or drawn again.
# Controls, line breaks and halves of surrogate pairs, and what reverses the direction of text.
_UNSAFE_KINDS = {"Cc", "Cs", "Zl", "Zp"}
_UNSAFE = {*map(chr, range(0x202A, 0x202F)), *map(chr, range(0x2066, 0x206A))}
# A login, even one with a bare / in its password, and a query.
_SECRET = re.compile(r"(?<=://)(?:[^/:]*:(?!\d+/).*|[^/]*)@|\?.*", re.DOTALL)


def escape(text: str) -> str:
    """Spell out the characters that a terminal would obey, line breaks included."""
    if text.isprintable():
        return text
    return "".join(
        ascii(c)[1:-1] if c in _UNSAFE or unicodedata.category(c) in _UNSAFE_KINDS else c
        for c in text
    )


def say(line: str = "") -> None:
    """Print one line, which may hold anyone's text."""
    print(escape(line), flush=True)


def table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows in aligned columns."""
    cells = [[escape(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (width - _width(c)) for c, width in zip(row, widths, strict=True))
        say("  ".join(padded).rstrip(" "))


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(bool(unicodedata.combining(c)) for c in text)


def without_secrets(argument: str) -> str:
    """Write a path or URL as the user gave it, but for a URL's credentials and query."""
    return _SECRET.sub("", argument) if "://" in argument else argument


def hide_secrets(message: str, arguments: Sequence[str]) -> str:
    """Drop the credentials of any URL among the arguments, which argparse would quote."""
    for argument in arguments:
        if url := re.search(r"\w+://.*", argument, re.DOTALL):
            for spelling in repr(url[0])[1:-1], url[0]:
                message = message.replace(spelling, without_secrets(spelling))
    return message


def count(number: int, noun: str) -> str:
    """Write a number of things, as `1 shard` or `1,200 shards`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextlib.contextmanager
def progress(label: str, unit: str) -> Iterator[Callable[[int, int | None], None] | None]:
    """Give the `progress` argument of a tool: None, unless stderr is a terminal.

    The bar appears once the work has taken a moment, and is wiped at the end. It counts `unit`,
    such as "rows", or "B" for bytes.
    """
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm  # type: ignore[import-untyped]

    # By default tqdm starts a thread, and makes a lock for processes, which can start a process.
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())
    # It would also draw nothing on a terminal that reports no size, as a container's may.
    sized = all(os.get_terminal_size(sys.stderr.fileno()))
    look: dict[str, Any] = {"dynamic_ncols": True} if sized else {"ncols": 79, "nrows": 24}
    look |= {"unit": unit, "unit_scale": True} if unit == "B" else {"unit": f" {unit}"}
    with tqdm(desc=label, leave=False, delay=_PAUSE, mininterval=_PAUSE, miniters=0, **look) as bar:

        def draw(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield draw


def describe(error: BaseException) -> str:
    """Say what went wrong, naming the error's class only if its message may not stand alone."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif isinstance(error, UnicodeEncodeError) and sys.getfilesystemencoding() != "utf-8":
        text = f"This locale cannot spell {error.object!r:.200}. Set PYTHONUTF8=1."
    elif not text or not isinstance(error, ValueError | OSError | ImportError | IndexError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return " ".join([text, *getattr(error, "__notes__", ())])


def complain(message: str) -> None:
    """Print one line on stderr."""
    line = " ".join(part.strip(" ") for part in message.split("\n"))
    with contextlib.suppress(OSError):
        print(f"granular: {escape(line)}", file=sys.stderr, flush=True)


def show_warnings() -> None:
    """Print the warnings so far, one line each. A command that runs until stopped calls this."""
    for message in list(_warnings):
        complain(f"warning: {message}")
    _warnings.clear()


def _hold(message: object, *_: object) -> None:
    _warnings[str(message) if len(_warnings) < _MAX_WARNINGS else "There were more."] = None


class _HoldLogs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _hold(record.getMessage())


@contextlib.contextmanager
def session() -> Iterator[None]:
    """Hold back libraries' warnings, and escape the text that the locale cannot encode."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The program was started with it closed.
            setattr(sys, name, io.TextIOWrapper(io.FileIO(os.devnull, "w")))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _warnings.clear()
    handler = _HoldLogs(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _hold  # type: ignore[assignment]
            yield
    finally:
        logging.root.removeHandler(handler)
