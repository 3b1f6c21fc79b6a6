"""From a type's name, a mapping of functions and a key's options to the codec for that key."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from granular.codecs import suffixes
from granular.codecs.codec import Codec, Derived
from granular.codecs.registry import (
    Function,
    Role,
    UnknownTypeError,
    installed_codecs,
    not_in_table,
)
from granular.codecs.type_names import COMPRESSED, OPTIONAL, SEQUENCE


def find_encoder(
    type_name: str, table: Mapping[str, Function], options: Mapping[str, Any] | None = None
) -> Codec:
    """Return a codec whose `encode` is `table[type_name]`, with `options` as keyword arguments.

    An unknown option or a bad value raises `ValueError`. For the rest, see `find_decoder`.
    """
    return _build(type_name, table, "encode", _as_dict(type_name, options))


def find_decoder(
    type_name: str, table: Mapping[str, Function], options: Mapping[str, Any] | None = None
) -> Codec:
    """Return a codec whose `decode` is `table[type_name]`, with a reader's `options` applied.

    If that function is an installed codec's own, the result is that codec, fast path included.
    A type that is not in the table raises an error that is a `KeyError` and a `ValueError`,
    unless it is one that is, followed by `+zstd` or `?`. A missing library raises `ImportError`.
    """
    return _build(type_name, table, "decode", _as_dict(type_name, options))


def _as_dict(type_name: str, options: Mapping[str, Any] | None) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"The options for the type {type_name!r} must be a dict, not {options!r}.")
    return dict(options or {})


def _build(
    name: str,
    table: Mapping[str, Function],
    role: Role,
    options: dict[str, Any],
    under_zstd: bool = False,
) -> Codec:
    """Take the suffixes off a type, last first, unless the table has the name with them."""
    if name.endswith(COMPRESSED) and not under_zstd and name not in table:
        level = options.pop(suffixes.LEVEL_OPTION, 3) if role == "encode" else 3
        codec = _build(name.removesuffix(COMPRESSED), table, role, options, under_zstd=True)
        return suffixes.compressed(codec, level)
    if name.endswith(OPTIONAL) and not name.endswith(2 * OPTIONAL) and name not in table:
        inner = name.removesuffix(OPTIONAL)
        codec = _build(inner.removesuffix(SEQUENCE), table, role, options, under_zstd)
        return suffixes.optional(suffixes.listed(codec) if inner.endswith(SEQUENCE) else codec)
    codec = _find(name, table, role)
    return (
        with_options(codec, options, under_zstd) if role == "encode" else _reading(codec, options)
    )


def _find(name: str, table: Mapping[str, Function], role: Role) -> Codec:
    try:
        function = table[name]
    except UnknownTypeError:
        raise
    except KeyError:
        raise UnknownTypeError(not_in_table(name, role, table)) from None
    if not callable(function):
        raise TypeError(f"The {role}r for the type {name!r} must be callable, not {function!r}.")
    owners = {n: c for n, c in installed_codecs().usable.items() if getattr(c, role) is function}
    if owners:
        codec = owners.get(name) or next(iter(owners.values()))
        if codec.prepare:
            codec.prepare(role)
        return codec
    if role == "encode":
        return Derived(name, encode=function, decode=_other_direction)
    return Derived(name, encode=_other_direction, decode=function)


def _other_direction(_: Any) -> NoReturn:
    raise TypeError("This codec wraps one function. Look the other one up in its own table.")


def with_options(codec: Codec, options: Mapping[str, Any], under_zstd: bool = False) -> Codec:
    """Check a key's options, and return a codec whose `encode` passes them."""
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
            known = ", ".join(sorted([*names, suffixes.LEVEL_OPTION] if under_zstd else names))
            raise ValueError(
                f"The type {codec.name!r} has no option {name!r}. "
                + (f"Its options are: {known}." if known else "It has no options.")
                + (f" Use the type '{codec.name}+zstd'." if name == suffixes.LEVEL_OPTION else "")
            )
    if codec.check_options:
        codec.check_options(**options)
    encode = functools.partial(codec.encode, **options)
    return dataclasses.replace(codec, encode=encode, encode_many=None)


def _reading(codec: Codec, options: Mapping[str, Any]) -> Codec:
    """Check a reader's options, and return the codec that decodes with them. None unsets one."""
    if not options:
        return codec
    if codec.installed:
        names = _keywords(codec.with_options, skip=0) if codec.with_options else []
    else:
        names = _keywords(codec.decode, skip=1)
    for name in options:
        if names is not None and name not in names:
            raise ValueError(
                f"The type {codec.name!r} has no option {name!r} for reading. "
                + (f"Its options are: {', '.join(sorted(names))}." if names else "It has none.")
            )
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return codec
    if codec.with_options:
        return codec.with_options(**given)
    return dataclasses.replace(codec, decode=functools.partial(codec.decode, **given))


def _keywords(function: Callable[..., Any], skip: int) -> list[str] | None:
    """Return the keywords that may follow `skip` arguments, or None if any may."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except ValueError:  # Some functions written in C do not tell.
        return []
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
