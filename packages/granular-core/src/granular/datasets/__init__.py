"""What a tool or a plugin needs of datasets, beyond the readers and writers in `granular`.

`StoredDataset` gives a dataset's records, in parts or in order, and `DatasetAudit` checks one that
may be damaged. `EncodedColumn`, `ImportJournal` and `StagedDataset` are for jobs that write in
parallel, and `ColumnChange` for those that change columns. Our own tools, viewer, importers and
Ray jobs use nothing else.
"""

from granular.datasets.audit.dataset_audit import DatasetAudit
from granular.datasets.audit.report import Damage, Report
from granular.datasets.format.key_attrs import DECODE_OPTIONS, attrs_of_keys
from granular.datasets.format.key_codecs import Decoders, missing_codec
from granular.datasets.format.manifest import UnfinishedError
from granular.datasets.format.opening import Gap, gaps, unfinished
from granular.datasets.format.spec import check_keys
from granular.datasets.read.base import Reader, Run
from granular.datasets.read.dataset_readers import open
from granular.datasets.records.stored_dataset import StoredDataset
from granular.datasets.write.columns.change import ColumnChange
from granular.datasets.write.encoding import EncodedColumn
from granular.datasets.write.indexing import index
from granular.datasets.write.journal import ImportJournal
from granular.datasets.write.staging import StagedDataset
from granular.datasets.write.writers import DatasetWriter, ShardedDatasetWriter

__all__ = [
    "DECODE_OPTIONS",
    "ColumnChange",
    "Damage",
    "DatasetAudit",
    "DatasetWriter",
    "Decoders",
    "EncodedColumn",
    "Gap",
    "ImportJournal",
    "Reader",
    "Report",
    "Run",
    "ShardedDatasetWriter",
    "StagedDataset",
    "StoredDataset",
    "UnfinishedError",
    "attrs_of_keys",
    "check_keys",
    "gaps",
    "index",
    "missing_codec",
    "open",
    "unfinished",
]
