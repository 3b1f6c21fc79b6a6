"""Variables that an inner scope assigns: `nonlocal`, and `:=` in a part that may be skipped."""

from collections.abc import Callable
from types import CellType
from typing import Any

from matchbox import aliases
from matchbox.flow.apart import rebind_outer
from matchbox.flow.implicit import augment
from matchbox.flow.paths import active
from matchbox.merge import UNSET, merge


def own(variables: Callable[[], Any]) -> None:
    """Note that the running examples each have their own of the variables that a lambda reads."""
    state = aliases.PLAIN.get()
    for cell in variables.__closure__ or ():
        if state is not None:
            state.cells[id(cell)] = cell, active()


class Cell:
    """Stands for the variable that a lambda reads, as the target `Cell(lambda: name).value`."""

    def __init__(self, variable: Any) -> None:
        self._cell: CellType = variable.__closure__[0]
        self._read = variable

    @property
    def value(self) -> Any:
        return augment(self._read())

    @value.setter
    def value(self, value: Any) -> None:
        self.assign(value)

    @value.deleter
    def value(self) -> None:
        self.assign(UNSET)

    def assign(self, value: Any) -> Any:
        state, merged = aliases.PLAIN.get(), value
        known = state.cells.get(id(self._cell)) if state else None
        if known is None:
            rebind_outer(self._read.__code__.co_freevars[0])
        elif others := known[1] - active():
            merged = merge([(active(), value), (others, self._read())])
        self._cell.cell_contents = merged
        return value
