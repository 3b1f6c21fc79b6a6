"""The attributes that describe keys, and so have to follow them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

DECODE_OPTIONS = "decode_options"
"""The name of the attribute that holds the default decoding options of each key."""
KEY_STATS = "key_stats"
# Each is a dict by key, and says what that key's values mean.
_BY_KEY = "class_names", "source_types", DECODE_OPTIONS, KEY_STATS
_ORDER = "column_order"


def attrs_of_keys(
    attrs: Mapping[str, Any], kept: Mapping[str, str], others: Iterable[str] = ()
) -> dict[str, Any]:
    """Return attributes in which those that describe keys, such as `class_names`, fit others.

    Args:
        kept: For each key whose values are unchanged, from its new name to its old one.
        others: The keys with new values. One that replaces a key takes its place in the order.
    """
    result, others = dict(attrs), list(others)
    for name in _BY_KEY:
        if isinstance(facts := attrs.get(name), dict) and facts:
            result[name] = {new: facts[old] for new, old in kept.items() if old in facts}
            if not result[name]:
                del result[name]
    if isinstance(order := attrs.get(_ORDER), list):
        before = {key: key for key in others} | dict(kept)
        places = {key: at for at, key in enumerate(order) if isinstance(key, str)}
        result[_ORDER] = sorted([*kept, *others], key=lambda k: places.get(before[k], len(order)))
    return result


def joined_attrs(parts: Sequence[tuple[Mapping[str, Any], Iterable[str]]]) -> dict[str, Any]:
    """Return the attributes of datasets side by side, given those and the keys of each."""
    result: dict[str, Any] = {}
    order: list[str] = []
    for attrs, keys in parts:
        for name in _BY_KEY:  # What described a key that this part replaces no longer holds.
            if isinstance(facts := result.get(name), dict):
                result[name] = {key: fact for key, fact in facts.items() if key not in keys}
        own = attrs_of_keys(attrs, {key: key for key in keys})
        for name, value in own.items():
            by_key = name in _BY_KEY and type(value) is type(result.get(name)) is dict
            result[name] = result[name] | value if by_key else value
        order += own[_ORDER] if isinstance(own.get(_ORDER), list) else keys
    if isinstance(result.get(_ORDER), list):
        result[_ORDER] = list(dict.fromkeys(order))
    return {name: value for name, value in result.items() if value != {} or name not in _BY_KEY}
