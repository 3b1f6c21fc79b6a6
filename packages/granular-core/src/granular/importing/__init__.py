"""Turn files into datasets. These are the names that an importer plugin needs."""

from granular.importing.importer import Chunk, File, Importer, Option, Skipped, distinct

__all__ = ["Chunk", "File", "Importer", "Option", "Skipped", "distinct"]
