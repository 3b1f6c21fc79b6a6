"""What is put around other libraries, which would take a batch for a tensor of one example.

Like PyTorch's patches, these wait until a batch is built. A library is never imported for them.
"""

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from matchbox import patches, private
from matchbox.trainers import accelerate, lightning, metrics

_WAITING: dict[str, Callable[[Any], None]] = {
    "accelerate": accelerate.adapt,
    "lightning.pytorch": lightning.adapt,
    "pytorch_lightning": lightning.adapt,
    "torchmetrics": metrics.adapt,
}
_LOCK = threading.Lock()
_started = False


class _Finder:
    """Adapts a library at the end of its import."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _WAITING:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        loader: Any = spec and spec.loader
        if loader:
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                _adapt(module.__name__)

            loader.exec_module = exec_module
        return spec


def _adapt(name: str) -> None:
    if sys.modules.get(name) and (adapt := _WAITING.pop(name, None)):
        adapt(sys.modules[name])


@private.never_compiled
def install() -> None:
    """Patch PyTorch and the libraries that are imported, and the others once they are."""
    global _started
    patches.install()
    with _LOCK:
        if not _started:
            _started = True
            sys.meta_path.insert(0, _Finder())
            for name in list(_WAITING):
                _adapt(name)
