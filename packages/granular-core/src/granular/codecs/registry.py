"""The installed codecs, as the mappings `encoders` and `decoders`, and advice if one is missing."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Literal, Self

from granular.codecs.builtin import BUILTIN
from granular.codecs.codec import Codec
from granular.plugins import Hook

Function = Callable[[Any], Any]
Role = Literal["encode", "decode"]

installed_codecs = Hook("codecs", Codec, own=BUILTIN.values())
"""Returns the `Registry` of Granular's own codecs and those of plugins."""

# The types that the package granular-codecs adds, whether or not it is installed.
_PLUGIN_TYPES = (
    *("jpg", "png", "webp", "mp4", "webm", "wav", "flac", "zarr"),
    *("image", "mask", "audio", "video"),
)
_INSTALL = "pip install ./packages/granular-codecs"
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


class CodecFunctions(MutableMapping[str, Function]):
    """A mapping from type name to the function that encodes, or decodes, values of that type.

    It has an entry for each installed codec, and you can add or replace entries as in a dict. Only
    your changes are pickled, so another process uses its own installed codecs.
    """

    def __init__(self, role: Role) -> None:
        self._role = role
        self._added: dict[str, Function] = {}
        self._removed: set[str] = set()

    def copy(self) -> dict[str, Function]:
        """Return the entries as a plain dict."""
        installed = {
            name: getattr(codec, self._role)
            for name, codec in installed_codecs().usable.items()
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


encoders = CodecFunctions("encode")
"""From type name to the function that encodes it, for every installed codec."""

decoders = CodecFunctions("decode")
"""From type name to the function that decodes it, for every installed codec."""


def _listing(table: Mapping[str, Any]) -> str:
    return ", ".join(sorted(map(str, table))) or "nothing"


def _not_installed(name: str, role: Role, table: Mapping[str, Function]) -> str:
    found = installed_codecs()
    if name in found.clashes:
        return found.clashes[name]
    if name in found.usable:
        return f"The type {name!r} was deleted from granular.{role}rs, which has {_listing(table)}."
    package = "a plugin that provides it"
    if name in _PLUGIN_TYPES:
        package = f"the package granular-codecs (from a checkout, run: {_INSTALL})"
    advice = (
        f"No codec is installed for the type {name!r}. Installed: {_listing(table)}. "
        f"Install {package}, or pass {role}rs={{**granular.{role}rs, {name!r}: function}}."
    )
    if role == "encode" and name in _OUR_NAMES:  # A reader cannot choose the type.
        advice += f" Or did you mean {_OUR_NAMES[name]!r}?"
    return " ".join([advice, *found.failures])


def not_in_table(name: str, role: Role, table: Mapping[str, Function]) -> str:
    """Return the message for a type that the caller's own mapping lacks."""
    found = installed_codecs()
    advice = f"The {role}rs that you passed have no {name!r}. They have: {_listing(table)}. Add it"
    if name in found.usable:
        return f"{advice}, or pass granular.{role}rs | yours to include the installed codecs."
    if name in found.clashes:
        return f"{advice}. {found.clashes[name]}"
    if name in _PLUGIN_TYPES:
        advice += "; the package granular-codecs provides it"
    return " ".join([f"{advice}.", *found.failures])


def why_no_codec(base: str) -> str:
    """Say in one line that a base type has no codec and, if it is one of ours, how to get it."""
    advice = f" From a checkout, run: {_INSTALL}" if base in _PLUGIN_TYPES else ""
    return f"No codec is installed for the type {base!r}.{advice}"


def absent_codecs() -> dict[str, str]:
    """Return the types of granular-codecs that no installed package has, and how to get each."""
    claimed = installed_codecs().packages
    return {name: why_no_codec(name) for name in _PLUGIN_TYPES if name not in claimed}
