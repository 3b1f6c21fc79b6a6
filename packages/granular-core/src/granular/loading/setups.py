"""What the user's code makes for itself on first use, such as a connection or a generator."""

import dis
import types
from typing import Any

from granular.loading.reach import Reach

VACANCIES = 64  # No more are watched, as each is checked after every datapoint.
_MAKERS = frozenset({"default_rng", "Generator", "RandomState", "Random"})
_TESTS = ("JUMP", "COMPARE_OP", "IS_OP", "TO_BOOL", "UNARY_NOT")


def judge(reach: Reach, step: tuple[bool, Any], inner: bool) -> tuple[bool, frozenset[str]]:
    """Say whether a worker can do without a variable, or an `inner` key or attribute of one.

    Also return its flags: the names that are assigned along with it, and only ever tested.
    """
    keyed, name = step
    bodies = [body for body in reach.bodies if body.co_name not in ("__init__", "__post_init__")]
    users = [body for body in bodies if name in (*body.co_names, *body.co_consts)]
    if not users:
        return inner, frozenset()
    optional, flags = False, set()
    bound = {x.__name__ for x in reach.objects.values() if type(x) is types.MethodType}
    for body in users:
        # Nothing may call a method such as `load`, which the script has used.
        called = body.co_name in {*reach.names, *bound, "forward"} or body.co_name[0] in "_<"
        uses = _uses(body)
        stored = {found for found, how in uses if how == "stored"}
        owner = body.co_qualname.rpartition(".")[0]
        makes = name in stored or (keyed and "setdefault" in body.co_names)
        if makes and (called or not owner or owner.endswith(">")):
            optional = True
            flags |= stored - {found for found, how in uses if how == "used"}
    tested = {found for body in bodies for found, how in _uses(body) if how == "tested"}
    return optional, frozenset(flags & tested)


def vacancies(reach: Reach) -> list[tuple[dict[str, Any], str]]:
    """Return the unset variables and attributes in which the code may put a new generator."""
    found: list[tuple[dict[str, Any], str]] = []
    if _MAKERS.isdisjoint(reach.names):
        return found
    bodies = [body for body in reach.bodies if body.co_name != "__init__"]
    names = {name for body in bodies for name, how in _uses(body) if how == "stored"}
    for space in reach.modules.values():
        found += [(space, name) for name in names if space.get(name, False) is None]
    classes = {id(owner) for owner in reach.code if isinstance(owner, type)}
    for value in reach.objects.values():
        if id(type(value)) in classes and hasattr(value, "__dict__"):
            found += [(vars(value), name) for name in names if vars(value).get(name) is None]
    return found[:VACANCIES]


def _uses(body: types.CodeType) -> list[tuple[str, str]]:
    """Return each name or constant key in a body, with what happens to it there."""
    steps = [step for step in dis.get_instructions(body) if step.opname != "EXTENDED_ARG"]
    found = []
    for number, step in enumerate(steps):
        following = [later.opname for later in steps[number + 1 : number + 4]]
        constant = step.opname == "LOAD_CONST" and isinstance(step.argval, str)
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
            constant and following[:1] == ["STORE_SUBSCR"]
        ):
            found.append((step.argval, "stored"))
        elif constant or step.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            tested = any(test in name for name in following[: 2 + constant] for test in _TESTS)
            found.append((step.argval, "tested" if tested else "used"))
    return found
