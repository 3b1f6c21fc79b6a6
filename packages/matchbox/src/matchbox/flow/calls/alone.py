"""Run a function once for each example, as ordinary Python on that example's plain values.

The function gets a copy of whatever the examples hold together. What it changes in a copy is then
changed in the original, for that example alone.
"""

import copy
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private, upcalls
from matchbox.dispatch.mode import PerExampleMode
from matchbox.errors import refusal
from matchbox.flow.containers.iterators import Counting, Stream, to_list
from matchbox.flow.containers.local import (
    TRACKED,
    DictView,
    UnevenContainer,
    localize,
    refill,
)
from matchbox.flow.effects import changes, slots
from matchbox.flow.per_group import active, running_lane
from matchbox.masked import MaskedBatch, pack
from matchbox.merge import UNSET, merge
from matchbox.outside import journal
from matchbox.state.call import CALL, OUTSIDE
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import in_parts
from matchbox.state.speculation import forbid
from matchbox.tracking import aliases, ownership, twins
from matchbox.values.base import PerExample, fields_of, leaves, rebuild, unpack
from matchbox.values.columns import ATOMS
from matchbox.values.lists import UnevenList

_CONTAINERS = (list, dict, set, deque)
_DEEPEST = 12  # How far an argument from outside the call is searched for per-example values.


def call_alone(
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    check: Callable[[Any], None] = lambda result: None,
) -> Any:
    """`func(*args, **kwargs)` for each running example in turn. `check` sees each one's result."""
    forbid("runs a function once for each example")
    lanes, tensors, shared = active(), dict[int, Any](), dict[int, Any]()
    copies: list[tuple[Any, Any]] = []

    def run() -> Any:
        example = _Example(lanes, tensors, shared)
        given = list(map(example.own, (func, args, tuple(kwargs.items()))))
        try:
            result = _outside(example.watching_gradients(), *given)
        except Exception:
            example.write_back()
            raise
        check(result)
        example.write_back()
        example.require_iterators_read()
        copies.extend(example.memory())
        fresh = object()
        is_new = sys.getrefcount(result) == sys.getrefcount(fresh)
        return example.adopt(result, is_new)

    results = in_parts([(lane, run) for lane in lanes.singles()], lanes)
    tensors.clear()
    for ref, original in copies:
        if (kept := ref()) is not None:
            _freeze(original, kept)
    cohort = lanes.cohort
    before, cohort.split_by_sizes = cohort.split_by_sizes, False
    try:
        return merge(results)
    finally:
        cohort.split_by_sizes = before


def _freeze(original: Any, kept: Any) -> None:
    """Something holds on to a copy, and would miss a write to the original."""
    if isinstance(original, np.ndarray):
        original.flags.writeable = False
    else:
        with private.unobserved():
            vars(kept)["_loan"] = loan = twins.Loan([])
            loan.freeze(aliases.root_of(original))


def _outside(watch: Any, func: Any, args: Any, named: Any) -> Any:
    """Call `func` as if no decorated call were running."""
    state, lanes = CALL.set(OUTSIDE), ACTIVE.set(None)
    try:
        with private.without_mode(PerExampleMode), watch:
            return func(*args, **dict(named))
    finally:
        ACTIVE.reset(lanes)
        CALL.reset(state)


def parts_of(value: Any) -> list[Any]:
    """The values that a function could reach through this one in a step."""
    kind = type(value)
    if issubclass(kind, (tuple, *_CONTAINERS)):
        return list(value.values() if issubclass(kind, dict) else value)
    if kind is slice:
        return [value.start, value.stop, value.step]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind is FunctionType:
        return [value.__defaults__, value.__closure__, value.__kwdefaults__]
    if kind is CellType:
        return [slots.get(value, "cell_contents")]
    return list((fields_of(value) or {}).values())


def _with_parts(value: Any, parts: list[Any]) -> Any:
    """A copy of `value`, of Python's own type, with other `parts_of`."""
    kind = type(value)
    if issubclass(kind, tuple):
        return rebuild(value, parts)
    if issubclass(kind, list) and (kind is list or isinstance(value, TRACKED)):
        return list(parts)
    if isinstance(value, TRACKED) or kind in _CONTAINERS:
        return refill(value, parts)
    if kind in (slice, MethodType):
        return kind(*parts)
    if kind is partial:
        return partial(parts[0], *parts[1], **parts[2])
    if kind is FunctionType:
        own = FunctionType(value.__code__, value.__globals__, value.__name__, *parts[:2])
        own.__kwdefaults__ = parts[2]
        return own
    if kind is CellType:
        return CellType() if parts[0] is UNSET else CellType(parts[0])
    own = copy.copy(value)
    if issubclass(kind, (list, dict)):
        for key, part in zip(own if issubclass(kind, dict) else range(len(own)), parts):  # noqa: B905
            own[key] = part
    elif fields := fields_of(own):
        fields.update(zip(list(fields), parts, strict=True))
        for name in [name for name, part in fields.items() if part is UNSET]:
            del fields[name]  # Only other examples have set it.
    return own


def _state(value: Any) -> list[Any]:
    """Objects of which one at least is replaced when `value` itself is changed."""
    keys = value if isinstance(value, dict) else fields_of(value) or ()
    return [*keys, *parts_of(value)]


def is_same_state(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(map(operator.is_, before, after))


def fingerprint(x: Any) -> Any:
    """Differs after a write to an array or a tensor, even if C code has made it."""
    if isinstance(x, np.ndarray):
        return x.shape, x.tobytes()
    with private.unobserved():
        version = None if x.is_inference() else private.version(x)
        if x.layout is not torch.strided or x.is_meta or not x.numel():
            return version
        dense = x.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        return version, dense.view(-1).view(torch.uint8).cpu().numpy().tobytes()


def _settings(x: Any) -> Any:
    """What a function may change in a tensor besides its values."""
    if not isinstance(x, Tensor):
        return None
    with private.unobserved():
        return x.is_leaf and x.requires_grad, private.is_hooked(x), [*vars(x)]


def _saved_form(value: Any) -> list[Any]:
    """The state of an object that has no attributes to copy, as `copy` would ask for it."""
    try:
        form = value.__reduce_ex__(4)
    except TypeError:
        raise _unwritable(value) from None
    return [x if type(x) in ATOMS else id(x) for x in leaves(form)]


class _NoGradientsFor(torch.overrides.TorchFunctionMode):
    """The copy of a tensor does not depend on that of another, as the originals may."""

    def __init__(self, copies: set[int]) -> None:
        self._copies = copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad and not self._copies.isdisjoint(map(id, leaves(args[1]))):
            raise refusal(
                "This function runs once for each example, on copies, and takes a gradient for "
                "one of several tensors that it was given. Compute the others inside it."
            )
        return func(*args, **kwargs or {})


class _Example:
    """The running example's copies. The two tables serve all of `lanes`, and are keyed by id."""

    def __init__(self, lanes: Lanes, tensors: dict[int, Any], shared: dict[int, Any]) -> None:
        self._lanes = lanes
        self._tensors = tensors  # Each batch, with a tensor for each lane.
        self._shared = shared  # What needs no copy.
        self._own: dict[
            int, tuple[Any, Any]
        ] = {}  # By the original: itself and what stands for it.
        self._copies: dict[int, tuple[Any, Any, Any]] = {}  # By the copy: it, original and state.
        self._settings: dict[int, Any] = {}  # By the copy of a tensor.
        self._opaque: list[tuple[Any, Any]] = []  # Objects that cannot be copied, with their state.
        self._iterators: list[Any] = []
        self._seen: set[int] = set()  # The containers of the result that have been adopted.

    def own(self, value: Any, depth: int = 0) -> Any:
        """What the example would have in a loop."""
        if type(value) in ATOMS or value is UNSET or id(value) in self._shared:
            return value
        if id(value) not in self._own:
            self._own[id(value)] = value, value  # For a cycle.
            self._own[id(value)] = value, self._convert(value, depth)
        return self._own[id(value)][1]

    def _convert(self, value: Any, depth: int) -> Any:
        kind: type = type(value)
        if issubclass(kind, PerExample) and depth > 0 and not active() & value._lanes:
            return UNSET
        if kind is MaskedBatch:
            return self._keep(value, self._tensor_of(value))
        if issubclass(kind, (UnevenList, DictView)):
            items = [self.own(item, depth + 1) for item in upcalls.call(list, value)]
            return self._keep(value, items if kind is DictView else value._kind(items))
        if issubclass(kind, UnevenContainer):
            mine = value._within(active())[0][1]
            return self._keep(value, refill(mine, [self.own(x, depth + 1) for x in parts_of(mine)]))
        if issubclass(kind, PerExample):
            return self.own(value._here(), depth)
        if issubclass(kind, Stream):
            if kind is Counting:
                raise _unwritable(value)
            self._iterators.append(items := iter(self.own(to_list(value), depth)))
            return items
        if issubclass(kind, Tensor):
            scope = ownership.current()
            made = scope.tensors.get(id(value)) if scope else None
            if made is None or made.lanes.count == 1:
                return value
            with private.unobserved(), torch.enable_grad():
                return self._keep(value, value.clone())
        return self._convert_parts(value, depth)

    def _convert_parts(self, value: Any, depth: int) -> Any:
        scope, makers = ownership.current(), ownership.makers(value)
        if scope is not None and id(value) in scope.cells:  # A variable that functions assign.
            makers = scope.cells[id(value)][1]
        is_joint = isinstance(value, TRACKED) or (makers is not None and makers.count > 1)
        if type(value) is np.ndarray:
            return self._keep(value, value.copy("K")) if is_joint else value
        if type(value) in journal.CONTAINERS:
            journal.read(changes.check_read(value))
        parts = mine = parts_of(value) if is_joint or depth < _DEEPEST else []
        if not ATOMS.issuperset(map(type, parts)):
            mine = [self.own(part, depth + 1) for part in parts]
        is_open = isinstance(value, (*_CONTAINERS, CellType)) or fields_of(value) is not None
        if is_joint and not is_open and not parts:
            self._opaque.append((value, _saved_form(value)))
            return value
        if not (is_joint and is_open) and is_same_state(parts, mine):
            self._shared[id(value)] = value
            return value
        return self._keep(value, _with_parts(value, mine))

    def _tensor_of(self, x: MaskedBatch) -> Tensor:
        if id(x) not in self._tensors:
            x._lanes.require(active())
            lanes = self._lanes & x._lanes
            with private.unobserved(), torch.enable_grad():
                dense = [e.clone(memory_format=torch.contiguous_format) for e in unpack(x, lanes)]
            self._tensors[id(x)] = x, dict(zip(lanes.ids.tolist(), dense, strict=True))
        return self._tensors[id(x)][1][running_lane()]  # type: ignore[no-any-return]

    def _keep(self, original: Any, own: Any) -> Any:
        state = fingerprint(own) if isinstance(own, (Tensor, np.ndarray)) else _state(own)
        self._copies[id(own)], self._settings[id(own)] = (own, original, state), _settings(own)
        return own

    def memory(self) -> list[tuple[Any, Any]]:
        """Each copy of a tensor or an array, held weakly, with its original."""
        pairs = [pair[:2] for pair in self._copies.values()]
        return [(weakref.ref(own), x) for own, x in pairs if isinstance(own, (Tensor, np.ndarray))]

    def watching_gradients(self) -> Any:
        with private.unobserved():
            copies = [own for own, _, _ in self._copies.values() if isinstance(own, Tensor)]
            tracked = {id(own) for own in copies if own.requires_grad}
        return _NoGradientsFor(tracked) if len(tracked) > 1 else private.NO_CHANGE

    def require_iterators_read(self) -> None:
        if any(map(operator.length_hint, self._iterators)):
            raise refusal(
                "This function runs once for each example, on copies, and reads only a part of an "
                "iterator that it was given. Pass it a list."
            )

    def write_back(self) -> None:
        """Make the changes that the function made to the copies, as rewritten code would."""
        for value, before in self._opaque:
            if _saved_form(value) != before:
                raise _unwritable(value)
        for own, original, before in self._copies.values():
            if _settings(own) != self._settings[id(own)]:
                raise _unwritable(original)
            if isinstance(own, (Tensor, np.ndarray)):
                if fingerprint(own) != before:
                    self._write_memory(own, original)
            elif not is_same_state(before, _state(own)):
                self._write_parts(own, original, before)

    def _write_memory(self, own: Any, original: Any) -> None:
        others = [x for mine, x, _ in self._copies.values() if isinstance(mine, Tensor)]
        if isinstance(own, Tensor) and own.shape == original.shape:
            root = aliases.root_of(original)
            if sum(aliases.root_of(x) is root for x in others) == 1:
                original.copy_(own)
                return
        raise _unwritable(original)

    def _write_parts(self, own: Any, original: Any, before: list[Any]) -> None:
        if isinstance(own, _CONTAINERS) and isinstance(original, TRACKED):
            items = self._adopt_parts(own)
            upcalls.call(original.clear)
            upcalls.call(getattr(original, "extend", None) or original.update, items)
        elif not isinstance(own, _CONTAINERS) and (fields := fields_of(own)) is not None:
            old = dict(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
            for name in old.keys() - fields.keys():
                upcalls.call(delattr, original, name)
            for name, item in fields.items():
                if item is not old.get(name, UNSET):
                    upcalls.call(setattr, original, name, self.adopt(item))
        else:
            raise _unwritable(original)

    def adopt(self, value: Any, is_new: bool = False) -> Any:
        """A value of the function's, with originals in place of copies, as the example's own."""
        kind = type(value)
        if kind in ATOMS or id(value) in self._shared or any(value is x for x, _ in self._opaque):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, PerExample):
            raise refusal(
                "This function runs once for each example, but has found a batch that it was not "
                "given. Pass that batch as an argument."
            )
        if isinstance(value, (Tensor, np.ndarray)):
            return self._adopt_memory(value)
        is_container = kind in _CONTAINERS or isinstance(value, TRACKED)
        if is_container and (is_new or kind not in _CONTAINERS):
            return localize(self._adopt_parts(value))
        if is_container or isinstance(value, tuple):
            if id(value) not in self._seen:
                self._seen.add(id(value))
                parts = parts_of(value)
                adopted = [self.adopt(part) for part in parts]
                self._seen.remove(id(value))
                return value if is_same_state(parts, adopted) else _with_parts(value, adopted)
        elif is_new:
            ownership.note_object(value)
        return value

    def _adopt_parts(self, container: Any) -> Any:
        return _with_parts(container, [self.adopt(part) for part in parts_of(container)])

    def _adopt_memory(self, x: Any) -> Any:
        """A view of a copy is no view of the original, so neither may be written to."""
        if id(x) in self._own:
            return x
        for own, original, _ in self._copies.values():
            if not isinstance(own, (Tensor, np.ndarray)) or not _overlap(x, own):
                continue
            if isinstance(x, np.ndarray):
                x = x.view()
                twins.link_array(x, original, active().bits)
                return x
            with private.unobserved(), torch.enable_grad():
                loan = twins.Loan([original])
                if isinstance(original, Tensor):
                    loan.freeze(aliases.root_of(original))
                return loan.cover(pack([x], active()))
        if isinstance(x, np.ndarray):
            ownership.note_arrays(x, [value for value, _ in self._own.values()])
            return x
        return ownership.note_tensor(x) if private.owns_its_memory(x) else x


def _overlap(a: Any, b: Any) -> bool:
    with private.unobserved():
        if isinstance(a, Tensor) and isinstance(b, Tensor) and not (a.is_cpu and b.is_cpu):
            return private.storage_id(a) == private.storage_id(b)
        (start, stop), (other_start, other_stop) = _extent(a), _extent(b)
    return start < other_stop and other_start < stop


def _extent(x: Any) -> tuple[int, int]:
    """The addresses on the host that an array or a tensor lies within."""
    if isinstance(x, np.ndarray):
        return (start := x.ctypes.data), start + bool(x.size) * x.nbytes
    if not x.is_cpu or x.layout is not torch.strided:
        return 0, 0
    memory = x.untyped_storage()
    return memory.data_ptr(), memory.data_ptr() + memory.nbytes()


def _unwritable(original: Any) -> Exception:
    kind = getattr(original, "_kind", type(original)).__name__
    what = "a variable of the code around it" if kind == "cell" else f"the {kind} it was given"
    return refusal(
        f"This function runs once for each example, on copies, and changes {what} in a way that "
        "cannot be passed on. Have it return the new value."
    )
