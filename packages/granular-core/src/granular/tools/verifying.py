"""Check a whole dataset, and copy what is sound."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from bagfile.columns import AnyPath, as_path, is_local
from granular import codecs
from granular.cores import cores
from granular.datasets.read.column import Decoders
from granular.tools import salvage
from granular.tools.checking import Checker
from granular.tools.drafts import draft_of
from granular.tools.report import Damage, Report
from granular.tools.survey import survey
from granular.tools.values import Progress


def verify(
    dataset: AnyPath,
    *,
    copy_to: AnyPath | None = None,
    decoders: Decoders = codecs.decoders,
    progress: Progress = None,
) -> Report:
    """Check a dataset's manifest, specs, tables, references, checksums and values.

    Damage does not raise: see `ok` and `damage` in the result.

    Args:
        copy_to: A new folder for the datapoints that are sound. Their records are not re-encoded.
        decoders: As for `granular.open`. With None, values are not decoded.
        progress: Called with the bytes checked so far, and their total.
    """
    directory, report = as_path(dataset), Report()
    target = None if copy_to is None else _new_folder(as_path(copy_to), directory)
    folders = survey(directory, report)
    total = sum(each.bag.size for folder in folders for each in folder.bags.values() if each.bag)
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done = min(done + nbytes, total)
        if progress:
            progress(done, total)

    with contextlib.ExitStack() as stack:
        pool, writer = stack.enter_context(ThreadPoolExecutor(cores())), None
        if target is not None and any(folder.bags for folder in folders):
            if is_local(target):
                target = stack.enter_context(draft_of(target))
            writer = stack.enter_context(salvage.open_copy(target, folders))
            writer.attrs = report.attrs
        for folder in folders:
            if folder.bags and not folder.lost:
                checker = Checker(folder, report.length, report, decoders, pool, advance)
                for spans in checker.check():
                    if writer is not None:
                        salvage.copy(folder, spans, writer)
            else:
                indices = range(report.length, report.length + folder.length)
                for key, fault in [(None, folder.lost)] if folder.lost else folder.faults:
                    report.add(Damage(indices or range(0), key, folder.number, *fault))
                report.damaged += folder.length
            report.length += folder.length
        if writer is not None:
            report.copied = len(writer)
    advance(total)
    return report


def _new_folder(target: AnyPath, source: AnyPath) -> AnyPath:
    local = is_local(target) and is_local(source)
    if local and target.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{target} is inside the dataset. Copy to a folder outside it.")
    if target.exists() and ((is_local(target) and target.is_file()) or list(target.glob("*"))):
        raise FileExistsError(f"{target} exists and is not an empty folder. Copy to a new one.")
    return target
