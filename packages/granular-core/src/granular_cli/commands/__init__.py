"""One module for each subcommand, imported only when that is run.

To add a command, write its module and list it in `COMMANDS`:

- The module's docstring is its `--help` text, and ends with `example:` and some commands.
- `add_arguments(parser)` declares its arguments.
- `run(args)` calls one function of `granular.tools`. It prints with `terminal.say`, draws with
  `terminal.progress`, and fails by raising: the error becomes one line on stderr.
"""

import importlib
import keyword
from types import ModuleType

# Each command's line in `granular --help`.
COMMANDS = {
    "import": "make a dataset of files",
    "info": "print a dataset's length, keys and sizes",
    "show": "print one datapoint",
    "stats": "print and store the statistics of some keys",
    "view": "show a dataset on a page in your browser",
    "verify": "check everything, and copy what is sound",
    "export": "write a dataset as JSON Lines or Parquet",
    "index": "write a sharded dataset's list of shards",
    "codecs": "list the types and import formats",
}


def load(name: str) -> ModuleType:
    """Import a command's module, whose name ends in `_` if the command's is a keyword."""
    return importlib.import_module(f"{__name__}.{name}{'_' if keyword.iskeyword(name) else ''}")
