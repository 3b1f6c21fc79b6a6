"""What a dataset layer needs to keep several bags in a folder, without knowing their bytes.

This is the seam between bagfile and granular-core, which pins the minor version that it needs.
Programs use the names that `bagfile` exports.
"""

from bagfile.cloud.bags import RemoteBags
from bagfile.cloud.calls import concurrently, requests_made, stops
from bagfile.cloud.pages import run_together
from bagfile.cloud.path import StorePath
from bagfile.cloud.spool import SCRATCH
from bagfile.cloud.upload import Upload, put_in_parts
from bagfile.cloud.uploader import Uploader
from bagfile.format.checked import SALVAGE, check_size
from bagfile.format.layout import FOLDER_LOCK, BagFiles
from bagfile.indices import clip, is_single, many_indices, one_index
from bagfile.read.mapped import MappedBags
from bagfile.read.reader import Bags, open_bags
from bagfile.read.snapshot import Bag
from bagfile.records import Ints
from bagfile.storage.disk import copy_access, replacing
from bagfile.storage.files import (
    AnyPath,
    as_path,
    file_size,
    is_file,
    is_local,
    is_path_object,
    make_folder,
    on_disk,
    read_file,
    remove_drafts,
    sync_folder,
    write_file,
)
from bagfile.storage.outputs import Lock, is_held
from bagfile.write.appender import Tip
from bagfile.write.group import GroupWriter, by_column
from bagfile.write.writer import as_bytes, confirm_append

__all__ = [
    "FOLDER_LOCK",
    "SALVAGE",
    "SCRATCH",
    "AnyPath",
    "Bag",
    "BagFiles",
    "Bags",
    "GroupWriter",
    "Ints",
    "Lock",
    "MappedBags",
    "RemoteBags",
    "StorePath",
    "Tip",
    "Upload",
    "Uploader",
    "as_bytes",
    "as_path",
    "by_column",
    "check_size",
    "clip",
    "concurrently",
    "confirm_append",
    "copy_access",
    "file_size",
    "is_file",
    "is_held",
    "is_local",
    "is_path_object",
    "is_single",
    "make_folder",
    "many_indices",
    "on_disk",
    "one_index",
    "open_bags",
    "put_in_parts",
    "read_file",
    "remove_drafts",
    "replacing",
    "requests_made",
    "run_together",
    "stops",
    "sync_folder",
    "write_file",
]
