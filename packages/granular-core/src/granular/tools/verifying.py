"""Check a whole dataset, and copy what is sound."""

import functools

from bagfile import as_path
from bagfile.storage import AnyPath, local_path, storage_of
from granular import codecs
from granular.datasets import DatasetAudit, DatasetWriter, Decoders, Report, ShardedDatasetWriter
from granular.tools.plain_values import Progress


def verify(
    dataset: AnyPath,
    *,
    copy_to: AnyPath | None = None,
    decoders: Decoders = codecs.decoders,
    progress: Progress = None,
) -> Report:
    """Check all files of a dataset for damage, and return a report.

    Damage does not raise an error. Look at `ok` and `damage` in the report.

    Args:
        dataset: The dataset's path or URL.
        copy_to: A new folder to which the undamaged datapoints are copied, without re-encoding.
        decoders: The same as for `granular.open`. With None, values are not decoded.
        progress: Called with the number of bytes checked and the total.
    """
    directory = as_path(dataset)
    target = None if copy_to is None else _new_folder(as_path(copy_to), directory)
    audit = DatasetAudit(directory)
    if target is None or audit.layout is None:
        return audit.check(decoders, progress=progress)
    with storage_of(target).new_folder(target) as folder:
        spec, layout = audit.current_spec(), audit.layout
        with (
            ShardedDatasetWriter(folder, spec, None, audit.shardlen, layout=layout)
            if audit.shardlen
            else DatasetWriter(folder, spec, None, layout=layout)
        ) as writer:
            writer.attrs = audit.report.attrs
            keep = functools.partial(writer.append, flush=False)
            report = audit.check(decoders, keep=keep, progress=progress)
            report.copied = len(writer)
    return report


def _new_folder(target: AnyPath, source: AnyPath) -> AnyPath:
    local, original = local_path(target), local_path(source)
    if local and original and local.resolve().is_relative_to(original.resolve()):
        raise ValueError(f"{target} is inside the dataset. Copy to a folder outside it.")
    if target.exists() and ((local and local.is_file()) or storage_of(target).list_folder(target)):
        raise FileExistsError(f"{target} exists and is not an empty folder. Copy to a new one.")
    return target
