"""In-place ops. A write gives a batch new rows, then updates its parent and its views."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private, upcalls
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch, pack, unused, wrap
from matchbox.masked.axes import store_as
from matchbox.masked.packing import like, shared
from matchbox.merge import merge_tensors
from matchbox.mutation import copies, plain
from matchbox.mutation.copies import aliasing_lanes
from matchbox.rules.index import stepping, windows
from matchbox.rules.index.indexing import LOCATORS, as_source, locate
from matchbox.rules.index.keys import is_basic
from matchbox.rules.index.selections import Selection, at_positions
from matchbox.rules.table import DECLINING, RULES, op_name
from matchbox.state.lanes import Lanes, running
from matchbox.state.speculation import forbid
from matchbox.tracking import aliases, ownership, provenance, strides, twins
from matchbox.values.base import leaves, narrow
from matchbox.values.layout import same_size

_OPERATORS = "add sub mul matmul truediv div floordiv mod pow and or xor lshift rshift"
_DUNDERS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_NOT_WRITES = {"requires_grad_", "share_memory_", "and_", "or_", "is_", "not_"}


def targets(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an op writes to."""
    if kwargs:
        if kwargs.get("out") is not None:
            return list(leaves(kwargs["out"]))
        if kwargs.get("inplace"):
            return [args[0]]
    if func is F.batch_norm or func is F.instance_norm:
        # A module's statistics are shared on purpose. Those that an example made are its own.
        scope = ownership.current()
        stats = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
        updates = kwargs.get("use_input_stats") and any(x is not None for x in stats)
        if kwargs.get("training") or updates:
            forbid("pools or updates statistics")
        return [x for x in stats if isinstance(x, MaskedBatch) or (scope and scope.made(x))]
    if _writes_by_name(getattr(func, "__name__", "")):
        return list(leaves(args[0] if args else kwargs.get("tensor")))  # nn.init passes tensor=.
    return []


@functools.cache
def _writes_by_name(name: str) -> bool:
    return name in _DUNDERS or (name[-1:] == "_" and name[-2:] != "__" and name not in _NOT_WRITES)


def write(x: MaskedBatch, new: MaskedBatch, selection: Selection | None = None) -> None:
    """Give the examples that `new` holds its values, in `x` and in everything that aliases `x`.

    With a selection, `new` is only that part of `x`.
    """
    if selection is None and (
        x.dim() != new.dim()
        or not all(map(same_size, x._narrow(new._lanes)._sizes(), new._sizes()))
    ):
        raise refusal("An in-place op cannot change a batch's shape. Use the out-of-place op.")
    updates: list[tuple[MaskedBatch, MaskedBatch, Selection | None]] = []
    path = x
    # Work out the whole way up first, so that a refusal changes nothing.
    while True:
        _check_twins(path, new._lanes)
        if selection is not None and path._origin is not None and not keeps_rows(path):
            with private.unobserved():
                chain, selection = windows.lift(path, selection)
            for path in chain[1:]:
                _check_twins(path, new._lanes)
        updates.append((path, new, selection))
        lanes = aliasing_lanes(path, new._lanes)
        if lanes != new._lanes:
            _check_twins(aliases.root_of(path), new._lanes)  # One may stand for the copy.
        if not lanes:
            break
        _check_way_back(path, new)
        selection = _in_parent(path, selection, lanes)
        path, new = path._origin.parent, new._narrow(lanes)
    for batch, value, _ in updates:
        _check_views(batch, value._lanes)
    if any(keeps_rows(batch) for batch, _, _ in updates):
        _unshare_views(x, set())
    changed = [(batch, value._lanes) for batch, value, _ in updates]
    for batch, value, selection in reversed(updates):
        if selection is None:
            _store(batch, value)
        else:
            changed += [(view, value._lanes) for view in _put(batch, selection, value)]
    done = {id(batch) for batch, _ in changed}
    for batch, lanes in changed:
        refresh_views(batch, lanes, done)


def write_with_twins(x: MaskedBatch, new: MaskedBatch) -> None:
    """`write`, for the twins of `x` too. It refuses if one only overlaps with `x`."""
    root, lanes = aliases.root_of(x), new._lanes
    found = twins.identical_twins(root, lanes.bits)
    if not found or not isinstance(root, MaskedBatch):
        write(x, new)
        return
    batches = [(plain.make_batch(twin), lanes.some(bits)) for twin, bits in found]
    links = [(batch, batch._twins) for batch in (root, *(twin for twin, _ in batches))]
    try:
        for batch, _ in links:
            batch._twins = None
        write(x, new)
        for twin, part in batches:
            write(twin, root._narrow(part))
    finally:
        for batch, own in links:
            batch._twins = own


def overwrite(x: MaskedBatch, key: Any, value: Any, lanes: Lanes) -> bool:
    """Do `x[key] = value` for `lanes` at the cost of the value, unless that is unusual."""
    if not is_basic(key) or _has_twins(aliases.root_of(x), lanes.bits):
        return False
    try:
        with private.unobserved(), running(lanes):
            selection = locate(Tensor.__getitem__, x, lanes, narrow(key, lanes))
            if not selection.checked:
                selection.take(x._rows.detach())  # Raises before anything has changed.
            rows = selection.fit(as_source(narrow(value, lanes), x), x._rows)
            new = wrap(rows, selection.layout, selection.axes)
    except DECLINING:
        return False  # The ordinary way gives the loop's error.
    write(x, new, selection)
    return True


def loosen(x: MaskedBatch) -> None:
    """Before a write, cut the link to a parent that was copied, or that nothing else can see."""
    if x._origin is None or x._plain is not None or (view := copies.first_unshared(x)) is None:
        return
    root: Any = aliases.root_of(view)
    with private.unobserved():
        if keeps_rows(root) or keeps_rows(view) or _has_twins(root, -1):
            return
        with torch.enable_grad():
            _rebind(view, view._rows.clone())  # A write to a leaf would reach rows that it shared.
    aliases.cut(view)


def reshape_in_place(x: MaskedBatch, lanes: Lanes, view: Callable[[MaskedBatch], Any]) -> Any:
    """`unsqueeze_` and its like: `x` becomes a view of what it was."""
    _check_twins(x, lanes)
    if vars(x).get("_made_for") == lanes and not aliases.views_of(x):
        with private.unobserved():
            (x._rows, x._layout), x._recipe = x._gather(lanes), None
    if lanes != x._lanes or not isinstance(view(like(x, x._rows)), MaskedBatch):
        raise refusal("Only some examples change this tensor's rank. Use the out-of-place op.")
    relatives = [*aliases.views_of(x), *(x._origin[:1] if x._origin else ())]
    relatives = [y for y in relatives if copies.may_be_identical(x, y)]
    if any(any(copies.identical(x, y, lanes & y._lanes)) for y in relatives):
        raise refusal(
            "contiguous() or its like gave another name for this tensor, whose shape would change "
            "too. Use the out-of-place op."
        )
    new = view(aliases.step_aside(x))
    x._rows, x._layout, x._axes, x._rank = new._rows, new._layout, new._axes, new._rank
    aliases.adopt(x, new._origin)
    return x


def resize(x: MaskedBatch, examples: list[Tensor], lanes: Lanes) -> None:
    """Give `x` the results of an op that had it as `out=`, though they have other shapes."""
    _check_twins(x, lanes)
    loosen(x)
    if x._origin is not None or aliases.views_of(x) or vars(x).get("_expired") or keeps_rows(x):
        raise refusal(
            "out= would resize a tensor that shares its memory with a view or with autograd. Use "
            "the op's result instead."
        )
    others = x._lanes - lanes
    if len({e.dim() for e in examples} | ({x.dim()} if others else set())) > 1:
        raise refusal("out= would get a rank that differs between examples. Use the op's result.")
    with private.unobserved():
        new = pack(examples, lanes)
        strides.note_examples(new, examples)
        if others:
            parts = [(lanes, new), (others, x)]
            new = strides.inherit(merge_tensors(parts, x._lanes), parts)
    x._rows, x._layout, x._axes, x._rank = new._rows, new._layout, new._axes, new._rank
    x._recipe, x._permuted = new._recipe, new._permuted
    vars(x).pop("_numbers", None)


def _check_views(x: MaskedBatch, lanes: Lanes) -> None:
    """Refuse unless it is known which views a write reaches."""
    for view in aliases.views_of(x):
        if own := aliasing_lanes(view, lanes):
            _check_views(view, own)


def _has_twins(x: Tensor, bits: int) -> bool:
    return next(twins.live_twins(x, bits), None) is not None


def _check_twins(x: Tensor, lanes: Lanes) -> None:
    if _has_twins(x, lanes.bits):
        raise refusal(
            "For some examples this tensor is the same as another one, through an assignment in "
            "a branch or loop or through numpy(), so it cannot be changed in place. Write "
            "y = y + z for y += z, or clone() it first."
        )


def _store(x: MaskedBatch, new: MaskedBatch) -> None:
    if new._lanes != x._lanes:
        new = merge_tensors([(new._lanes, new), (x._lanes - new._lanes, x)], x._lanes)
    rows = store_as(new, x._axes)._rows
    if keeps_rows(x):
        x._rows.copy_(rows)
    else:
        _rebind(x, rows)


def _put(x: MaskedBatch, selection: Selection, value: Tensor) -> list[MaskedBatch]:
    """Write to a part of `x`. Gives the views that show it already."""
    views: list[MaskedBatch] = []
    try:
        with private.unobserved():
            new = selection.fit(value, x._rows)
            if keeps_rows(x):
                selection.put(x._rows, new.clone())
            else:
                views = windows.below(x) if x._views else views
                for view in views:  # Their rows would force a copy of all.
                    del view._rows
                _rebind(x, stepping.written(x, selection, new))
    finally:
        for view in views:
            view._rows = store_as(_remade(view, view._lanes), view._axes)._rows
    provenance.mark(x, None)
    return views


def keeps_rows(x: MaskedBatch) -> bool:
    """Whether a write must go into the rows that `x` has, since autograd knows them."""
    rows = x._rows
    if rows.requires_grad and (rows.is_leaf or not torch.is_grad_enabled()):
        return True  # PyTorch's own rules for leaves and for no_grad apply.
    return "_is_gradient" in vars(x)


def _rebind(x: MaskedBatch, rows: Tensor) -> None:
    with private.unobserved():
        if x._rows.retains_grad and rows.requires_grad:
            rows.retain_grad()
            unused.follow(rows)
    x._rows = rows
    if x._plain is not None:
        aliases.follow(x, x._plain)


def _unshare_views(x: Tensor, seen: set[int]) -> None:
    """Give the views related to `x` their own rows. Some are copies in the loop."""
    if id(x) in seen or not isinstance(x, MaskedBatch):
        return
    seen.add(id(x))
    if x._origin is not None:
        with private.unobserved(), torch.enable_grad():
            if not (x._rows.requires_grad and x._rows.is_leaf):
                _rebind(x, x._rows.clone())
            elif private.is_view(x._rows):  # Made under no_grad, so a write would invalidate it.
                _rebind(x, x._rows.detach().clone())
        _unshare_views(x._origin.parent, seen)
    for view in aliases.views_of(x):
        _unshare_views(view, seen)


def _replay(origin: ownership.Origin, parent: Any, lanes: Lanes) -> Any:
    with running(lanes):
        if origin.func in RULES:  # Outside a call, PyTorch would not look at every argument.
            result = upcalls.dispatch(origin.func, (parent, *origin.args), origin.kwargs)
        else:
            result = origin.func(parent, *origin.args, **origin.kwargs)
        return result if origin.item is None else result[origin.item]


def _selection(origin: ownership.Origin, lanes: Lanes) -> Selection | None:
    """Where a view lies in its parent's rows, if indexing made it."""
    if origin.func not in LOCATORS:
        return None
    try:
        with private.unobserved(), running(lanes):
            args, kwargs = narrow((origin.args, origin.kwargs), lanes)
            return locate(origin.func, origin.parent, lanes, *args, **kwargs)
    except DECLINING:
        return None


def _check_way_back(view: MaskedBatch, new: MaskedBatch) -> None:
    origin, name = view._origin, op_name(view._origin.func)
    parent = origin.parent
    if not isinstance(parent, MaskedBatch):
        raise refusal(
            "This is a view of a plain tensor, which all examples share, so they cannot write "
            "to it. clone() the view first."
        )
    detached = parent.requires_grad != view.requires_grad
    if name == "detach":
        detached |= new.requires_grad
    elif not (origin.grad_enabled or torch.is_grad_enabled()):
        detached = False
    conjugated = parent.is_complex() and name in ("conj", "mH", "H", "adjoint")
    if origin.func in windows.OVERLAPPING or parent.dtype != view.dtype or detached or conjugated:
        raise refusal(f"Writing to the result of {name} is not supported. clone() it first.")


def _in_parent(view: MaskedBatch, part: Selection | None, lanes: Lanes) -> Selection:
    """Where a view, or a part of it, lies in its parent's rows."""
    if part is None and (selection := _selection(view._origin, lanes)):
        return selection
    parent = view._origin.parent
    if (positions := vars(view).get("_positions")) is None:
        positions = _replay(view._origin, _numbered(parent), view._lanes)
        positions = store_as(positions._narrow(view._lanes), view._axes)
    with private.unobserved():
        if part is not None:
            positions = like(positions, positions._rows.contiguous())  # As a window needs them.
            vars(view)["_positions"] = positions  # For the loop's next step.
            positions = part.read(positions)
        return at_positions(positions._narrow(lanes), parent._rows.shape)


def _numbered(x: MaskedBatch) -> MaskedBatch:
    """A batch like `x`, with each element's position in the flattened rows."""
    with private.unobserved():
        if (numbers := vars(x).get("_numbers")) is None:  # Kept for a loop's next step.
            numbers = vars(x)["_numbers"] = torch.arange(x._rows.numel(), device=x.device)
        return like(x, numbers.view(x._rows.shape))


def refresh_views(parent: MaskedBatch, changed: Lanes, done: set[int]) -> None:
    for view in aliases.views_of(parent):
        if id(view) in done or not (lanes := aliasing_lanes(view, changed)):
            continue
        with private.unobserved():
            hooked = private.is_hooked(view._rows)
        if not hooked and (selection := _selection(view._origin, view._lanes)):
            read = functools.partial(_reread, selection, view._axes, view._origin.grad_enabled)
            aliases.expire(view, read)
        else:
            refresh_view(view, lanes)
        refresh_views(view, lanes, done)
    aliases.drop_expired(parent)


def follow_passes(gradient: MaskedBatch, leaf: Tensor) -> None:
    """Have the views of a gradient see what later backward passes add to it."""
    ref = weakref.ref(gradient)

    def added(leaf: Tensor) -> None:
        if (x := ref()) is not None:
            refresh_views(x, x._lanes, set())

    handle = leaf.register_post_accumulate_grad_hook(added)  # type: ignore[no-untyped-call]
    weakref.finalize(gradient, handle.remove)


def refresh_view(view: MaskedBatch, lanes: Lanes | None = None) -> None:
    if not (lanes := lanes or aliasing_lanes(view, view._lanes)):
        return
    with torch.set_grad_enabled(view._origin.grad_enabled):
        new = _remade(view, lanes)
        if lanes != view._lanes:
            new = merge_tensors([(lanes, new), (view._lanes - lanes, view)], view._lanes)
        _rebind(view, store_as(new, view._axes)._rows)


def _remade(view: MaskedBatch, lanes: Lanes) -> MaskedBatch:
    source = view._origin.parent
    if isinstance(source, MaskedBatch):
        source = source._narrow(lanes)
        source = like(source, source._rows)
        if view._origin.func in windows.BY_STRIDES:
            source._recipe, source._permuted = strides.state_of(view._origin.parent)
    return shared(_replay(view._origin, source, lanes), lanes)


def _reread(selection: Selection, axes: Any, grad_enabled: bool, parent: MaskedBatch) -> Tensor:
    with private.unobserved():
        inference = parent._rows.is_inference()
        with torch.inference_mode(inference), torch.set_grad_enabled(grad_enabled):
            if selection.indices or stepping.is_step(parent, selection):
                return store_as(stepping.read(parent, selection), axes)._rows
            rows = store_as(selection.read(parent), axes)._rows
            return rows.view_as(rows) if rows is parent._rows else rows


def out_of_place(func: Any) -> Any:
    """The op that computes what an in-place op writes, if there is one."""
    name = func.__name__
    if name in _DUNDERS:
        return getattr(operator, f"__{name[3:]}", None)
    return getattr(Tensor, name[:-1], None) if name.endswith("_") else func
