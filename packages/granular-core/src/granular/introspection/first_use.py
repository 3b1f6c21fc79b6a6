"""What the user's code makes for itself on first use, such as a connection or a generator."""

import types
from typing import Any

from granular.introspection import bytecode
from granular.introspection.reachable import Reach

MAX_SLOTS = 64  # No more are watched, as each is checked after every datapoint.
_MAKERS = frozenset({"default_rng", "Generator", "RandomState", "Random"})


def remade(reach: Reach, step: tuple[bool, Any], inner: bool) -> tuple[bool, frozenset[str]]:
    """Say whether a worker can do without a value, because the code makes it or never uses it.

    `step` names a variable or, with `inner`, a key or attribute of one. Also return the value's
    flags, such as `ready` in `if not ready: link, ready = connect(), True`. A worker that has to
    make the value must not get the script's flags.
    """
    keyed, name = step
    bodies = [body for body in reach.bodies if body.co_name not in ("__init__", "__post_init__")]
    users = [body for body in bodies if name in (*body.co_names, *body.co_consts)]
    if not users:
        return inner, frozenset()
    optional, flags = False, set()
    bound = {x.__name__ for x in reach.objects.values() if type(x) is types.MethodType}
    for body in users:
        # A method such as `load` does not count if only the script calls it.
        called = body.co_name in {*reach.names, *bound, "forward"} or body.co_name[0] in "_<"
        uses = bytecode.uses(body)
        stored = {found for found, how in uses if how == "stored"}
        owner = body.co_qualname.rpartition(".")[0]
        makes = name in stored or (keyed and "setdefault" in body.co_names)
        if makes and (called or not owner or owner.endswith(">")):
            optional = True
            flags |= stored - {found for found, how in uses if how == "used"}
    tested = {found for body in bodies for found, how in bytecode.uses(body) if how == "tested"}
    return optional, frozenset(flags & tested)


def generator_slots(reach: Reach) -> list[tuple[dict[str, Any], str]]:
    """Return the unset variables and attributes in which the code may put a new generator."""
    found: list[tuple[dict[str, Any], str]] = []
    if _MAKERS.isdisjoint(reach.names):
        return found
    bodies = [body for body in reach.bodies if body.co_name != "__init__"]
    names = {name for body in bodies for name, how in bytecode.uses(body) if how == "stored"}
    for space in reach.modules.values():
        found += [(space, name) for name in names if space.get(name, False) is None]
    classes = {id(owner) for owner in reach.code if isinstance(owner, type)}
    for value in reach.objects.values():
        if id(type(value)) in classes and hasattr(value, "__dict__"):
            found += [(vars(value), name) for name in names if vars(value).get(name) is None]
    return found[:MAX_SLOTS]
