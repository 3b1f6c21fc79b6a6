"""Find the installed codecs, on first use."""

import sys
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

import pluggy

from granular.codecs.codec import Codec


class _Hooks:
    @pluggy.HookspecMarker("granular")
    def granular_codecs(self) -> Any:
        """Return a list of `Codec`."""


@dataclass
class Registry:
    """The usable codecs by name, and reports on those that are not."""

    codecs: dict[str, Codec] = field(default_factory=dict)
    clashes: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    _owners: dict[str, list[str]] = field(default_factory=dict)

    def add(self, codec: Codec, owner: str) -> None:
        """Add a codec. A name with two claims goes to neither, as their bytes may differ."""
        name = codec.name
        if self.codecs.get(name) == codec:
            return
        owners = self._owners.setdefault(name, [])
        owners.append(owner)
        if len(owners) == 1:
            self.codecs[name] = codec
            return
        self.codecs.pop(name, None)
        self.clashes[name] = (
            f"The type {name!r} is claimed by {' and by '.join(owners)}. Uninstall all but one, "
            "or choose by passing your own encoders and decoders."
        )


_published: dict[str, Registry] = {}
_thread = threading.local()


def registry() -> Registry:
    """Return what is installed, and warn once about plugins that fail or clash.

    There is no lock, as one held across imports can deadlock with theirs, or with a fork.
    Threads that arrive together each search, and all use the first result.
    """
    if _published:
        return _published["registry"]
    # A plugin that builds on other codecs while it loads sees those loaded before it.
    found: Registry | None = getattr(_thread, "registry", None)
    if found is not None:
        return found
    found = _thread.registry = Registry()
    try:
        complete = _search(found)
    finally:
        _thread.registry = None
    if not complete:
        return found
    if _published.setdefault("registry", found) is found:
        for report in [*found.failures, *found.clashes.values()]:
            warnings.warn(report, RuntimeWarning, stacklevel=2)
    return _published["registry"]


def _search(found: Registry) -> bool:
    """Load every plugin, and return False if one could not be asked yet."""
    from importlib.metadata import entry_points

    from granular.codecs import builtin

    for codec in _ask(builtin):
        found.add(codec, "granular-core")
    complete = True
    for entry in sorted(entry_points(group="granular"), key=lambda e: (e.name, e.value)):
        owner = f"the plugin {entry.name!r}"
        try:
            codecs = _ask(entry.load())
        except (Exception, SystemExit) as error:
            if _importing(entry.value.partition(":")[0].strip()):
                complete = False
                continue
            found.failures.append(
                f"Granular could not load {owner} ({_origin(entry)}): "
                f"{type(error).__name__}: {str(error).rstrip('.')}. Repair or uninstall it."
            )
        else:
            for codec in codecs:
                found.add(codec, f"{owner} ({_origin(entry)})")
    return complete


def _origin(entry: Any) -> str:
    return f"{entry.value}, from the package {entry.dist.name}"


def _importing(module: str) -> bool:
    """Tell whether a module or its package is half imported, as when it began the search."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    package = module.rpartition(".")[0]
    return getattr(spec, "_initializing", False) or (package != "" and _importing(package))


def _ask(plugin: object) -> list[Codec]:
    """Call one plugin's hook, in a manager of its own so that its faults stay its own."""
    manager = pluggy.PluginManager("granular")
    manager.add_hookspecs(_Hooks)
    manager.register(plugin)
    manager.check_pending()
    if not manager.hook.granular_codecs.get_hookimpls():
        raise TypeError("it has no granular_codecs() function marked with @granular.hookimpl")
    codecs: list[Codec] = []
    for result in manager.hook.granular_codecs() or [None]:
        if not isinstance(result, list | tuple) or not all(isinstance(c, Codec) for c in result):
            raise TypeError(f"granular_codecs() must return a list of Codec, not {result!r}")
        codecs += result
    return codecs
