"""List the types and import formats that can be used here."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from bagfile.format import zstd
from granular.codecs import Codec, compression
from granular.codecs.tables import _PACKAGES
from granular.plugins import Registry, registry
from granular.tools.values import no_codec


def codecs() -> dict[str, list[dict[str, Any]]]:
    """Return the `types` and the `importers`, each with its name, package and any problem."""
    types, importers = registry("codecs"), registry("importers")
    rows = _rows(types, _prepare)
    rows.append(_row(compression.SUFFIX, "granular-core", _problem(zstd.library)))
    for name, package in _PACKAGES.items():
        if name not in types.owners:
            rows.append(_row(name, package, no_codec(name)))
    return {"types": rows, "importers": _rows(importers, _load)}


def _prepare(codec: Codec) -> None:
    if codec.prepare:
        codec.prepare("decode")
        codec.prepare("encode")


def _load(importer: Any) -> None:
    """Split no files, for which an importer loads its library. A plugin may refuse that too."""
    try:
        list(importer.split([]))
    except ImportError:
        raise
    except Exception:
        return


def _rows(found: Registry, check: Callable[[Any], None]) -> list[dict[str, Any]]:
    rows = []
    for name, owners in found.owners.items():
        packages = ", ".join(re.sub(r".* from the package (.*)\)", r"\1", o) for o in owners)
        problem = found.clashes.get(name) or _problem(partial(check, found.usable[name]))
        rows.append(_row(name, packages, problem))
    return rows


def _problem(check: Callable[[], object]) -> str | None:
    try:
        check()
    except Exception as error:  # One broken plugin must not hide the others.
        return str(error) or type(error).__name__
    return None


def _row(name: str, package: str, problem: str | None) -> dict[str, Any]:
    return {"name": name, "package": package, "installed": problem is None, "problem": problem}
