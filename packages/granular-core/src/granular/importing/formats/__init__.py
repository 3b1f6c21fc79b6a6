"""Granular's own importers, which arrive through the same hook as a plugin's."""

import importlib

from granular.codecs.codec import hookimpl
from granular.importing.importer import Importer

# Each has a list `IMPORTERS`, and imports its format's library only when it reads.
_MODULES: list[str] = [
    "arrow",
    "csv",
    "folders",
    "jsonl",
    "webdataset",
    "zarr",
]


@hookimpl
def granular_importers() -> list[Importer]:
    """Return the importers of this package."""
    modules = [importlib.import_module(f"{__name__}.{name}") for name in _MODULES]
    return [importer for module in modules for importer in module.IMPORTERS]
