"""Turn files into datasets. These are the names that an importer needs.

`engine.import_data` runs an import, in these steps:

1. `discovery` finds the files, and which importer in `formats/` or a plugin claims them.
2. The importer cuts them into chunks of rows, and `survey` reads those to make a `plan`: a key
   for each column from `naming`, and a type from `inference/`.
3. `encode` reads the chunks again and makes records, which the engine writes.
"""

from granular.importing.formats import installed_importers
from granular.importing.importer import (
    Chunk,
    ColumnName,
    File,
    Importer,
    Option,
    Skipped,
    Table,
    Unused,
    distinct,
)
from granular.importing.lossless import parse_json

__all__ = [
    "Chunk",
    "ColumnName",
    "File",
    "Importer",
    "Option",
    "Skipped",
    "Table",
    "Unused",
    "distinct",
    "installed_importers",
    "parse_json",
]
