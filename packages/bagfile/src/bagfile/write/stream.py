"""Extend a bag through a path object, which can do no more than write a file in order."""

from bagfile.format import checksums
from bagfile.format.layout import OpenBag
from bagfile.storage import write_file
from bagfile.storage.outputs import MemoryOutput, StreamOutput
from bagfile.write.appender import Appender, Tip


class StreamAppender(Appender):
    """Keeps the checksums, and a sealed bag's table, in memory until it finishes."""

    def open(self, bag: OpenBag | None, records: int, with_sums: bool) -> Tip:
        files = self.files
        if bag and not (
            bag.layout == self.layout == "idx"
            and (bag.table.size, bag.data.size) == (8 * records, bag.nbytes)
            and not hasattr(files.data, "fs")  # Some fsspec stores overwrite on append.
        ):
            raise ValueError(
                f"Cannot append to {files.data} through a {type(files.data).__name__}: that "
                "needs its files rewritten. Write a new shard, or append on a local disk."
            )
        if bag and bag.sums:
            self.sums = MemoryOutput(bag.sums.read(0, bag.sums.size))
        elif with_sums and not bag and files.sums is not None:
            self.sums = MemoryOutput(checksums.empty_file())
        tip = self.resume(bag, records)
        self.data = StreamOutput(files.data, tip.nbytes)
        sealed = self.layout != "idx"
        self.index = MemoryOutput() if sealed else StreamOutput(files.index, 8 * records)
        return tip

    def finish(self, tip: Tip) -> None:
        if isinstance(self.index, MemoryOutput):
            table = bytes(self.index.content[: 8 * tip.records])
            self.data.write(self.leading_zero + table, tip.nbytes)
        self.sync(tip)
        self.write_slot(tip)
        self.close()
        if isinstance(self.sums, MemoryOutput):
            write_file(self.files.sums, [bytes(self.sums.content)])
