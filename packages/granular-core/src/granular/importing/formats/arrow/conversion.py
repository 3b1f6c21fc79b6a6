"""Our type, and Python's values, for each type of Arrow array."""

import itertools
import json
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from bagfile import require
from granular.codecs import build_array
from granular.importing.formats._columns import is_plain, is_sound

_MEDIA = {"Image": "image", "Audio": "audio", "Video": "video", "Pdf": "bytes", "Nifti": "bytes"}
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_LISTS = pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
# How `granular export` writes the arrays that nested lists cannot hold.
_EXPORTED = pa.struct({"dtype": pa.string(), "shape": pa.list_(pa.int64()), "data": pa.binary()})

Fetch = Callable[[str], bytes]  # Reads a media file for which a row has only the path.


class LazyColumn(NamedTuple):
    """A type, which costs little to find, and a function that makes the values."""

    type: str
    values: Callable[[], list[Any]]


def decoded(array: Any) -> Any:
    """Undo dictionary and run-end encoding."""
    if types.is_dictionary(array.type):
        return decoded(array.dictionary_decode())
    if types.is_run_end_encoded(array.type):
        return decoded(pc.run_end_decode(array))
    return array


def feature_class(feature: Any) -> str:
    """Return the name of a Hugging Face feature's class, if it has one."""
    kind = feature.get("_type") if isinstance(feature, dict) else None
    return kind if isinstance(kind, str) else ""


def is_media(array: Any, feature: Any) -> bool:
    """Tell whether these are Hugging Face's pairs of a file's `bytes` and `path`."""
    return feature_class(feature) in _MEDIA and types.is_struct(array.type)


def period_feature(field: Any) -> dict[str, str] | None:
    """Describe a column of pandas' periods as if it were a feature. pandas may not be imported."""
    if getattr(field.type, "extension_name", "") == "pandas.period":
        return {"_type": "Period", "freq": field.type.freq}
    if (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        return {"_type": "Period", **json.loads(field.metadata[b"ARROW:extension:metadata"])}
    return None


def _periods(array: Any, frequency: str) -> LazyColumn:
    def values() -> list[str]:
        pandas = require("pandas", "import a column of periods")
        return [str(pandas.Period(ordinal=n, freq=frequency)) for n in array.to_pylist()]

    return LazyColumn("utf8", values)


def has_paths(array: Any) -> bool:
    """Tell whether some media in this array, at any depth, have a path and no bytes."""
    if isinstance(array.type, _LISTS | pa.FixedSizeListType):
        return has_paths(array.flatten())
    if not types.is_struct(array.type):
        return False
    children = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    if children.keys() == {"bytes", "path"}:
        return bool(children["bytes"].null_count > array.null_count)
    return any(map(has_paths, children.values()))


def convert(array: Any, feature: Any, fetch: Fetch) -> LazyColumn:
    """Convert an array. `feature` is what Hugging Face says of it, and `fetch` reads a path."""
    array = decoded(array)
    if isinstance(array.type, pa.FixedShapeTensorType) and not array.storage.flatten().null_count:
        return _optional(array, lambda tensors: LazyColumn("array", partial(_tensors, tensors)))
    if isinstance(array.type, pa.BaseExtensionType):
        if array.type.extension_name == "arrow.bool8":
            return convert(array.storage.cast(pa.bool_()), None, fetch)
        return convert(array.storage, feature, fetch)
    if feature_class(feature) == "Period":
        return _optional(array, partial(_periods, frequency=feature["freq"]))
    if array.type == pa.null():
        return LazyColumn("", array.to_pylist)
    if name := _scalar_type(array.type):
        return LazyColumn(name + "?" * (array.null_count > 0), array.to_pylist)
    return _optional(array, partial(_present, feature=feature, fetch=fetch))


def plain_array(array: Any, feature: Any) -> Any:
    """Return the values of `convert` as a plain array, or None if only Python can make them."""
    kind = array.type
    if kind == pa.date32() or (types.is_timestamp(kind) and kind.tz in (None, "UTC")):
        clocks = array if kind == pa.date32() else array.cast(pa.timestamp(kind.unit))
        text = clocks.cast(pa.large_string())
        if pc.match_substring_regex(text, "^[0-9]{4}-").false_count:  # Far years are spelled apart.
            return None
        if kind == pa.date32():
            return text
        text = pc.binary_replace_slice(text, 10, 11, "T")
        return pc.binary_replace_slice(text, 99, 99, "+00:00") if kind.tz else text
    return (
        array
        if is_plain(array) and feature_class(feature) != "Period" and is_sound(array)
        else None
    )


def _scalar_type(kind: Any) -> str | None:
    if types.is_integer(kind):
        return "u64" if kind == pa.uint64() else "int"
    if kind in _BINARY or types.is_fixed_size_binary(kind):
        return "bytes"
    if types.is_floating(kind):
        return "float"
    return "utf8" if kind in _TEXT else "bool" if kind == pa.bool_() else None


def _optional(array: Any, present: Callable[[Any], LazyColumn]) -> LazyColumn:
    """Convert the values that are there, and put None between them."""
    if not array.null_count:
        return present(array)
    valid = array.is_valid()
    inner = present(array.filter(valid))

    def values() -> list[Any]:
        rest = iter(inner.values())
        return [next(rest) if there else None for there in valid.to_pylist()]

    return LazyColumn(inner.type.removesuffix("?") + "?", values)


def _present(array: Any, feature: Any, fetch: Fetch) -> LazyColumn:
    kind = array.type
    if is_media(array, feature):
        content, path = array.field("bytes"), array.field("path")
        absent = pc.any(pc.and_(content.is_null(), path.is_null())).as_py()
        name = _MEDIA[feature_class(feature)] + "?" * bool(absent)
        return LazyColumn(name, partial(_files, content, path, fetch))
    if types.is_map(kind):
        entries = pa.struct([kind.key_field, kind.item_field])
        pairs = _list(array.cast(pa.list_(entries)), None, fetch)
        return LazyColumn(_nested_type(kind), lambda: list(map(_mapping, pairs.values())))
    if isinstance(kind, _LISTS | pa.FixedSizeListType):
        return _list(array, feature, fetch)
    if _is_exported(array):
        return LazyColumn("array", lambda: list(map(_exported, array.to_pylist())))
    if types.is_struct(kind):
        return LazyColumn(_nested_type(kind), partial(_structs, array, feature, fetch))
    if types.is_union(kind):
        return LazyColumn(_nested_type(kind), partial(_unions, array, fetch))
    if types.is_decimal(kind):
        return LazyColumn("utf8", lambda: [format(number, "f") for number in array.to_pylist()])
    if types.is_interval(kind):
        return LazyColumn("msgpack", lambda: list(map(_interval, array.to_pylist())))
    return LazyColumn("utf8", partial(_times, array))


def _is_exported(array: Any) -> bool:
    if array.type != _EXPORTED or any(part.null_count for part in array.flatten()):
        return False
    return all(name[:1] in ("<", ">", "|") for name in array.field("dtype").unique().to_pylist())


def _exported(parts: dict[str, Any]) -> Any:
    return build_array(parts["dtype"], tuple(parts["shape"]), parts["data"])


def _interval(span: Any) -> dict[str, int]:
    return {"months": span.months, "days": span.days, "nanoseconds": span.nanoseconds}


def _files(content: Any, path: Any, fetch: Fetch) -> list[Any]:
    pairs = zip(content.to_pylist(), path.to_pylist(), strict=True)
    return [fetch(name) if data is None and name is not None else data for data, name in pairs]


def _is_number(kind: Any) -> bool:
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        kind = kind.value_type
    return _scalar_type(kind) in ("int", "u64", "float", "bool")


def _nested_type(kind: Any) -> str:
    """Return `tree` if a value of this type may hold an array, and otherwise `msgpack`."""
    if isinstance(kind, pa.BaseExtensionType):
        return _nested_type(kind.storage_type)
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return _nested_type(kind.value_type)
    children = [kind.field(i).type for i in range(kind.num_fields)]
    if isinstance(kind, _LISTS | pa.FixedSizeListType) and _is_number(kind.value_type):
        return "tree"
    return "tree" if "tree" in map(_nested_type, children) else "msgpack"


def _tensors(array: Any) -> list[Any]:
    kind = array.type
    block = array.storage.flatten().to_numpy(zero_copy_only=False).reshape(len(array), *kind.shape)
    axes = kind.permutation or range(len(kind.shape))
    return list(block.transpose(0, *(axis + 1 for axis in axes)))


def _block(items: Any, shape: list[int]) -> Callable[[], Any] | None:
    """Return a function for the items as one NumPy array, if they are numbers of one shape."""
    sizes = [len(items)]
    while not items.null_count:
        if _is_number(items.type):
            return lambda: items.to_numpy(zero_copy_only=False).reshape(sizes)
        if types.is_fixed_size_list(items.type):
            sizes.append(items.type.list_size)
        elif isinstance(items.type, _LISTS) and len(sizes) < len(shape):
            sizes.append(shape[len(sizes)])
            if pc.any(pc.not_equal(items.value_lengths(), sizes[-1])).as_py():
                break
        else:
            break
        items = decoded(items.flatten())
    return None


def _list(array: Any, feature: Any, fetch: Fetch) -> LazyColumn:
    items = decoded(array.flatten())

    def cut(whole: Callable[[], Any]) -> list[Any]:
        values, sizes = whole(), pc.list_value_length(array).to_pylist()
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [values[start:stop] for start, stop in spans]

    def singly() -> list[Any]:
        rows = cut(lambda: items)
        return [(_block(row, shape) or convert(row, None, fetch).values)() for row in rows]

    shape = feature["shape"] if feature_class(feature).startswith("Array") else []
    if block := _block(items, shape):
        return LazyColumn("array", partial(cut, block))
    # A row that lacks a number is a list. The rest stay arrays, which a tree also holds.
    if shape or _block(items[:0], shape):
        return LazyColumn("tree", singly)
    if isinstance(feature, list):
        feature = feature[0]
    elif feature_class(feature):
        feature = feature.get("feature")
    inner = convert(items, feature, fetch)
    name = inner.type.removesuffix("?")
    if name.endswith("[]"):
        return LazyColumn(_nested_type(array.type), partial(cut, inner.values))
    return LazyColumn(name and f"{inner.type}[]", partial(cut, inner.values))


def _mapping(entries: list[dict[str, Any]]) -> Any:
    """Return a dict, or the pairs if a dict would lose some."""
    pairs: list[Any] = [list(entry.values()) for entry in entries]
    if not all(isinstance(key, str | bytes | int | float) for key, _ in pairs):
        return pairs
    result = dict(pairs)
    return result if len(result) == len(pairs) else pairs


def _structs(array: Any, feature: Any, fetch: Fetch) -> list[Any]:
    names = [field.name for field in array.type]
    if len(set(names)) < len(names):
        raise ValueError(f"a struct has two fields of one name: {names}")
    features = feature if isinstance(feature, dict) else {}
    if feature_class(feature) == "Sequence":  # Of a dict, which is stored as a dict of sequences.
        features = {name: [child] for name, child in feature["feature"].items()}
    children = zip(names, array.flatten(), strict=True)
    columns = {name: convert(child, features.get(name), fetch).values() for name, child in children}
    return [{name: column[i] for name, column in columns.items()} for i in range(len(array))]


def _unions(array: Any, fetch: Fetch) -> list[Any]:
    scalars = (item.value if item.is_valid else pa.scalar(None) for item in array)
    return [convert(pa.repeat(scalar, 1), None, fetch).values()[0] for scalar in scalars]


def _times(array: Any) -> list[str]:
    """Write times as ISO 8601 text, with every digit that their unit has."""
    kind = array.type
    if types.is_time(kind):
        return list(array.cast(pa.string()).to_pylist())
    if types.is_duration(kind):
        counts = array.cast(pa.int64()).to_pylist()
        seconds = (Decimal(f"{abs(count)}e-{_DIGITS[kind.unit]}") for count in counts)
        return [f"{'-' * (n < 0)}PT{s:f}S" for n, s in zip(counts, seconds, strict=True)]
    if types.is_date(kind):
        return list(np.datetime_as_string(array.to_numpy(zero_copy_only=False), "D").tolist())
    universal = array.cast(pa.timestamp(kind.unit)).to_numpy()
    if kind.tz is None:
        return list(np.datetime_as_string(universal).tolist())
    local = pc.local_timestamp(array).to_numpy()
    offsets = ((local - universal) // np.timedelta64(1, "s")).tolist()
    texts = {seconds: _offset(seconds) for seconds in set(offsets)}
    clocks = np.datetime_as_string(local).tolist()
    return [clock + texts[seconds] for clock, seconds in zip(clocks, offsets, strict=True)]


def _offset(seconds: int) -> str:
    minutes, rest = divmod(abs(seconds), 60)
    text = f"{'-' if seconds < 0 else '+'}{minutes // 60:02}:{minutes % 60:02}"
    return f"{text}:{rest:02}" if rest else text
