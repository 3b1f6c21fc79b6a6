"""Find the installed codecs and importers, on first use."""

import importlib
import pkgutil
import sys
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

import pluggy

# For each hook: the module with our own offer, and where to find the class of what is offered.
_KINDS = {
    "codecs": ("granular.codecs.builtin", "granular.codecs.codec:Codec"),
    "importers": ("granular.importing.formats", "granular.importing.importer:Importer"),
}


class _Hooks:
    @pluggy.HookspecMarker("granular")
    def granular_codecs(self) -> Any:
        """Return a list of `Codec`."""

    @pluggy.HookspecMarker("granular")
    def granular_importers(self) -> Any:
        """Return a list of `Importer`."""


@dataclass
class Registry:
    """What the plugins offer through one hook, by name, and reports on what is not usable."""

    kind: str
    usable: dict[str, Any] = field(default_factory=dict)
    clashes: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    owners: dict[str, list[str]] = field(default_factory=dict)

    def add(self, item: Any, owner: str) -> None:
        """Add an item. A name with two claims goes to neither, as their results may differ."""
        name = item.name
        if self.usable.get(name) == item:
            return
        owners = self.owners.setdefault(name, [])
        owners.append(owner)
        if len(owners) == 1:
            self.usable[name] = item
            return
        self.usable.pop(name, None)
        claim = f"{name!r} is claimed by {' and by '.join(owners)}. Uninstall all but one"
        self.clashes[name] = (
            f"The type {claim}, or choose by passing your own encoders and decoders."
            if self.kind == "codecs"
            else f"The format {claim}."
        )


_published: dict[str, Registry] = {}
_thread = threading.local()


def registry(kind: Literal["codecs", "importers"] = "codecs") -> Registry:
    """Return what is installed, and warn once about plugins that fail or clash.

    There is no lock, as one held across imports can deadlock with theirs, or with a fork.
    Threads that arrive together each search, and all use the first result.
    """
    if kind in _published:
        return _published[kind]
    # A plugin that builds on other codecs while it loads sees those loaded before it.
    found: Registry | None = getattr(_thread, kind, None)
    if found is not None:
        return found
    found = Registry(kind)
    setattr(_thread, kind, found)
    try:
        complete = _search(found)
    finally:
        setattr(_thread, kind, None)
    if not complete:
        return found
    if _published.setdefault(kind, found) is found:
        for report in [*found.failures, *found.clashes.values()]:
            warnings.warn(report, RuntimeWarning, stacklevel=2)
    return _published[kind]


def _search(found: Registry) -> bool:
    """Load every plugin, and return False if one could not be asked yet."""
    from importlib.metadata import entry_points

    for item in _ask(importlib.import_module(_KINDS[found.kind][0]), found.kind):
        found.add(item, "granular-core")
    complete = True
    for entry in sorted(entry_points(group="granular"), key=lambda e: (e.name, e.value)):
        owner = f"the plugin {entry.name!r}"
        try:
            items = _ask(entry.load(), found.kind)
        except (Exception, SystemExit) as error:
            if _importing(entry.value.partition(":")[0].strip()):
                complete = False
                continue
            found.failures.append(
                f"Granular could not load {owner} ({_origin(entry)}): "
                f"{type(error).__name__}: {str(error).rstrip('.')}. Repair or uninstall it."
            )
        else:
            for item in items:
                found.add(item, f"{owner} ({_origin(entry)})")
    return complete


def _origin(entry: Any) -> str:
    return f"{entry.value}, from the package {entry.dist.name}"


def _importing(module: str) -> bool:
    """Tell whether a module or its package is half imported, as when it began the search."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    package = module.rpartition(".")[0]
    return getattr(spec, "_initializing", False) or (package != "" and _importing(package))


def _ask(plugin: object, kind: str) -> list[Any]:
    """Call one plugin's hook, in a manager of its own so that its faults stay its own."""
    manager = pluggy.PluginManager("granular")
    manager.add_hookspecs(_Hooks)
    manager.register(plugin)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise TypeError(
            "it has no granular_codecs() or granular_importers() function marked with "
            "@granular.hookimpl"
        )
    hook, wanted = getattr(manager.hook, f"granular_{kind}"), pkgutil.resolve_name(_KINDS[kind][1])
    items: list[Any] = []
    for result in (hook() or [None]) if hook.get_hookimpls() else []:
        if not isinstance(result, list | tuple) or not all(isinstance(i, wanted) for i in result):
            raise TypeError(
                f"{hook.name}() must return a list of {wanted.__name__}, not {result!r}"
            )
        items += result
    return items
