"""`torch.compile` and TorchScript. Neither can read a batch, so both are kept away from one.

Dynamo would reuse what it compiled of our frames for other ops, so it is switched off, and
`compiled_calls` shows it plain stand-ins. TorchScript would see the sizes of an empty placeholder.
"""

import importlib.machinery
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from matchbox import private
from matchbox.diagnostics import report
from matchbox.dispatch.fallback import per_example
from matchbox.entry.arguments import BatchlessTypes, first_batch
from matchbox.entry.compiled_calls import Compiler
from matchbox.entry.decorated_calls import target_of
from matchbox.errors import PACKAGE, refusal, user_line
from matchbox.masked import MaskedBatch
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, diverged
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, differs, find, lanes_for, leaves
from matchbox.values.number import Number

_BATCHLESS = BatchlessTypes()
# These lie between a caller and the user's code, so Dynamo must read them for plain tensors.
_TRACED = (
    "matchbox.patches",
    "matchbox.decorator",
    "matchbox.entry.decorated_calls",
    "matchbox.lowering.step",
)
_PLAIN = frozenset({Tensor, int, float, bool, str, type(None)})
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # Updated as by the loop.


class _AfterImport:
    """An entry of `sys.meta_path` that runs an action once a top-level package's module loads."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        load = spec.loader.exec_module

        def load_and_act(module: Any) -> None:
            load(module)
            self._action()

        spec.loader.exec_module = load_and_act
        return spec


def _hidden(package: str, path: str) -> Iterator[str]:
    for module in pkgutil.iter_modules([path]):
        name = f"{package}.{module.name}"
        if any(traced.startswith(f"{name}.") for traced in _TRACED):
            yield from _hidden(name, os.path.join(path, module.name))
        elif name not in _TRACED:
            yield name


def intercept() -> None:
    """Step in before both compilers."""
    private.intercept_scripts(_run_script, _check_assignment)

    def guard() -> None:
        private.intercept_compiled_calls(_take_over)
        # For a batch that is no argument, but made by the compiled code or found in an object.
        private.hide_from_dynamo({MaskedBatch, Number}, list(_hidden("matchbox", PACKAGE)))

    if private.DYNAMO in sys.modules:
        guard()
    else:  # It takes seconds to load.
        sys.meta_path.insert(0, _AfterImport(private.DYNAMO, guard))


def _take_over(backend: Any, target: Any, args: Any, kwargs: Any) -> Callable[[], None] | None:
    """If a compiled function meets a batch, set the compiler. Returns what ends that."""
    if ownership.current() is None and first_batch([*args, *kwargs.values()], _BATCHLESS) is None:
        return None
    if backend is not None and type(target) is FunctionType and target_of(target) is None:
        reason = "it has no @matchbox.batch, so only what it calls can be compiled"
        report.record_uncompiled(target.__name__, reason, user_line())
    return partial(CALL.reset, CALL.set(CALL.get().but(compiler=Compiler(backend, target))))


def _run_script(script: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    lanes: Lanes | None = None
    if not _PLAIN.issuperset(map(type, (*args, *kwargs.values()))) and any(
        differs(x) for x in leaves((args, kwargs)) if not isinstance(x, PerExample)
    ):
        raise refusal(
            f"The TorchScript {script.name} is given a batch inside an object. Pass the batch "
            "itself, or call the unscripted code."
        )
    if find((args, kwargs)) is not None:
        lanes = lanes_for((args, kwargs))
    elif (lanes := _drawing()) is None or not _draws(script.inlined_graph):
        lanes = None
        if not diverged():
            return run(script, *args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return run(script, *args, **kwargs)

    call.__name__, before = script.name, _state(script)
    if lanes is None:
        result = call(*args, **kwargs)
    else:
        result = per_example(call, args, kwargs, lanes, "it is TorchScript")
    for name, (_, stamp) in _state(script).items():
        if stamp != before[name][1] and (lanes is None or lanes.total > 1):
            raise refusal(
                f"The TorchScript {script.name} changes {name!r} of its module, which can hold "
                "only one example's value. Return the value, or call the unscripted module."
            )
    return result


def _state(script: Any) -> dict[str, tuple[Any, Any]]:
    """A module's attributes, each with what tells whether it has changed."""
    with private.unobserved():
        return {
            name: (value, [_stamp(x) for x in leaves(value)])
            for name, value in private.script_attributes(script)
            if not name.endswith(_STATISTICS)
        }


def _stamp(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), private.version(value)
    return repr(value) if isinstance(value, (int, float, str)) else type(value)


def _check_assignment(module: nn.Module, name: str, value: Any) -> None:
    for leaf in leaves(value) if ownership.current() else ():
        ownership.note_stored(leaf)
    unchanged = _stamp(getattr(module, name, None)) == _stamp(value) if diverged() else True
    if find(value) is not None or not unchanged:
        raise refusal(
            f"{name!r} of this TorchScript module would differ between examples, but all of them "
            "share it. Set it for all examples alike, or use the unscripted module."
        )


def _drawing() -> Lanes | None:
    """The examples that would each make a draw of their own."""
    scope = ownership.current()
    receiver = scope.receiver if scope and private.modes_are_on() else None
    return receiver.lanes if receiver and not receiver.has_looked_across() else ACTIVE.get()


def _draws(block: Any) -> bool:
    return any(
        node.isNondeterministic() or any(map(_draws, node.blocks())) for node in block.nodes()
    )
