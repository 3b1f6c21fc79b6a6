"""Let a package import what it offers on first use, so that `granular --help` needs no NumPy."""

import importlib
import sys
from collections.abc import Callable, Mapping


def exports(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`, given the module that defines each name."""
    namespace = vars(sys.modules[package])

    def get(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(homes[name])
        is_submodule = homes[name] == f"{package}.{name}"
        return namespace.setdefault(name, module if is_submodule else getattr(module, name))

    return get, lambda: sorted({*namespace, *homes})
