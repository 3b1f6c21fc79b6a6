"""Write a dataset in one folder: a spec, and a bag for each key."""

from collections.abc import Mapping
from typing import Any

from bagfile.columns import (
    AnyPath,
    StorePath,
    Uploader,
    as_path,
    confirm_append,
)
from granular import codecs
from granular.datasets.format.shard_folders import home_of
from granular.datasets.format.spec import Mark
from granular.datasets.write.binding import Binder, as_json
from granular.datasets.write.bucket import SpooledFolder, open_dataset
from granular.datasets.write.encoding import Encoders, Options, Row
from granular.datasets.write.folder import FolderWriter, Layout, existing_refs, wants_refs
from granular.datasets.write.writer import Writer


class DatasetWriter(Writer):
    """Appends datapoints to a dataset. What it has flushed survives a kill.

    Only `close`, or the end of a `with` block that did not raise, finishes the dataset.

    At a URL, only `close` stores the dataset, and a dataset that exists is refused. Until then it
    is on the local disk, where `append=True` finds it after a kill or an exception.

    Args:
        directory: A path, a bucket's URL, or a path object of your own. Missing folders are made.
        spec: The type of each key, such as `{"label": "int", "frames": "jpg[]"}`.
        encoders: From type name to a function that gives bytes. By default the installed
            codecs; None takes values that are bytes already.
        options: Each key's options for its encoder, such as `{"frames": {"quality": 90}}`.
        attrs: Attributes for `reader.attrs`, of JSON's types or arrays.
        append: Continue a dataset that has datapoints, or finish one whose writer stopped.
        layout: `"refs"`, which Granular 0.21 reads and sequences need, or `"columns"`, which
            Granular 0.24 reads. By default, columns unless the spec has a sequence.
        checksums: Write a checksum file beside each bag, and the manifest.
        repair: Drop what another program's interrupted write, or a loss of power, left half done.
    """

    def __init__(
        self,
        directory: AnyPath,
        spec: Mapping[str, str],
        encoders: Encoders = codecs.encoders,
        *,
        options: Options = None,
        attrs: Mapping[str, Any] | None = None,
        append: bool = False,
        layout: Layout | None = None,
        checksums: bool = True,
        repair: bool = False,
    ) -> None:
        super().__init__(spec, encoders, options, attrs)
        directory = as_path(directory)
        wants_refs(self._spec, layout)
        self._uploader, self._binder = None, None
        self._folder: FolderWriter | SpooledFolder
        home, self._number = home_of(directory)
        if isinstance(directory, StorePath):
            if home.sharded:
                raise ValueError(
                    f"{directory} would be a shard that the manifest of {home.directory} lacks. "
                    f"Use ShardedDatasetWriter there, with shardstart={self._number}."
                )
            self._uploader = Uploader(self, directory, "dataset", all_or_nothing=True)
            mark = Mark.PLAIN if checksums else Mark.NONE
            self._folder = open_dataset(self._uploader, directory, self._spec, layout, mark, append)
            self.attrs = self._folder.earlier_attrs | self.attrs
        else:
            self._binder = binder = Binder(self, home, self._number, 1, checksums)
            with binder.guard():
                own = binder.survey([self._number], self._spec, repair).get(self._number)
                confirm_append(directory, own.length if own else 0, append)
                refs = wants_refs(self._spec, layout)
                refs = existing_refs(directory, own.spec, self._spec, layout) if own else refs
                binder.begin(self._spec, refs)
                mark = binder.mark
                self._folder = FolderWriter(directory, self._spec, layout, checksums, repair, mark)
            self._folder.group.close_with(self)
            self.attrs = binder.attrs | self.attrs
        self._group, self._row_bytes = self._folder.group, self._folder.row_bytes
        self._found = len(self._group)

    @property
    def size(self) -> int:
        return self._group.size

    def __len__(self) -> int:
        return len(self._group)

    def _add(self, row: Row, nbytes: int, flush: bool) -> int:
        return self._group.append(row, nbytes + self._row_bytes, flush)

    def flush(self, sync: bool = False) -> None:
        if self._uploader and sync:
            self._uploader.sync()
        self._group.flush(sync)

    def _close(self, error: BaseException | None) -> None:
        was_closed, self.closed = self.closed, True
        if self._uploader and isinstance(self._folder, SpooledFolder):
            if error:
                self._uploader.interrupt(error)
            elif not was_closed:
                self._folder.attrs = as_json(self.attrs)
            self._uploader.close()
        elif (binder := self._binder) and not was_closed and not self._group.inherited:
            with binder.closing(lambda: len(self) == self._found):
                self._group.close()
                if not error:
                    binder.finish({self._number: binder.measure(self._number)}, self.attrs)
