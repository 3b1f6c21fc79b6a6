"""Variables that may lack a value, and those that an inner scope assigns, as by `global`."""

import sys
from collections.abc import Callable
from types import CellType
from typing import Any

from matchbox.errors import user_line
from matchbox.flow import ledger
from matchbox.flow.expressions import passing
from matchbox.flow.forking import LocalDict
from matchbox.flow.implicit import augment
from matchbox.flow.objects import is_present
from matchbox.flow.paths import active
from matchbox.flow.per_group import blend, owners, rebind_outer
from matchbox.merge import UNSET, merge
from matchbox.outside import assignments, journal
from matchbox.state.call import CALL
from matchbox.state.lanes import diverged
from matchbox.state.raising import abandon, attempt, go_on
from matchbox.tracking import ownership
from matchbox.tracking.provenance import is_from_sizes
from matchbox.values.grouped import Grouped
from matchbox.values.lists import Entries
from matchbox.values.number import Number


def bound(value: Any, name: str, free: bool = False) -> Any:
    """The value of a variable that may not have been assigned."""
    if is_present(value) is not True:
        lanes, kind = active(), NameError if free else UnboundLocalError
        error = kind(f"{user_line()}: {name} is used before it has a value.")
        if value is UNSET:
            raise error
        if not abandon(error, lanes - value._lanes):
            value._lanes.require(lanes)
        go_on(lanes)
    return value


def variables(found: dict[str, Any]) -> Any:
    """`locals()` without our own variables. Each example has those that it has assigned."""
    result = LocalDict()
    for name, value in found.items():
        if not name.startswith("_mb_") and (having := passing(is_present(value))):
            attempt(having, result.__setitem__, name, value)
    return result


def declare(variables: Callable[[], Any]) -> None:
    """Note that the running examples each have their own of the variables that a lambda reads."""
    scope = ownership.current()
    for cell in variables.__closure__ or ():
        if scope is not None:
            scope.cells[id(cell)] = cell, active()


def before_global(name: str) -> None:
    """Before a statement that assigns a global."""
    variables, record = sys._getframe(1).f_globals, journal.current()
    change = record.change(variables, name, None) if record else None
    if change and CALL.get().books is None and diverged():
        change.before = variables.get(name, UNSET)  # Only its value can tell if it is a cache.
    else:
        rebind_outer(name, variables)


def after_global(name: str) -> None:
    variables, record = sys._getframe(1).f_globals, journal.current()
    value, looked = variables.get(name, UNSET), assignments.have_read(name)
    if looked:
        journal.read(variables, name)
    change = record.change(variables, name, None) if record else None
    if change and CALL.get().books is None and (others := owners(variables)):
        sized = is_from_sizes(value) and type(value) in (int, Number)
        if not sized and not journal.is_table(value):
            ledger.put(variables, (name,), change.before)
            rebind_outer(name, variables)
        variables[name] = blend(others, change.before, value)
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
        if known is None:
            rebind_outer(name := self._read.__code__.co_freevars[0], self._cell)
            if assignments.have_read(name):
                journal.read(self._cell, "cell_contents")
            journal.write(self._cell, "cell_contents", value, setattr)
        elif others := known[1] - active():
            merged = merge([(active(), value), (others, self._read())])
        self._cell.cell_contents = merged
        return value


class Latest:
    """Assigns the variables of a comprehension that closures read, as `self[lambda: name] = x`.

    A step sees its own item. Afterwards, each example sees the last item that it had.
    """

    def __init__(self) -> None:
        self._cells: dict[int, tuple[CellType, Entries]] = {}

    def __setitem__(self, variable: Any, item: Any) -> None:
        cell, lanes = variable.__closure__[0], active()
        _, groups = self._cells.setdefault(id(cell), (cell, []))
        groups[:] = [
            (part - lanes if part.bits & lanes.bits else part, old)
            for part, old in groups
            if part.bits & ~lanes.bits
        ]
        groups += item._within(lanes) if type(item) is Grouped else [(lanes, item)]
        cell.cell_contents = item

    def after(self, entries: Entries) -> Entries:
        for cell, groups in self._cells.values():
            if len(groups) > 1:  # Not merged, since most closures are dead by now.
                cell.cell_contents = Grouped(groups.copy())
        return entries
