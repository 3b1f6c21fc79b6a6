"""Batched forms of PyTorch's ops. Importing this fills the table and connects the dispatcher."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
