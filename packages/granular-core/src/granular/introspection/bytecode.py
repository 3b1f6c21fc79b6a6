"""What a function's instructions do with names.

Its source would be easier to read, but code from a prompt, `exec` or a pickle has none.
"""

import contextlib
import dis
import importlib.util
import types
from typing import Any, Literal

Use = Literal["stored", "tested", "used"]
_TESTS = ("JUMP", "COMPARE_OP", "IS_OP", "TO_BOOL", "UNARY_NOT")


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def imports(code: types.CodeType, space: dict[str, Any]) -> list[str]:
    """Return the modules that the import statements in a function name."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return []
    found: list[str] = []
    steps = _instructions(code)
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                name = "." * level.argval + step.argval
                name = importlib.util.resolve_name(name, space.get("__package__"))
                found += name, name.partition(".")[0]
    return found


def uses(body: types.CodeType) -> list[tuple[str, Use]]:
    """Return each name or constant key in a body, with what happens to it there."""
    steps = _instructions(body)
    found: list[tuple[str, Use]] = []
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
