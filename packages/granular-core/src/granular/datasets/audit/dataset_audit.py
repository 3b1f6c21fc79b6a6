"""Audit a whole dataset, and hand over the datapoints that are sound."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from bagfile import as_path
from bagfile.storage import AnyPath
from granular import codecs
from granular.codecs import TypeName
from granular.datasets.audit.check_files import AuditedFolder, check_files
from granular.datasets.audit.check_records import RecordChecker
from granular.datasets.audit.report import Damage, Report
from granular.datasets.format.key_codecs import Decoders, try_codec, upgrader
from granular.datasets.format.spec import Spec
from granular.datasets.records import in_order
from granular.datasets.records.locate import Spans
from granular.workers import cores


class DatasetAudit:
    """Checks a dataset that may be damaged: its files on creation, and its records in `check`.

    Attributes:
        report: What has been found so far.
        layout: `"refs"` or `"columns"`, or None if no spec is left.
        shardlen: The length of the longest shard, or None for a plain dataset.
    """

    def __init__(self, dataset: AnyPath) -> None:
        self.report = Report()
        self._folders = check_files(as_path(dataset), self.report)
        self._measured = [folder for folder in self._folders if folder.bags]
        self.layout: Literal["refs", "columns"] | None = None
        if self._measured:
            self.layout = "refs" if self._measured[0].refs else "columns"
        sharded = self._folders[0].number is not None
        self.shardlen = max(1, *(folder.length for folder in self._folders)) if sharded else None

    def current_spec(self) -> Spec:
        """Return the spec of what `check` gives to `keep`: an early `int(4)` becomes `int`."""
        spec = dict(self.report.spec)
        for key, type_name in spec.items():
            early = (_early_codec(folder, key) for folder in self._measured)
            if codec := next(filter(None, early), None):
                spec[key] = codec.name + type_name.removeprefix(TypeName(type_name).item)
        return spec

    def check(
        self,
        decoders: Decoders = codecs.decoders,
        *,
        keep: Callable[[dict[str, Any]], object] | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Report:
        """Read every record in order, going on past damage, and return the report. Call it once.

        Args:
            decoders: As for `granular.open`. With None, values are not decoded.
            keep: Called with each sound datapoint, as records for a writer without encoders.
            progress: Called with the bytes checked so far, and their total.
        """
        report, done = self.report, 0
        bags = (each.bag for folder in self._folders for each in folder.bags.values())
        total = sum(bag.size for bag in bags if bag)

        def advance(nbytes: int) -> None:
            nonlocal done
            done = min(done + nbytes, total)
            if progress:
                progress(done, total)

        with ThreadPoolExecutor(cores()) as pool:
            for folder in self._folders:
                if folder.bags and not folder.lost:
                    checker = RecordChecker(folder, report.length, report, decoders, pool, advance)
                    for spans in checker.check():
                        if keep:
                            for datapoint in _datapoints(folder, spans):
                                keep(datapoint)
                else:
                    indices = range(report.length, report.length + folder.length)
                    for key, fault in [(None, folder.lost)] if folder.lost else folder.faults:
                        report.add(Damage(indices or range(0), key, folder.number, *fault))
                    report.damaged += folder.length
                report.length += folder.length
        advance(total)
        return report


def _early_codec(folder: AuditedFolder, key: str) -> codecs.Codec | None:
    """Return the codec of a bag from an early release of Granular, if it is one."""
    if not (bag := folder.bags[key].bag) or not bag.leading_zero:
        return None
    codec = try_codec(key, folder.spec[key], codecs.decoders, early=True)
    return None if isinstance(codec, str) else codec


def _converter(folder: AuditedFolder, key: str) -> Callable[[bytes], bytes] | None:
    """Early integers and arrays have other bytes than ours, and would be misread among them."""
    return upgrader(key, folder.spec[key]) if _early_codec(folder, key) else None


def _datapoints(folder: AuditedFolder, spans: Spans) -> Iterator[dict[str, Any]]:
    columns = [
        in_order.values(folder.bags[key].bag, type_name, spans, key, _converter(folder, key))
        for key, type_name in folder.spec.items()
    ]
    return (dict(zip(folder.spec, row, strict=True)) for row in zip(*columns, strict=True))
