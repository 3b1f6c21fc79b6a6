"""The functions behind the `granular` command. None of them prints.

Long work takes `progress`, a function that is called with what is done and the total, if known.
"""

from typing import TYPE_CHECKING

from granular import lazy

# Each function is named twice: for type checkers, and with the module to import on first use.
if TYPE_CHECKING:
    from granular.importing.engine import import_data as import_data
    from granular.tools.indexing import index as index
    from granular.viewer.server import view as view

_HOMES = {
    "import_data": "granular.importing.engine",
    "index": "granular.tools.indexing",
    "view": "granular.viewer.server",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)
    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
