"""Check the options of one key, and bind them to its encoder."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from granular.codecs.codec import Codec


def bind(codec: Codec, options: Mapping[str, Any], others: Sequence[str] = ()) -> Codec:
    """Return a codec whose `encode` has these options. `others` are dealt with by the caller."""
    if not options:
        return codec
    # An installed codec must declare its options, as not every argument of `encode` need be
    # one that `decode` can follow: `int` would write big-endian and read little-endian.
    if codec.installed:
        names = _keywords(codec.check_options, skip=0) if codec.check_options else []
    else:
        names = _keywords(codec.encode, skip=1)
    for name in options:
        if names is not None and name not in names:
            known = ", ".join(sorted([*names, *others]))
            raise ValueError(
                f"The type {codec.name!r} has no option {name!r}. "
                + (f"Its options are: {known}." if known else "It has no options.")
                + (f" Use the type '{codec.name}+zstd'." if name == "zstd_level" else "")
            )
    if codec.check_options:
        codec.check_options(**options)
    return dataclasses.replace(codec, encode=functools.partial(codec.encode, **options))


def _keywords(function: Callable[..., Any], skip: int) -> list[str] | None:
    """Return the keywords that may follow `skip` arguments, or None if any may."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except ValueError:  # Some functions written in C do not tell.
        return []
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
