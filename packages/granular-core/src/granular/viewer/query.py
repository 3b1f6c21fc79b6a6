"""Turn the text of a query into tests of Arrow arrays. Its values are only ever compared.

A query is written as the query of a URL, as in `is.label=3&min.score=0.5&sort=score`. The name of
a filter is a test, a dot and a key.
"""

import decimal
import functools
import operator
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from granular import codecs
from granular.viewer.fields import Aspect, Field, items_of

Mask = NDArray[np.bool_]

_COMPARISONS = {
    "is": (pc.equal, operator.eq),
    "min": (pc.greater_equal, operator.ge),
    "max": (pc.less_equal, operator.le),
    "below": (pc.less, operator.lt),
}
_VALUE_TESTS = {
    "number": ["is", "not", "min", "max", "below"],
    "bool": ["is", "not"],
    "text": ["has", "is", "not", "min", "max"],
    "nested": ["has"],
}
_SEARCHED = "utf8", "msgpack", "tree"
_LENGTH_TESTS = {"minlength": "min", "maxlength": "max"}
_ANSWERS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class QueryError(ValueError):
    """A query makes no sense for this dataset."""


class Test(NamedTuple):
    """What to read of a key, and a function that says which of those datapoints pass."""

    field: Field
    aspect: Aspect
    passes: Callable[[Any], Mask]


class Order(NamedTuple):
    """What to sort by."""

    field: Field
    aspect: Aspect
    descending: bool


class Query(NamedTuple):
    """A datapoint matches if it passes some test of each of the `filters`."""

    filters: list[list[Test]]
    order: Order | None


def tests_of(field: Field) -> list[str]:
    """Return the names of the tests that apply to a key."""
    lengths = list(_LENGTH_TESTS) if field.unit else []
    return [*_VALUE_TESTS.get(field.kind or "", []), *lengths, *["missing"] * field.optional]


def orders_of(field: Field) -> list[str]:
    """Return what a key can be sorted by."""
    has_order = field.kind not in (None, "nested") and not field.listed
    return [name for name, can in {"value": has_order, "length": field.unit}.items() if can]


def parse(text: str, fields: Mapping[str, Field]) -> Query:
    """Read a query, or raise a `QueryError` that says what is wrong with it."""

    def find(key: str) -> Field:
        if key not in fields:
            raise QueryError(f"This dataset has no key {key!r}.")
        return fields[key]

    options: dict[str, str] = {}
    given: dict[str, dict[str, list[str]]] = {}
    for name, value in urllib.parse.parse_qsl(text, keep_blank_values=True):
        test, dot, key = name.partition(".")
        if name in ("search", "sort", "by", "order"):
            options[name] = value
        elif not dot:
            raise QueryError(f"A query has no part named {name!r}.")
        elif test in (known := tests_of(find(key))):
            given.setdefault(key, {}).setdefault(test, []).append(value)
        else:
            raise QueryError(f"The key {key!r} has no test {test!r}. It has {', '.join(known)}.")
    filters = [[test] for key, own in given.items() for test in _tests(fields[key], own)]
    if words := options.get("search"):
        filters.append(list(_search(fields, words)))
    return Query(filters, _order(find(options["sort"]), options) if "sort" in options else None)


def _order(field: Field, options: Mapping[str, str]) -> Order:
    known = orders_of(field)
    by, direction = options.get("by", known[0]), options.get("order", "ascending")
    if by not in known:
        raise QueryError(f"The key {field.key!r} can be sorted only by {' or '.join(known)}.")
    if direction not in ("ascending", "descending"):
        raise QueryError(f"The order must be ascending or descending, not {direction!r}.")
    return Order(field, Aspect[by.upper()], direction == "descending")


def _tests(field: Field, given: Mapping[str, list[str]]) -> Iterator[Test]:
    """Yield the tests of one key. In a list, one item has to pass all tests of the value."""
    values, lengths, excluded = [], [], []
    for name, texts in given.items():
        if name == "missing":
            for text in texts:
                missing = _answer(field, text)
                yield Test(field, Aspect.PRESENCE, functools.partial(_is_missing, missing))
        elif name in _LENGTH_TESTS:
            lengths += [_comparison(_LENGTH_TESTS[name], _number(field, text)) for text in texts]
        elif name == "has":
            values += [_containing(field, text) for text in texts]
        elif name == "not":
            excluded += [_comparison("is", _operand(field, text)) for text in texts]
        else:
            own = [_comparison(name, _operand(field, text)) for text in texts]
            values += [_joined(np.logical_or, own)] if name == "is" else own
    if values:
        yield Test(field, Aspect.VALUE, _any_item(_joined(np.logical_and, values)))
    if excluded:
        is_excluded = _any_item(_joined(np.logical_or, excluded))
        yield Test(field, Aspect.VALUE, lambda array: ~is_excluded(array))
    if lengths:
        yield Test(field, Aspect.LENGTH, _joined(np.logical_and, lengths))


def _search(fields: Mapping[str, Field], words: str) -> Iterator[Test]:
    """Yield a test for each key that has texts, or a class whose name has the words."""
    searched = [field for field in fields.values() if field.classes or field.type.base in _SEARCHED]
    if not searched:
        raise QueryError("This dataset has no text to search. Filter a key from its heading.")
    for field in searched:
        if not field.classes:
            yield Test(field, Aspect.VALUE, _any_item(_containing(field, words)))
        elif len(labels := np.flatnonzero(_contains(words, pa.array(field.classes)))):
            yield Test(field, Aspect.VALUE, _any_item(functools.partial(_is_in, labels)))


def _answer(field: Field, text: str) -> bool:
    if (answer := _ANSWERS.get(text.strip().lower())) is None:
        raise QueryError(f"The filter on {field.key!r} needs true or false, not {text!r}.")
    return answer


def _number(field: Field, text: str, exact: bool = True) -> int | float:
    # A comma may group thousands, as the page writes them. Any other comma is ambiguous.
    grouped = re.fullmatch(r"\s*[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?\s*", text)
    try:
        number = decimal.Decimal(text.replace(",", "") if grouped else text)
        is_whole = number.is_finite() and number.adjusted() < 76 and number == int(number)
        return int(number) if exact and is_whole else float(number)
    except (decimal.InvalidOperation, ValueError):
        wanted = "a number or the name of a class" if field.classes else "a number such as 2.5"
        raise QueryError(f"The filter on {field.key!r} needs {wanted}, not {text!r}.") from None


def _operand(field: Field, text: str) -> Any:
    if field.kind == "text":
        return text
    if field.kind == "bool":
        return _answer(field, text)
    is_label = text.isdecimal() and len(text) < 19 and int(text) < len(field.classes)
    if text in field.classes and not is_label:
        return field.classes.index(text)
    return _number(field, text, exact=field.type.base != "float")


def _mask(array: Any) -> Mask:
    mask: Mask = array.fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def _is_missing(missing: bool, array: Any) -> Mask:
    return _mask(array.is_null() if missing else array.is_valid())


def _is_in(labels: NDArray[Any], array: Any) -> Mask:
    return np.isin(array.fill_null(labels.max() + 1).to_numpy(zero_copy_only=False), labels)


def _comparison(name: str, operand: Any) -> Callable[[Any], Mask]:
    in_arrow, in_python = _COMPARISONS[name]

    def compare(array: Any) -> Mask:
        if operand != operand:  # NaN equals nothing, yet it is worth finding.
            return _mask(pc.is_nan(array))
        try:
            kind = array.type if type(operand) is int else None
            return _mask(in_arrow(array, pa.scalar(operand, kind)))
        except (pa.ArrowException, OverflowError):  # No one Arrow type holds both exactly.
            values = array.to_pylist()
            return np.array([v is not None and in_python(v, operand) for v in values], bool)

    return compare


def _contains(words: str, texts: Any) -> Mask:
    """Ignore case, and whether an accent is a character of its own."""
    forms = {words, unicodedata.normalize("NFC", words), unicodedata.normalize("NFD", words)}
    masks = [_mask(pc.match_substring(texts, form, ignore_case=True)) for form in forms]
    return functools.reduce(np.logical_or, masks)


def _containing(field: Field, words: str) -> Callable[[Any], Mask]:
    if field.kind == "text":
        return lambda array: _contains(words, array.cast(pa.string()))
    decode = codecs.BUILTIN[field.type.base].decode

    def contains(records: Any) -> Mask:
        # A record has its texts as they are, so only those with the words need to be decoded.
        mask = _contains(words, records.view(pa.string()))
        rows = np.flatnonzero(mask)
        texts = [list(_texts(decode(record))) for record in records.take(rows).to_pylist()]
        inside = _any_item(functools.partial(_contains, words))
        mask[rows] = inside(pa.array(texts, pa.list_(pa.string())))
        return mask

    return contains


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _joined(join: Any, tests: list[Callable[[Any], Mask]]) -> Callable[[Any], Mask]:
    return lambda array: functools.reduce(join, (test(array) for test in tests))


def _any_item(test: Callable[[Any], Mask]) -> Callable[[Any], Mask]:
    def passes(array: Any) -> Mask:
        items, owners = items_of(array)
        if owners is None:
            return test(items)
        mask = np.zeros(len(array), bool)
        mask[owners[test(items)]] = True
        return mask

    return passes
