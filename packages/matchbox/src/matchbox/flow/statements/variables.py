"""Variables that may lack a value, and assignments to `global` and `nonlocal` ones."""

from collections.abc import Callable
from types import CellType
from typing import Any

from matchbox.errors import user_line
from matchbox.flow.containers.local import LocalDict
from matchbox.flow.effects import slots
from matchbox.flow.effects.sharing import bystanders, check_rebinding, merge_assigned
from matchbox.flow.expressions.attributes import MAY_LACK_EXAMPLES, is_present
from matchbox.flow.expressions.conditions import passing
from matchbox.flow.expressions.operators import augment
from matchbox.flow.per_group import active
from matchbox.merge import UNSET, merge
from matchbox.outside import assignments, caches, journal
from matchbox.state.call import CALL
from matchbox.state.lanes import diverged
from matchbox.state.raising import abandon, attempt, go_on
from matchbox.state.speculation import forbid, require_own
from matchbox.tracking import ownership
from matchbox.tracking.provenance import is_from_sizes
from matchbox.values.number import Number


def require_bound(value: Any, name: str, free: bool = False) -> Any:
    """The value of a variable that may not have been assigned."""
    if (type(value) in MAY_LACK_EXAMPLES or value is UNSET) and is_present(value) is not True:
        lanes, kind = active(), NameError if free else UnboundLocalError
        error = kind(f"{user_line()}: {name} is used before it has a value.")
        if value is UNSET:
            raise error
        if not abandon(error, lanes - value._lanes):
            value._lanes.require(lanes)
        go_on(lanes)
    return value


def user_locals(found: dict[str, Any]) -> Any:
    """`locals()` without our own variables. Each example has those that it has assigned."""
    result = LocalDict()
    for name, value in found.items():
        if not name.startswith("_mb_") and (having := passing(is_present(value))):
            attempt(having, result.__setitem__, name, value)
    return result


def unguarded(function: Any) -> Any:
    """`eval` and its like, which run in the caller's frame and so not through `call`."""
    forbid("runs code that cannot be rewritten")
    return function


def declare_cells(variables: Callable[[], Any]) -> None:
    """Record that the variables in a lambda's closure were made by the running examples."""
    scope = ownership.current()
    for cell in variables.__closure__ or ():
        if scope is not None:
            scope.cells[id(cell)] = cell, active()


def before_global(variables: dict[str, Any], name: str) -> None:
    """Before a statement that assigns a global."""
    forbid(f"assigns the global {name}")
    record = journal.current()
    change = record.change(variables, name, None) if record else None
    if change and CALL.get().pending is None and diverged():
        change.before = variables.get(name, UNSET)  # Only its value can tell if it is a cache.
    else:
        check_rebinding(name, variables)


def after_global(variables: dict[str, Any], name: str) -> None:
    """Record the assignment. If only some examples made it, the value must be a cache's."""
    record = journal.current()
    value, looked = variables.get(name, UNSET), assignments.have_read(name)
    if looked:
        journal.read(variables, name)
    change = record.change(variables, name, None) if record else None
    if change and CALL.get().pending is None and (others := bystanders(variables)):
        sized = is_from_sizes(value) and type(value) in (int, Number)
        if not sized and not caches.is_table(value):
            slots.put(variables, (name,), change.before)
            check_rebinding(name, variables)
        variables[name] = merge_assigned(others, change.before, value)
        change.must_be_cache = True
    journal.write(variables, name, value)


class Cell:
    """Stands for the variable that a lambda reads, as the target `Cell(lambda: name).value`."""

    def __init__(self, variable: Any) -> None:
        self._cell: CellType = variable.__closure__[0]
        self._read = variable

    @property
    def value(self) -> Any:
        journal.read(self._cell, "cell_contents")
        return augment(self._read())

    @value.setter
    def value(self, value: Any) -> None:
        self.assign(value)

    @value.deleter
    def value(self) -> None:
        self.assign(UNSET)

    def assign(self, value: Any) -> Any:
        scope, merged = ownership.current(), value
        known = scope.cells.get(id(self._cell)) if scope else None
        require_own(known and known[1], self._cell)
        if known is None:
            check_rebinding(name := self._read.__code__.co_freevars[0], self._cell)
            if assignments.have_read(name):
                journal.read(self._cell, "cell_contents")
            journal.write(self._cell, "cell_contents", value, setattr)
        elif others := known[1] - active():
            merged = merge([(active(), value), (others, self._read())])
        self._cell.cell_contents = merged
        return value
