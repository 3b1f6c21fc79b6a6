"""The only calls that go from a lower layer to a higher one. `wiring` connects them.

Each exists because Python or PyTorch hands control to a value, or to the code for one construct,
and what to do next is known only further up.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

dispatch: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # Runs an op on any values.
call: Callable[..., Any]  # Calls a function as rewritten code would.
rewritten: Callable[[FunctionType], Callable[..., Any]]  # Gives a function's rewritten form.
resume: Callable[..., Any]  # Runs a function on some lanes, even after their call has ended.
merge: Callable[..., Any]  # Joins the values of disjoint sets of examples.
merge_column: Callable[..., Any]  # Joins a list that has a value for each example.
read_flag: Callable[..., Any]  # Gives each example's `requires_grad`, `grad` or the like.
set_gradient: Callable[[Any, Any], None]  # Assigns `grad` for the running examples.
deep_copy: Callable[..., Any]  # Copies a batch, with the aliases among those copied together.
refresh_view: Callable[[Any], None]  # Recomputes a view from its parent.
compiler: Callable[..., Any]  # Makes the `compiler` of a `CallState`.
install_patches: Callable[[], None]  # Called whenever a user builds a batch.


def connect(**functions: Callable[..., Any]) -> None:
    globals().update(functions)
