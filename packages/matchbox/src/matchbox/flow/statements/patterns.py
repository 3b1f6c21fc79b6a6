"""The tests of `match` that Python has no expression for."""

from collections.abc import Mapping, Sequence
from typing import Any

# A class pattern of one of these, such as `int(n)`, matches the subject itself.
_WHOLE = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def is_sequence(subject: Any) -> bool:
    return isinstance(subject, Sequence) and not isinstance(subject, (str, bytes, bytearray))


def is_mapping(subject: Any) -> bool:
    return isinstance(subject, Mapping)


def has_positional(subject: Any, cls: type, index: int) -> bool:
    names = getattr(cls, "__match_args__", None)
    count = int(issubclass(cls, _WHOLE)) if names is None else len(names)
    if index >= count:
        raise TypeError(f"{cls.__name__}() accepts {count} positional sub-patterns")
    return names is None or hasattr(subject, names[index])


def positional(subject: Any, cls: type, index: int) -> Any:
    names = getattr(cls, "__match_args__", None)
    return subject if names is None else getattr(subject, names[index])
