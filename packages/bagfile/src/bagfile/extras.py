"""Import a library that is an extra. All our packages word its absence in this one way."""

import importlib
from typing import Any


def require(module: str, purpose: str, install: str | None = None) -> Any:
    """Import and return an optional module, or raise an `ImportError` that says what to install.

    The message says that we cannot do `purpose` without the module, and names `install`.
    """
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # soundfile raises OSError without libsndfile.
        name = module.partition(".")[0]
        raise ImportError(
            f"Cannot {purpose} without the library {name} ({error}). "
            f"Run: pip install {install or name}",
            name=name,
        ) from error
