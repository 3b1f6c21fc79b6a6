"""Which split each file belongs to, judging by the names that Hugging Face's datasets knows."""

import re
from collections.abc import Sequence

_NAMES = "train|training|validation|valid|dev|val|test|testing|eval|evaluation"
_WORD = re.compile(rf"(?<![^-._ 0-9/])(?:{_NAMES})(?![^-._ 0-9/])", re.IGNORECASE)
_HUB_SHARD = re.compile(r"([^/]+)-\d{5}-of-\d{5}[^/]*$")


def split_words(name: str) -> list[str]:
    """Return the names of splits that are words of this name, as in `mnist_test` or `val2017`."""
    return _WORD.findall(name)


def is_split(name: str) -> bool:
    """Tell whether this is the name of a split and no more."""
    return bool(_WORD.fullmatch(name))


def without_split(name: str) -> str:
    """Return what the names of one corpus's splits share: `pets_` for `pets_train`."""
    return _WORD.sub("", name)


def find_splits(paths: Sequence[str]) -> list[str | None]:
    """Return each file's split. All are None unless the paths tell some of the files apart."""
    shards = [match and match[1] for match in map(_HUB_SHARD.search, paths)]
    if all(shards) and len(set(shards)) > 1:
        return shards
    words = list(map(split_words, paths))
    # A folder above all the files, such as `train_test/`, tells nothing.
    while all(words) and len({each[0] for each in words}) == 1 and min(map(len, words)) > 1:
        words = [each[1:] for each in words]
    splits = ["_".join(dict.fromkeys(each)) or None for each in words]
    return splits if len(set(splits)) > 1 else [None] * len(paths)
