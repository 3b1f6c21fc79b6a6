"""The `encoders` and `decoders` mappings, and the way from any such mapping to a codec."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Literal, NoReturn, Self

from granular.codecs import compression, optional
from granular.codecs.codec import Codec
from granular.codecs.options import bind
from granular.plugins import registry

Function = Callable[[Any], Any]
Role = Literal["encode", "decode"]

# Which of our packages to suggest for a type that is not installed.
_PACKAGES = dict.fromkeys(
    ["jpg", "png", "webp", "mp4", "webm", "wav", "flac", "zarr", "image", "audio", "video"],
    "granular-codecs",
)
# What other libraries call our types.
_OUR_NAMES = {
    **dict.fromkeys(["str", "string", "text"], "utf8"),
    **dict.fromkeys(["float32", "float64", "double"], "float"),
    **dict.fromkeys(["int32", "int64", "integer"], "int"),
    **dict.fromkeys(["ndarray", "tensor"], "array"),
    "jpeg": "jpg",
}


class UnknownTypeError(KeyError, ValueError):
    """A type has no codec: a missing key to a mapping, and a bad value in a spec."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show the message's repr.


class Table(MutableMapping[str, Function]):
    """One function of each installed codec, by type name, with the caller's changes on top.

    Only the changes are pickled, so another process uses its own installed codecs.
    """

    def __init__(self, role: Role) -> None:
        self._role = role
        self._added: dict[str, Function] = {}
        self._removed: set[str] = set()

    def copy(self) -> dict[str, Function]:
        """Return the entries as a plain dict."""
        installed = {
            name: getattr(codec, self._role)
            for name, codec in registry().usable.items()
            if name not in self._removed
        }
        return installed | self._added

    __copy__ = copy

    def __getitem__(self, name: str) -> Function:
        functions = self.copy()
        if name not in functions:
            raise UnknownTypeError(_not_installed(name, self._role, functions))
        return functions[name]

    def __setitem__(self, name: str, function: Function) -> None:
        self._added[name] = function

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._added.pop(name, None)
        self._removed.add(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __or__(self, other: Mapping[str, Function]) -> dict[str, Function]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Function]) -> dict[str, Function]:
        return {**other, **self}

    def __ior__(self, other: Mapping[str, Function]) -> Self:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return f"<granular.{self._role}rs: {_listing(self)}>"


encoders = Table("encode")
"""From type name to the function that encodes it, for every installed codec."""

decoders = Table("decode")
"""From type name to the function that decodes it, for every installed codec."""


class _Wrapped(Codec):
    """One function of the caller's, which covers one direction."""

    @property
    def installed(self) -> bool:
        return False


def _other_direction(_: Any) -> NoReturn:
    raise TypeError("This codec wraps one function. Look the other one up in its own table.")


def find_encoder(
    type_name: str, table: Mapping[str, Function], options: Mapping[str, Any] | None = None
) -> Codec:
    """Return a codec whose `encode` is `table[type_name]`, with `options` as keyword arguments.

    An unknown option or a bad value raises `ValueError`. For the rest, see `find_decoder`.
    """
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"The options for the type {type_name!r} must be a dict, not {options!r}.")
    return _build(type_name, table, "encode", dict(options or {}))


def find_decoder(type_name: str, table: Mapping[str, Function]) -> Codec:
    """Return a codec whose `decode` is `table[type_name]`.

    If that function is an installed codec's own, the result is that codec, fast path included.
    A type that is not in the table raises an error that is a `KeyError` and a `ValueError`,
    unless it is one that is, followed by `+zstd` or `?`. A missing library raises `ImportError`.
    """
    return _build(type_name, table, "decode", {})


def _build(
    name: str,
    table: Mapping[str, Function],
    role: Role,
    options: dict[str, Any],
    taken: tuple[str, ...] = (),
) -> Codec:
    """Take the suffixes off a type, last first. A table's own entry for a name comes before."""
    if name.endswith(compression.SUFFIX) and not taken and name not in table:
        level = options.pop(compression.OPTION, 3)
        inner = name.removesuffix(compression.SUFFIX)
        codec = _build(inner, table, role, options, (compression.OPTION,))
        return compression.compressed(codec, level)
    if name.endswith(optional.SUFFIX) and not name.endswith("??") and name not in table:
        inner = name.removesuffix(optional.SUFFIX)
        codec = _build(inner.removesuffix("[]"), table, role, options, taken)
        return optional.optional(optional.listed(codec) if inner.endswith("[]") else codec)
    return bind(_find(name, table, role), options, taken)


def _find(name: str, table: Mapping[str, Function], role: Role) -> Codec:
    try:
        function = table[name]
    except UnknownTypeError:
        raise
    except KeyError:
        raise UnknownTypeError(_not_in_table(name, role, table)) from None
    if not callable(function):
        raise TypeError(f"The {role}r for the type {name!r} must be callable, not {function!r}.")
    owners: dict[str, Codec] = {
        n: c for n, c in registry().usable.items() if getattr(c, role) is function
    }
    if owners:
        codec = owners.get(name) or next(iter(owners.values()))
        if codec.prepare:
            codec.prepare(role)
        return codec
    if role == "encode":
        return _Wrapped(name, encode=function, decode=_other_direction)
    return _Wrapped(name, encode=_other_direction, decode=function)


def _listing(table: Mapping[str, Any]) -> str:
    return ", ".join(sorted(map(str, table))) or "nothing"


def _not_installed(name: str, role: Role, table: Mapping[str, Function]) -> str:
    found = registry()
    if name in found.clashes:
        return found.clashes[name]
    if name in found.usable:
        return f"The type {name!r} was deleted from granular.{role}rs, which has {_listing(table)}."
    package = "a plugin that provides it"
    if own := _PACKAGES.get(name):
        package = f"the package {own} (from a checkout, run: pip install ./packages/{own})"
    advice = (
        f"No codec is installed for the type {name!r}. Installed: {_listing(table)}. "
        f"Install {package}, or pass {role}rs={{**granular.{role}rs, {name!r}: function}}."
    )
    if role == "encode" and name in _OUR_NAMES:  # A reader cannot choose the type.
        advice += f" Or did you mean {_OUR_NAMES[name]!r}?"
    return " ".join([advice, *found.failures])


def _not_in_table(name: str, role: Role, table: Mapping[str, Function]) -> str:
    found = registry()
    advice = f"The {role}rs that you passed have no {name!r}. They have: {_listing(table)}. Add it"
    if name in found.usable:
        return f"{advice}, or pass granular.{role}rs | yours to include the installed codecs."
    if name in found.clashes:
        return f"{advice}. {found.clashes[name]}"
    if name in _PACKAGES:
        advice += f"; the package {_PACKAGES[name]} provides it"
    return " ".join([f"{advice}.", *found.failures])
