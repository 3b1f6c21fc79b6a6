"""Granular's own importers, and the hook through which plugins add more."""

from granular.importing.importer import Importer
from granular.plugins import Hook


def _own() -> list[Importer]:
    """Load the formats, each of which imports its library only when it reads."""
    from granular.importing.formats import arrow, csv, folders, jsonl, webdataset, zarr

    modules = arrow, csv, folders, jsonl, webdataset, zarr
    return [importer for module in modules for importer in module.IMPORTERS]


installed_importers = Hook("importers", Importer, own=_own)
"""Returns the `Registry` of Granular's own importers and those of plugins."""
