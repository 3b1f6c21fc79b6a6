"""List the types and import formats that can be used here."""

from collections.abc import Callable
from typing import Any

from bagfile import zstd
from granular.codecs import Codec, absent_codecs, installed_codecs
from granular.importing import installed_importers
from granular.plugins import Registry


def codecs() -> dict[str, list[dict[str, Any]]]:
    """Return a dict that lists the installed `types` and `importers`.

    Each entry has a name, a package, and any problem, such as a missing library.
    """
    rows = _rows(installed_codecs(), _prepare)
    rows.append(_row("+zstd", "granular-core", _problem(zstd.library)))
    rows += [_row(name, "granular-codecs", advice) for name, advice in absent_codecs().items()]
    return {"types": rows, "importers": _rows(installed_importers(), _load)}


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


def _rows(found: Registry[Any], check: Callable[[Any], None]) -> list[dict[str, Any]]:
    rows = []
    for name, packages in found.packages.items():
        problem = found.clashes.get(name) or _problem(check, found.usable[name])
        rows.append(_row(name, ", ".join(packages), problem))
    return rows


def _problem(check: Callable[..., object], *arguments: Any) -> str | None:
    try:
        check(*arguments)
    except Exception as error:  # One broken plugin must not hide the others.
        return str(error) or type(error).__name__
    return None


def _row(name: str, package: str, problem: str | None) -> dict[str, Any]:
    return {"name": name, "package": package, "installed": problem is None, "problem": problem}
