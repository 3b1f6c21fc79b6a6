"""What a dataset layer needs to keep several bags in a folder, without knowing their bytes.

granular-core is built on these names, and so pins bagfile's minor version. Other programs use
those of `bagfile` and `bagfile.storage`.

`BagFiles` names a bag's files, and `Bag.measure` takes a snapshot of them. `open_bags` reads
snapshots, `audit` and `scan` read past damage, and a `GroupWriter` commits rows to several bags.
"""

# All that is imported here is exported.
# ruff: noqa: F401
# mypy: implicit-reexport

from bagfile.format.names import FOLDER_LOCK, BagFiles
from bagfile.format.view import SALVAGE, check_size
from bagfile.indices import clip, is_single, many_indices, one_index
from bagfile.read.audit import Audit, Fault, Piece, audit, scan
from bagfile.read.bags import Bags, take_together
from bagfile.read.opening import open_bags
from bagfile.read.snapshot import Bag
from bagfile.storage.filesystem import copy_access, exchange, is_private
from bagfile.write.group import GroupWriter
from bagfile.writer import as_bytes, as_records, confirm_append
