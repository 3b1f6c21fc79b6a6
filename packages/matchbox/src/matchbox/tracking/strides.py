"""The strides that the loop's tensors would have. They decide whether `reshape` copies.

Most are contiguous. A batch that may not be has a *recipe*: the ops that made it, without their
values. Only when the strides matter does it run, on blanks, so the answer is PyTorch's own.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, wrap
from matchbox.state.lanes import Lanes, among, lazy, running
from matchbox.values.base import PerExample, is_constant, rebuild, unpack
from matchbox.values.grouped import Parts
from matchbox.values.number import Number, Shape

_GIVEN = object()  # Stands for the op of a plain tensor, whose strides are there to see.
_OF_ITEM = object()
_KEPT = frozenset({int, float, bool, type(None), type(...), Number, Shape, torch.Size})
_SIZES = (torch.int64, torch.int32)
_DEEPEST = 1000  # Longer recipes are given up, so that a loop does not pile them up.


def _ops(names: str) -> set[Any]:
    return {op for name in names.split() for x in (torch, Tensor) if (op := getattr(x, name, None))}


_KEEP_CONTIGUOUS = _ops(
    "view view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze detach"
)
_KEEP_ORDER = _KEEP_CONTIGUOUS | _ops(
    """__getitem__ select narrow split split_with_sizes chunk tensor_split expand expand_as
    broadcast_to"""
)
_TURN = _ops("transpose swapaxes swapdims permute movedim t")
_TURN |= {getattr(Tensor, name).__get__ for name in ("T", "mT")}
# Their result has no gaps, and the strides of a first operand that has its shape and none either.
_POINTWISE = _ops(
    """add sub mul div neg abs exp log sqrt sin cos sigmoid tanh relu clone __add__ __sub__ __mul__
    __truediv__ __radd__ __rmul__ __neg__"""
)


class Recipe:
    """A tensor is `func(*args, **kwargs)`, or that result's item. With no `func` it is contiguous.

    Recipes stand for the tensors among the arguments. A view's first argument is its parent.
    """

    form: Any = None  # All that the tensor is but its values.
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (It is replaced, never changed.)
    item: int | None = None
    needs: Sequence["Recipe"] = ()  # The recipes among the arguments.
    depth, view = 0, False

    def __init__(self, x: Any, func: Any = None, *args: Any) -> None:
        if type(x) is MaskedBatch:
            rows = x._rows if x._blank is None else x._sample()
            self.form = x._layout, x._axes, rows.shape, rows.dtype
        self.func, self.args = func, args
        self.dense = func is None  # Whether it surely has no gaps and no overlaps.

    @lazy
    def found(self) -> dict[Lanes, Any]:
        """The strides of the examples for which it has run."""
        return {}


UNKNOWN = Recipe(None)
UNKNOWN.depth, UNKNOWN.dense = _DEEPEST, False


class Unknown(Exception):
    """The strides cannot be worked out."""


def is_permuted(x: Any) -> bool:
    """Whether the dimensions may lie in memory in another order. Most ops pass that on."""
    if type(x) is MaskedBatch:
        return x._permuted
    if isinstance(x, PerExample):
        return False
    if isinstance(x, Tensor):
        return x.layout is torch.strided and not x.is_contiguous()
    return type(x) in (tuple, list) and any(map(is_permuted, x))


def is_contiguous(x: Any) -> bool:
    """Whether a batch is contiguous in the loop, as far as a glance tells."""
    while type(x) is MaskedBatch:
        origin = x._origin
        if origin is None:
            return not x._permuted and (x._recipe is None or _is_blank(x._recipe))
        if origin.func is Tensor.contiguous and not origin.kwargs:
            return True
        x = origin.parent if origin.func in _KEEP_CONTIGUOUS or _is_item(origin) else None
    return False


def _is_item(origin: Any) -> bool:
    """Whether a view is `x[i]`, or one of the items that iterating over `x` gives."""
    if origin.func is private.SELECT:
        return bool(origin.args) and type(origin.args[0]) is int and origin.args[0] == 0
    return origin.func is Tensor.__getitem__ and type(origin.args[0]) is int


def _is_blank(recipe: Recipe) -> bool:
    return recipe.func is None and recipe is not UNKNOWN


def note_view(view: MaskedBatch) -> None:
    origin, view._recipe = view._origin, None
    if origin.func is Tensor.contiguous and not origin.kwargs:
        # An image with one channel is contiguous and channels-last at once.
        view._permuted = view._rank > 3 and is_permuted(origin.parent)
    else:
        view._permuted = origin.func not in _KEEP_ORDER or is_permuted(origin.parent)


def note(x: MaskedBatch, func: Any, args: Any, kwargs: Any, item: int | None = None) -> None:
    """Record the op that made `x`, which is no view. With no `func`, the strides are unknown."""
    shape = x._sample().shape
    if x._rank - shape.count(1) + (shape[0] == 1) > 1:  # Or else there is only one order.
        if func in _POINTWISE and not kwargs and type(first := args[0]) is MaskedBatch:
            own = first._recipe or recipe_of(first)
            # The strides of dimensions of size 1 may change, which only an image can show.
            if own.dense and (x._rank < 4 or own.depth > 16) and _has_form_of(x, first):
                x._recipe, x._permuted = (None, False) if _is_blank(own) else (own, True)
                return
        x._recipe = UNKNOWN if func is None else _called(x, func, args, kwargs, item)
        x._permuted = True


def _has_form_of(x: MaskedBatch, other: Any) -> bool:
    if type(other) is not MaskedBatch or other._axes != x._axes:
        return False
    rows, layout = other._rows, other._layout
    if rows.dtype is not x._rows.dtype or rows.shape[1:] != x._rows.shape[1:]:
        return False
    return layout is x._layout or layout.narrow(x._lanes).matches(x._layout)


def note_examples(x: MaskedBatch, examples: list[Tensor]) -> None:
    """Record that these very tensors were packed."""
    if not all(example.is_contiguous() for example in examples):
        parts = zip(x._lanes.singles(), examples, strict=True)
        x._recipe, x._permuted = _choice(list(parts)), True


def inherit(x: MaskedBatch, parts: Parts) -> MaskedBatch:
    """Record that for each part `x` has the strides of another tensor."""
    permuted = any(is_permuted(y) for _, y in parts)
    if permuted or not all(is_contiguous(y) for _, y in parts if type(y) is MaskedBatch):
        x._recipe, x._permuted = _choice(parts), permuted
    return x


def state_of(x: MaskedBatch) -> tuple[Recipe | None, bool]:
    """The `_recipe` and `_permuted` of a batch that stands for `x` but is no view."""
    if is_contiguous(x):
        return None, False
    with private.unobserved():
        return recipe_of(x), x._permuted


def _choice(parts: Parts) -> Recipe:
    options: list[tuple[Lanes, Recipe]] = []
    for lanes, x in parts:
        own = recipe_of(x)
        for part, option in among(own.args, lanes) if own.func is _choice else [(lanes, own)]:
            options.append((part, option if option.depth < _DEEPEST else UNKNOWN))
    recipe = Recipe(None, _choice, *options)
    recipe.depth = 1 + max((own.depth for _, own in options), default=0)
    recipe.dense = all(own.dense for _, own in options)
    return recipe


def of_items(recipe: Recipe, items: Lanes, owners: Lanes) -> Recipe:
    """For the tensor that each of `owners` gets from its one item among `items`, in a fork."""
    result = Recipe(None, _OF_ITEM, recipe, items, owners)
    result.depth, result.dense = min(recipe.depth + 1, _DEEPEST), recipe.dense
    return result


def recipe_of(x: Any) -> Recipe:
    if type(x) is not MaskedBatch:
        recipe = Recipe(None, _GIVEN, x.shape, x.stride(), x.dtype)
        return recipe if x.layout is torch.strided else UNKNOWN
    views = []
    while type(x) is MaskedBatch and x._recipe is None:
        if x._origin is None:
            x._recipe = UNKNOWN if x._permuted else Recipe(x)
            break
        views.append(x)
        x = x._origin[0]
    while views:  # Not by recursion, since `x = x[:, 1:]` makes long chains.
        x = views.pop()
        parent, func, args, kwargs, item, _ = x._origin
        x._recipe = _called(x, func, (parent, *args), kwargs, item, True)
    return x._recipe  # type: ignore[no-any-return]


def _called(
    x: MaskedBatch, func: Any, args: Any, kwargs: Any, item: int | None, view: bool = False
) -> Recipe:
    needs: list[Recipe] = []
    recipe, depth = Recipe(x, func), 0
    recipe.args = tuple(_blanked(args, needs, view))
    if kwargs:
        recipe.kwargs = dict(zip(kwargs, _blanked(kwargs.values(), needs, view), strict=True))
    for own in needs:
        if own.depth >= depth:
            depth = own.depth + (not view)
    recipe.needs, recipe.depth, recipe.item, recipe.view = needs, depth, item, view
    recipe.dense = func in _POINTWISE or (func in _TURN and needs[0].dense)
    if depth < _DEEPEST:
        return recipe
    return Recipe(x) if func is Tensor.contiguous and not kwargs else UNKNOWN


def _blanked(values: Any, needs: list[Recipe], view: bool) -> list[Any]:
    """Arguments, with a recipe in place of each tensor. Those are also added to `needs`."""
    found = []
    for value in values:
        kind = type(value)
        if kind in _KEPT or (kind is slice and is_constant(value)):
            pass
        elif kind is MaskedBatch and (value._rank or value._rows.dtype not in _SIZES):
            if view or value._permuted or not is_contiguous(value):
                value = value._recipe or recipe_of(value)
            else:
                value = Recipe(value)
            needs.append(value)
        elif kind is tuple:
            value = tuple(_blanked(value, needs, view))
        else:
            value = _blank(value, needs, view)
        found.append(value)
    return found


def _blank(value: Any, needs: list[Recipe], view: bool) -> Any:
    """The same for one of the rarer kinds of argument."""
    if isinstance(value, PerExample):  # A batch here may be a size.
        return wrap(value._rows, value._layout) if type(value) is MaskedBatch else value
    if isinstance(value, (tuple, list)):
        return rebuild(value, _blanked(value, needs, view))
    if type(value) is slice:
        return slice(*_blanked((value.start, value.stop, value.step), needs, view))
    if not isinstance(value, Tensor):
        return None if isinstance(value, torch.Generator) else value
    if not value.dim() and value.dtype in _SIZES:
        return value.clone()
    needs.append(recipe_of(value))
    return needs[-1]


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, (tuple, list)) and not isinstance(value, PerExample):
        return rebuild(value, [x if type(x) is int else _mapped(x, change) for x in value])
    if type(value) is slice:
        return slice(*_mapped((value.start, value.stop, value.step), change))
    return change(value)


def _strided(shape: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device="cpu")


def signature(x: MaskedBatch) -> Any:
    """A key that is equal for the views which a loop makes in the same way at each step."""
    steps: list[Any] = []
    with private.unobserved():
        recipe = recipe_of(x)
    while recipe.view and len(steps) < 8 and not recipe.kwargs and is_constant(recipe.args[1:]):
        steps.append((recipe.func, repr(recipe.args[1:]), recipe.item))
        recipe = recipe.args[0]
        if type(recipe) is not Recipe:
            return object()
    return *steps, recipe.form if _is_blank(recipe) else recipe


def ask(question: Callable[..., bool], tensors: list[Any], lanes: Lanes) -> list[bool | None]:
    """For each example, `question(*tensors)` on blanks like the loop's, or None if unknown."""
    answers: list[bool | None] = []
    with private.unobserved(), torch.no_grad(), running(None), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        recipes = [recipe_of(x) for x in tensors]
        for lane in lanes.singles():
            blanks = _Blanks(lane)
            try:
                _solve(recipes, lane)
                own = [blanks.make(recipe) for recipe in recipes]
            except (Unknown, RecursionError):
                answers.append(None)
            else:
                answers.append(question(*own))
    return answers


def _solve(recipes: list[Recipe], lane: Lanes) -> None:
    """Find the strides of all that these are made from, oldest first, so that none recurses."""
    waiting, seen = [(recipe, False) for recipe in recipes], set()
    while waiting:
        recipe, ready = waiting.pop()
        if ready:
            with contextlib.suppress(Unknown):  # It may not be needed after all.
                _Blanks(lane).make(recipe)
            recipe.found.setdefault(lane, None)
        elif recipe not in seen and lane not in recipe.found:
            seen.add(recipe)
            if recipe.func is _choice:
                waiting += [(own, False) for _, own in among(recipe.args, lane)]
            elif recipe.needs:
                waiting += [] if recipe.view else [(recipe, True)]
                waiting += [(own, False) for own in recipe.needs]


class _Blanks:
    """Runs recipes for one example."""

    def __init__(self, lane: Lanes) -> None:
        self._lane = lane
        self._made: dict[Recipe, Tensor] = {}

    def make(self, recipe: Recipe) -> Tensor:
        chain = [recipe]
        while chain[-1].view and chain[-1] not in self._made and type(chain[-1].args[0]) is Recipe:
            chain.append(chain[-1].args[0])
        for step in reversed(chain):
            if step not in self._made:
                self._made[step] = self._run(step)
        return self._made[recipe]

    def _run(self, recipe: Recipe) -> Tensor:
        if recipe is UNKNOWN:
            raise Unknown
        if recipe.func is _GIVEN:
            return _strided(*recipe.args)
        if recipe.func is _choice:
            options = (own for _, own in among(recipe.args, self._lane))
            return self.make(next(options, UNKNOWN))
        if recipe.func is _OF_ITEM:
            inner, items, owners = recipe.args
            item = items & self._lane.owning(owners)
            _solve([inner], item)
            return _Blanks(item).make(inner)
        layout, axes, (_, *shape), dtype = recipe.form
        for axis, size in zip(axes, layout.sizes, strict=True):
            shape.insert(axis, int(size[layout.lanes.positions(self._lane)[0]]))
        if recipe.func is None or (not recipe.view and len(shape) - shape.count(1) < 2):
            return torch.empty(shape, dtype=dtype, device="cpu")
        if self._lane in recipe.found:
            if (stride := recipe.found[self._lane]) is None:
                raise Unknown
            return _strided(shape, stride, dtype)
        result: object = self._call(recipe)
        if not isinstance(result, Tensor) or list(result.shape) != shape:
            raise Unknown  # The shape depends on values.
        if recipe.view:
            return result
        recipe.found[self._lane] = result.stride()
        return _strided(shape, result.stride(), dtype)

    def _call(self, recipe: Recipe) -> Any:
        blanks = []

        def filled(value: Any) -> Any:
            if type(value) is Recipe:
                blanks.append(self.make(value))
                return blanks[-1]
            return unpack(value, self._lane)[0] if isinstance(value, PerExample) else value

        args = _mapped(recipe.args, filled)
        kwargs = {name: _mapped(value, filled) for name, value in recipe.kwargs.items()}
        # Zeros are good positions, but bad divisors. Neither they nor ones have an inverse.
        for byte, identity in (0, False), (1, False), (0, True):
            for blank in () if recipe.view else blanks:
                blank.untyped_storage().fill_(byte)  # type: ignore[attr-defined]
                if identity and blank.dim() > 1:
                    blank.diagonal(0, -2, -1).fill_(1)
            try:
                with torch.random.fork_rng([], enabled=not recipe.view):
                    result = recipe.func(*args, **kwargs)
                return result if recipe.item is None else result[recipe.item]
            except Exception:
                continue
        raise Unknown
