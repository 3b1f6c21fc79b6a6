"""Granular's own importers, one file or folder for each format, and the hook for plugins' ones.

To add a format, write a module that makes an `Importer`, and list that below. Like a plugin, it
uses only the public names of `granular.importing`, and imports its library only when it reads.
The modules that start with `_` are helpers for several formats.
"""

from granular.importing.importer import Importer
from granular.plugins import Hook


def _own_importers() -> list[Importer]:
    from granular.importing.formats import (
        arrow,
        coco,
        csv,
        folders,
        jsonl,
        lerobot,
        librispeech,
        webdataset,
        zarr,
    )

    return [
        *(arrow.PARQUET, arrow.ARROW),
        *(csv.CSV, csv.TSV),
        *(folders.IMAGES, folders.AUDIO, folders.VIDEO, folders.TEXT),
        *(coco.COCO, lerobot.LEROBOT, librispeech.LIBRISPEECH),
        jsonl.JSONL,
        webdataset.WEBDATASET,
        zarr.ZARR,
    ]


installed_importers = Hook("importers", Importer, own=_own_importers)
"""Returns the `Registry` of Granular's own importers and those of plugins."""
