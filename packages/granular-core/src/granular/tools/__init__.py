"""The functions behind the `granular` command. None of them prints.

Long work takes `progress`, a function that is called with what is done and the total, if known.
"""

from typing import TYPE_CHECKING

from granular import lazy

# Each function is named twice: for type checkers, and with the module to import on first use.
if TYPE_CHECKING:
    from granular.importing.engine import import_data as import_data
    from granular.tools.exporting import export as export
    from granular.tools.indexing import index as index
    from granular.tools.installed import codecs as codecs
    from granular.tools.showing import show as show
    from granular.tools.summary import info as info
    from granular.tools.verifying import verify as verify
    from granular.viewer.server import view as view

_HOMES = {
    "codecs": "granular.tools.installed",
    "export": "granular.tools.exporting",
    "import_data": "granular.importing.engine",
    "index": "granular.tools.indexing",
    "info": "granular.tools.summary",
    "show": "granular.tools.showing",
    "verify": "granular.tools.verifying",
    "view": "granular.viewer.server",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)
    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
