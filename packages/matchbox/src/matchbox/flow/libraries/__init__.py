"""Handlers for the builtins and library calls that cannot take per-example values as they are.

Importing this package enters them all in `flow.calls.tables`.
"""

from matchbox.flow.libraries import aggregates, builtins, cells, collections, flex  # noqa: F401, I001
from matchbox.flow.libraries import functools, iteration, layers, numpy, random  # noqa: F401
from matchbox.flow.libraries import stdlib, torch  # noqa: F401
