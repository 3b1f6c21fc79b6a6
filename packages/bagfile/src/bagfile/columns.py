"""What a dataset layer needs to keep several bags in a folder, without knowing their bytes.

This is the seam between bagfile and granular-core, which pins the minor version that it needs.
Programs use the names that `bagfile` exports.
"""

from bagfile.appender import Tip
from bagfile.checked import SALVAGE, check_size
from bagfile.disk import copy_access, replacing
from bagfile.files import (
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
from bagfile.group import GroupWriter, by_column
from bagfile.indices import clip, is_single, many_indices, one_index
from bagfile.layout import FOLDER_LOCK, BagFiles
from bagfile.mapped import MappedBags
from bagfile.outputs import Lock, is_held
from bagfile.reader import Bags, open_bags
from bagfile.records import Ints
from bagfile.remote.bags import RemoteBags
from bagfile.remote.calls import concurrently, requests_made, stops
from bagfile.remote.pages import run_together
from bagfile.remote.path import StorePath
from bagfile.snapshot import Bag
from bagfile.spool import SCRATCH
from bagfile.upload import Upload, put_in_parts
from bagfile.uploader import Uploader
from bagfile.writer import as_bytes, confirm_append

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
