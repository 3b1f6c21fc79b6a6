"""Functions that import, inspect, change and export whole datasets.

Many are also subcommands of `granular`, but the functions print nothing. Those that can take long
accept `progress`, a function that is called with the amount done and, if known, the total.
"""

import importlib
from typing import TYPE_CHECKING

# Each function is named twice: for type checkers, and with the module to import on first use.
if TYPE_CHECKING:
    from granular.datasets import index as index
    from granular.importing.engine import Imported as Imported
    from granular.importing.engine import import_data as import_data
    from granular.interchange.json_forms import jsonable as jsonable
    from granular.tools.columns import add_columns as add_columns
    from granular.tools.columns import drop_columns as drop_columns
    from granular.tools.columns import rename_columns as rename_columns
    from granular.tools.describing import info as info
    from granular.tools.describing import show as show
    from granular.tools.exporting.export import export as export
    from granular.tools.installed import codecs as codecs
    from granular.tools.key_stats import stats as stats
    from granular.tools.saving import save as save
    from granular.tools.verifying import verify as verify
    from granular.viewer import view as view

_HOMES = {
    "Imported": "granular.importing.engine",
    "add_columns": "granular.tools.columns",
    "codecs": "granular.tools.installed",
    "drop_columns": "granular.tools.columns",
    "export": "granular.tools.exporting.export",
    "import_data": "granular.importing.engine",
    "index": "granular.datasets",
    "info": "granular.tools.describing",
    "jsonable": "granular.interchange.json_forms",
    "rename_columns": "granular.tools.columns",
    "save": "granular.tools.saving",
    "show": "granular.tools.describing",
    "stats": "granular.tools.key_stats",
    "verify": "granular.tools.verifying",
    "view": "granular.viewer",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__():
        return [*globals(), *_HOMES]
