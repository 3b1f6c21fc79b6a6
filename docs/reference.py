"""Write reference/api.md from the public names' docstrings, and public.txt from their signatures.

Run it after changing either. A line that changes or leaves public.txt is a break for users.
"""

import importlib
import inspect
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

PACKAGES = ("bagfile", "granular", "matchbox")
# Each public module, with the names that it offers beyond its `__all__`.
MODULES = {
    "bagfile": [],
    "bagfile.storage": [],
    "granular": ["open"],
    "granular.sources": [],
    "granular.tools": [],
    "granular.importing": [],
    "granular.ray": [],
    "granular.datasets": [],
    "granular.codecs": [],
    "granular.plugins": [],
    "granular.workers": [],
    "granular.testing": [],
    "granular.formats": [],
    "granular.loader": [],
    "granular.bag": [],
    "granular.utils": [],
    "matchbox": [],
    "matchbox.data": [],
    "matchbox.hf": [],
    "matchbox.testing": [],
    "matchbox.functional": [],
    "matchbox.test_utils": [],
}
HEAD = """# Python API

Every public name, with its docstring. Modules that are not listed are internal.
`docs/reference.py` writes this page.
"""


class Entry(NamedTuple):
    name: str
    signature: str
    doc: str | None
    level: int


class Shown(str):
    __repr__ = str.__str__


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith(PACKAGES)


def signature(thing, method=False):
    """Leave out what prints differently between Pythons: annotations, and objects as defaults."""

    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | tuple):
            default = None if default is None else Shown("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    if isinstance(thing, type):
        makers = (inspect.getattr_static(thing, name) for name in ("__init__", "__new__"))
        maker = next((getattr(m, "__func__", m) for m in makers if is_ours(m)), None)
        return signature(maker, True) if maker else ""
    if not inspect.isroutine(thing):
        return ""
    parameters = list(inspect.signature(thing).parameters.values())[method:]
    return str(inspect.Signature(map(bare, parameters)))


def members(cls, path, listed):
    """Our methods and properties, except a listed base's and bare overrides of a foreign one."""
    inherited = {name for base in cls.__mro__ if not is_ours(base) for name in dir(base)}
    for name in vars(cls) if id(cls.__mro__[1]) in listed else dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        function = getattr(member, "func", function)
        if name.startswith("_") or not is_ours(function) or not inspect.isroutine(function):
            continue
        if name not in inherited or function.__doc__:
            called = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            shown = signature(function, not isinstance(member, staticmethod)) if called else ""
            yield Entry(f"{path}.{name}", shown, inspect.getdoc(getattr(cls, name)), 4)


def own_doc(thing):
    """A class must not pass for documented by its base, nor an object by a built-in type."""
    if isinstance(thing, type):
        return thing.__doc__ and inspect.cleandoc(thing.__doc__)
    return inspect.getdoc(thing) if is_ours(thing) else None


def variable_doc(name, thing):
    """The string that follows the assignment of a table or a type alias."""
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith(PACKAGES) and vars(module).get(name) is thing:
            found = re.search(
                rf'(?m)^{name}\b.*=.*\n(?:[ )].*\n)*"""([^"]+)', inspect.getsource(module)
            )
            if found:
                return found[1]
    return None


def entries():
    seen, described = {}, {}
    # All come first, since matchbox.functional adds methods to batches.
    modules = [importlib.import_module(name) for name in MODULES]
    for module, (name, more) in zip(modules, MODULES.items(), strict=True):
        yield Entry(name, "", inspect.getdoc(module), 2)
        for key in sorted({*module.__all__, *more}):
            thing, path = getattr(module, key), f"{name}.{key}"
            if inspect.ismodule(thing) or thing is getattr(torch.nn.functional, key, None):
                continue
            if thing is getattr(torch, key, None):
                yield Entry(path, "", f"`torch.{key}`.", 3)
                continue
            if (first := seen.setdefault(id(thing), path)) != path:
                yield Entry(path, "", f"The same as `{first}`.", 3)
                continue
            yield Entry(path, signature(thing), own_doc(thing) or variable_doc(key, thing), 3)
            if is_ours(thing) and not inspect.isroutine(thing):
                for entry in members(thing if isinstance(thing, type) else type(thing), path, seen):
                    # Readers and writers share most methods, so each is described once.
                    same = entry.name.rpartition(".")[2], entry.signature, entry.doc
                    first = described.setdefault(same, entry.name)
                    short = first == entry.name or not entry.doc or "\n" not in entry.doc
                    yield entry if short else entry._replace(doc=f"As `{first}`.")


def markdown(doc):
    """Turn a docstring's `Args:` into a list, and fence its examples."""

    def bullets(section):
        items = re.sub(r"\n {8,}", " ", section[1])
        return re.sub(r"(?m)^ {4}([^:\n]+):", r"- `\1`:", items)

    doc = re.sub(r"(?m)^(?:Args|Attributes):\n((?: {4}.*\n?)+)", bullets, doc)
    return re.sub(r"(?m)^(>>> .*(?:\n.+)*)", r"```pycon\n\1\n```", doc)


def files():
    found = list(entries())
    if missing := [entry.name for entry in found if not entry.doc]:
        raise ValueError(f"These public names need a docstring: {', '.join(missing)}")
    parts = [HEAD]
    for name, call, doc, level in found:
        if level == 4:
            parts.append(f"**`{'.'.join(name.split('.')[-2:])}{call}`**: {markdown(doc)}\n")
        else:
            shown = f"`{name.rpartition('.')[2]}{call}`\n\n" if call else ""
            parts.append(f"{'#' * level} {name}\n\n{shown}{markdown(doc)}\n")
    public = "".join(f"{entry.name}{entry.signature}\n" for entry in found)
    return {"reference/api.md": "\n".join(parts), "public.txt": public}


if __name__ == "__main__":
    for name, text in files().items():
        (Path(__file__).parent / name).write_text(text, "utf-8")
