"""Variables that an inner scope assigns: `global`, `nonlocal`, `:=`, and a comprehension's."""

import sys
from collections.abc import Callable
from types import CellType
from typing import Any

from matchbox import births, journal
from matchbox.flow.apart import rebind_outer
from matchbox.flow.implicit import augment
from matchbox.flow.paths import active
from matchbox.merge import UNSET, merge
from matchbox.sequence import Entries
from matchbox.varied import Varied


def declare(variables: Callable[[], Any]) -> None:
    """Note that the running examples each have their own of the variables that a lambda reads."""
    state = births.PLAIN.get()
    for cell in variables.__closure__ or ():
        if state is not None:
            state.cells[id(cell)] = cell, active()


def before_global(name: str) -> None:
    """Before a statement that assigns a global."""
    rebind_outer(name)
    if record := journal.current():
        record.change(sys._getframe(1).f_globals, name, None)


def after_global(name: str) -> None:
    variables = sys._getframe(1).f_globals
    if journal.callers_have_read(name):
        journal.read(variables, name)
    journal.write(variables, name, variables.get(name, UNSET))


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
        state, merged = births.PLAIN.get(), value
        known = state.cells.get(id(self._cell)) if state else None
        if known is None:
            rebind_outer(name := self._read.__code__.co_freevars[0])
            if journal.callers_have_read(name):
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
        groups += item._within(lanes) if type(item) is Varied else [(lanes, item)]
        cell.cell_contents = item

    def after(self, entries: Entries) -> Entries:
        for cell, groups in self._cells.values():
            if len(groups) > 1:  # Not merged, since most closures are dead by now.
                cell.cell_contents = Varied(groups.copy())
        return entries
