"""What a decorated call has made, and for which examples. In a loop each would have its own."""

import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.speculation import require_own
from matchbox.values.base import PerExample, fields_of, leaves
from matchbox.values.columns import ATOMS
from matchbox.values.grouped import Grouped

STORED = "_is_stored"
_CONTAINERS = (tuple, list, dict, set, deque)


class Origin(NamedTuple):
    """A view is `func(parent, *args, **kwargs)`, or that result's item `item`."""

    parent: Tensor
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    item: int | None
    grad_enabled: bool


class MadeTensor(NamedTuple):
    """A plain tensor that a decorated call made. A view has the op that made it."""

    ref: "weakref.ref[Tensor]"
    lanes: Lanes
    origin: Origin | None


class Scope:
    """One run of per-example code: the tensors, objects and variables that it has made."""

    def __init__(self) -> None:
        # Of a decorated call. A copy of the context may reach another thread, or outlive the call.
        self.thread: int | None = None
        self.has_ended = False
        self.first_age = private.next_age()  # Autograd's older nodes come from outside.
        self.tensors: dict[int, MadeTensor] = {}  # By id, of live tensors, oldest first.
        self.cells: dict[int, tuple[Any, Lanes]] = {}  # Variables that inner scopes assign.
        self.objects: dict[int, tuple[Any, Lanes]] = {}  # Who made an instance or an array.
        self.given: Any = None  # The arguments, until `makers` has looked through them.
        self.storages: dict[int, Lanes] = {}  # Who made the memory.
        self.sources: dict[int, frozenset[int]] = {}  # The memory that it was computed from.
        self.copied: dict[int, list[weakref.ref[MaskedBatch]]] = {}  # Batches that alias it.
        self.seeded: dict[Any, Any] = {}  # See `matchbox.outside.seeds`.
        self.gradients: dict[int, Tensor] = {}  # The gradients of plain tensors that it has read.
        self.projections: dict[Any, Any] = {}  # See `matchbox.rules.nn.projections`.
        self.reads: dict[int, Any] = {}  # See `matchbox.dispatch.positions`.
        self.padded: dict[int, Any] = {}  # See `matchbox.rules.nn.decoding`.
        self.parted: list[tuple[Any, str]] = []  # See `matchbox.flow.effects.parts`.
        self.stand_ins: dict[Any, Any] = {}  # See `matchbox.flow.calls.functions`.
        self.positions: dict[Any, Any] = {}  # See `matchbox.rules.index.positions`.
        self.replays: Any = None  # See `matchbox.dispatch.autograd.replays`.
        self.has_run_backward = False
        self.receiver: Any = None  # Set if this is no decorated call, but one of a module.
        self.tuples: dict[int, tuple[Any, list[dict[int, int]]]] = {}  # See `identity`.
        self.tuples_alive = 0
        self.settled: Any = None  # See `matchbox.flow.effects.changes`.
        self.families: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def made(self, value: Any) -> bool:
        """Whether this call made the tensor, so that in a loop each example would have its own."""
        return id(value) in self.tensors

    def owns(self, value: Any) -> bool:
        """Whether this call made the tensor and its memory."""
        return id(value) in self.tensors and self.tensors[id(value)].origin is None

    def record(self, tensor: Tensor, lanes: Lanes, origin: Origin | None = None) -> None:
        key, tensors = id(tensor), self.tensors
        tensors[key] = MadeTensor(
            weakref.ref(tensor, lambda _: tensors.pop(key, None)), lanes, origin
        )


def current() -> Scope | None:
    """The record of the per-example code that is running, if any is."""
    return CALL.get().scope  # type: ignore[no-any-return]


def note_object(value: Any) -> None:
    """Record that the running examples made this object, so that no others can see it."""
    scope, lanes, key = current(), ACTIVE.get(), id(value)
    if scope is not None and lanes is not None:
        objects = scope.objects
        try:
            objects[key] = weakref.ref(value, lambda _: objects.pop(key, None)), lanes
        except TypeError:
            objects[key] = value, lanes  # It takes no weak reference, and its id must stay taken.


def note_tensor(value: Any) -> Any:
    """Record a plain tensor with fresh memory that the running examples made."""
    scope, lanes = current(), ACTIVE.get()
    if scope and lanes and type(value) is Tensor and not scope.made(value):
        scope.record(value, lanes)
        with private.unobserved():
            storage = private.storage_id(value)
        scope.storages[storage], scope.sources[storage] = lanes, frozenset()
    return value


def note_arrays(result: Any, inputs: Any) -> None:
    """Record the NumPy arrays that an op made, other than views of its inputs."""
    for array in leaves(result):
        if isinstance(array, np.ndarray):
            memory = _memory(array)
            if not any(_memory(x) is memory for x in leaves(inputs)) and makers(memory) is None:
                note_object(memory)


def _memory(value: Any) -> Any:
    return value.base if isinstance(value, np.ndarray) and value.base is not None else value


def makers(value: Any) -> Lanes | None:
    """The examples that made an object in this call, or the one that `each` gave it to."""
    scope = current()
    if scope is not None and scope.given:
        given, scope.given = scope.given, None
        scope.objects |= private_objects(given)
    return scope.objects.get(id(_memory(value)), (None, None))[1] if scope else None


def note_stored(value: Any) -> None:
    """Record that PyTorch keeps a plain tensor where it can be read again, as in a `grad`."""
    if type(value) is Tensor:
        vars(value)[STORED] = True


def require_own_object(value: Any) -> None:
    """Before a change to an object. See `matchbox.state.speculation`."""
    if CALL.get().speculation is not None:
        is_ours = isinstance(value, _CONTAINERS) and hasattr(value, "_held")
        require_own(value._held if is_ours else makers(value), value)


def private_objects(arguments: Any) -> dict[int, tuple[Any, Lanes]]:
    """The containers and objects that only one example's arguments lead to."""
    found: dict[int, tuple[Any, Lanes | None]] = {}  # With None, several examples have it.
    given = [x for x in leaves(arguments) if type(x) is Grouped]
    waiting = [(x, lane) for x in given for lane in x._lanes.singles()]
    while waiting:
        x, lane = waiting.pop()
        kind: type = type(x)
        if kind in ATOMS:
            continue
        if kind is Grouped:
            if lane.bits & x._lanes.bits:
                waiting.append(((x._column(lane) or [x._within(lane)[0][1]])[0], lane))
            continue
        inner: Any = (
            x if kind in _CONTAINERS else None if isinstance(x, PerExample) else fields_of(x)
        )
        before = found.get(id(x), (x, lane))[1]
        if inner is not None and before is not None and (id(x) not in found or before != lane):
            found[id(x)] = x, lane if before is lane else None
            waiting += [(y, lane) for y in (inner.values() if type(inner) is dict else inner)]
    return {key: (x, lane) for key, (x, lane) in found.items() if lane is not None}
