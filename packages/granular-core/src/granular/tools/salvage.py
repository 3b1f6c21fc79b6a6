"""Copy the sound datapoints of a damaged dataset."""

from collections.abc import Callable

from bagfile.columns import AnyPath
from granular import codecs
from granular.dataset import DatasetWriter
from granular.datasets.format.spec import is_sequence, item_type
from granular.datasets.write.folder import Layout
from granular.datasets.write.writer import Writer
from granular.sharded import ShardedDatasetWriter
from granular.tools import rows
from granular.tools.rows import Spans
from granular.tools.survey import Folder
from granular.tools.values import find_codec, missing_codec


def _early_codec(folder: Folder, key: str) -> codecs.Codec | None:
    """Return the codec of a bag from an early release of Granular."""
    bag, type_name = folder.bags[key].bag, folder.spec[key]
    if not bag or not bag.leading_zero or missing_codec(key, type_name, codecs.decoders, True):
        return None
    return find_codec(key, type_name, codecs.decoders, True)


def open_copy(directory: AnyPath, folders: list[Folder]) -> Writer:
    """Open a writer of records, with the layout and the shard length of the original."""
    model = next(folder for folder in folders if folder.bags)
    spec = dict(model.spec)
    for key, type_name in model.spec.items():
        early = (_early_codec(folder, key) for folder in folders if folder.bags)
        if codec := next(filter(None, early), None):  # As from `int(4)[]` to `int[]`.
            spec[key] = codec.name + type_name.removeprefix(item_type(type_name))
    layout: Layout = "refs" if model.refs else "columns"
    if model.number is None:
        return DatasetWriter(directory, spec, None, layout=layout)
    shardlen = max(1, *(folder.length for folder in folders))
    return ShardedDatasetWriter(directory, spec, None, shardlen, layout=layout)


def _converter(folder: Folder, key: str) -> Callable[[bytes], bytes] | None:
    """Early integers and arrays have other bytes than ours, and would be misread among them."""
    old = _early_codec(folder, key)
    if old is None or old.name not in ("int", "array"):
        return None
    return lambda record: old.encode(old.decode(record))


def copy(folder: Folder, spans: Spans, writer: Writer) -> None:
    """Append some of a folder's datapoints."""
    columns = [
        rows.values(
            folder.bags[key].bag, spans[key], is_sequence(t), _converter(folder, key), len(spans)
        )
        for key, t in folder.spec.items()
    ]
    for row in zip(*columns, strict=True):
        writer.append(dict(zip(folder.spec, row, strict=True)), flush=False)
