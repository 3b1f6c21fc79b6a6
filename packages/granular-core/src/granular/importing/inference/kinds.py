"""The kinds of value. Two values have one kind if the same types can hold them."""

from enum import Enum, auto
from typing import NamedTuple


class _Kind(Enum):
    __hash__ = object.__hash__  # Kinds are looked up for each value, and Enum's own hash is slow.


class Value(_Kind):
    """The kind of a Python value, such as JSON gives."""

    MISSING = auto()
    BOOL = auto()
    INT = auto()  # A double holds it too.
    BIG_INT = auto()  # It needs 64 bits.
    UNSIGNED = auto()  # It needs 64 bits without a sign.
    HUGE_INT = auto()  # It needs more.
    FLOAT = auto()
    STR = auto()
    BYTES = auto()
    NDARRAY = auto()
    EMPTY_LIST = auto()
    NESTED = auto()  # Any other list or dict that `msgpack` holds.
    TREE = auto()  # One that only `tree` holds.
    UNFIT = auto()  # No type holds it unchanged.


class ListOf(NamedTuple):
    """The kind of a list that nests evenly, `rank` deep, and whose items have one kind."""

    item: Value
    rank: int = 1


class Cell(_Kind):
    """The kind of a text that may spell a number or a boolean, such as CSV gives."""

    BLANK = auto()  # `""`
    BOOL = auto()
    INT = auto()  # A double holds it too.
    BIG_INT = auto()
    PAST_INT64 = auto()  # It is also a BIG_INT.
    FLOAT = auto()
    GROUPED = auto()  # `1.234`, which is also a FLOAT, and in some countries an integer.
    FRACTION = auto()  # Any other FLOAT.
    PADDED = auto()  # `1.50`, which is also a FLOAT, and would lose its zero.
    ONE_DECIMAL = auto()  # `1.9`, which is also a FLOAT.
    POINT_TEN = auto()  # `1.10`, which is also PADDED.
    VERSION = auto()  # `1.10` beside `1.9`, or `1.50` beside `1.5`, which is also PADDED.
    DOUBTFUL = auto()  # `nan`, `1e5`: a float beside floats, but elsewhere as likely a name or id.
    LONG_FLOAT = auto()  # It has more digits than a double.
    NUMBER_LIKE = auto()  # `007`, `+1`, `1,5`: as a number, it would change.
    WORD = auto()
    MANY_WORDS = auto()  # The column is text, and not numbers with a few marks such as `NA`.


Kind = Value | ListOf | Cell
