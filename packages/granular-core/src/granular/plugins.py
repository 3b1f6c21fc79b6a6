"""Find what the installed plugins offer, on first use.

A plugin is a module named in the entry-point group `granular`, with a function for each hook
that it serves. `granular.codecs` and `granular.importing` each declare one `Hook`.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import pluggy

__all__ = ["Hook", "Registry", "hookimpl"]

hookimpl = pluggy.HookimplMarker("granular")
"""Marks a plugin's `granular_codecs()` or `granular_importers()` function."""

_CORE = "granular-core"
_CLASHES = {
    "codecs": "The type {}, or choose by passing your own encoders and decoders.",
    "importers": "The format {}.",
}


class _HookSpecs:
    @pluggy.HookspecMarker("granular")
    def granular_codecs(self) -> Any:
        """Return a list of `Codec`."""

    @pluggy.HookspecMarker("granular")
    def granular_importers(self) -> Any:
        """Return a list of `Importer`."""


Item = TypeVar("Item")  # A codec or an importer. Each has a `name`.


@dataclass
class Registry(Generic[Item]):
    """What is installed for one hook.

    Attributes:
        usable: The codecs or importers, by name.
        packages: The packages that claim each name.
        clashes: A message for each name that several claim. Such a name is not usable.
        failures: A message for each plugin that could not be loaded.
    """

    usable: dict[str, Item] = field(default_factory=dict)
    packages: dict[str, list[str]] = field(default_factory=dict)
    clashes: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


class Hook(Generic[Item]):
    """One kind of thing that plugins offer. Call it to get the `Registry` of what is installed.

    Args:
        kind: The hook's name, without `granular_`.
        item_class: The class of what plugins return.
        own: Granular's own items, or a function that returns them.
    """

    def __init__(
        self,
        kind: Literal["codecs", "importers"],
        item_class: type[Item],
        own: Iterable[Item] | Callable[[], Iterable[Item]],
    ) -> None:
        self._kind, self._item_class, self._own = kind, item_class, own
        self._finished: list[Registry[Item]] = []
        self._thread = threading.local()

    def __call__(self) -> Registry[Item]:
        """Return what is installed, and warn once about plugins that fail or clash.

        There is no lock, as one held across imports can deadlock with theirs, or with a fork.
        Threads that arrive together each search, and all use the first result.
        """
        if self._finished:
            return self._finished[0]
        # A plugin that builds on other codecs while it loads sees those loaded before it.
        found: Registry[Item] | None = getattr(self._thread, "searching", None)
        if found is not None:
            return found
        found = self._thread.searching = Registry()
        try:
            complete = self._search(found)
        finally:
            self._thread.searching = None
        if not complete:
            return found
        self._finished.append(found)
        if self._finished[0] is found:
            for report in [*found.failures, *found.clashes.values()]:
                warnings.warn(report, RuntimeWarning, stacklevel=2)
        return self._finished[0]

    def _search(self, found: Registry[Item]) -> bool:
        """Load every plugin, and return False if one could not be asked yet."""
        from importlib.metadata import entry_points

        claims: dict[str, list[str]] = {}

        def add(items: Iterable[Any], package: str, owner: str) -> None:
            for item in items:
                name = item.name
                if found.usable.get(name) == item:
                    continue
                found.packages.setdefault(name, []).append(package)
                claims.setdefault(name, []).append(owner)
                if len(claims[name]) == 1:
                    found.usable[name] = item
                    continue
                # A name with two claims goes to neither, as their results may differ.
                found.usable.pop(name, None)
                found.clashes[name] = _CLASHES[self._kind].format(
                    f"{name!r} is claimed by {' and by '.join(claims[name])}. Uninstall all but one"
                )

        add(self._own() if callable(self._own) else self._own, _CORE, _CORE)
        complete = True
        for entry in sorted(entry_points(group="granular"), key=lambda e: (e.name, e.value)):
            package = entry.dist.name if entry.dist else entry.name
            owner = f"the plugin {entry.name!r} ({entry.value}, from the package {package})"
            try:
                items = self._ask(entry.load())
            except (Exception, SystemExit) as error:
                if _is_being_imported(entry.value.partition(":")[0].strip()):
                    complete = False
                    continue
                found.failures.append(
                    f"Granular could not load {owner}: "
                    f"{type(error).__name__}: {str(error).rstrip('.')}. Repair or uninstall it."
                )
            else:
                add(items, package, owner)
        return complete

    def _ask(self, plugin: object) -> list[Item]:
        """Call one plugin's hook, in a manager of its own so that its faults stay its own."""
        manager = pluggy.PluginManager("granular")
        manager.add_hookspecs(_HookSpecs)
        manager.register(plugin)
        manager.check_pending()
        if not manager.get_hookcallers(plugin):
            raise TypeError(
                "it has no granular_codecs() or granular_importers() function marked with "
                "@granular.hookimpl"
            )
        hook, wanted = getattr(manager.hook, f"granular_{self._kind}"), self._item_class
        if not hook.get_hookimpls():
            return []
        items: list[Item] = []
        for result in hook() or [None]:  # pluggy leaves out a result of None.
            if not (
                isinstance(result, list | tuple) and all(isinstance(i, wanted) for i in result)
            ):
                raise TypeError(
                    f"{hook.name}() must return a list of {wanted.__name__}, not {result!r}"
                )
            items += result
        return items


def _is_being_imported(module: str) -> bool:
    """Tell whether a module or its package is half imported, as when it began the search."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    package = module.rpartition(".")[0]
    return getattr(spec, "_initializing", False) or (package != "" and _is_being_imported(package))
