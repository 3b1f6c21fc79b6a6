"""Batched forms of PyTorch's ops, a folder for each family. Importing this fills the table."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
