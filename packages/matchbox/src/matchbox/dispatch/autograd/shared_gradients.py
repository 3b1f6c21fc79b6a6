"""The user's code that gets the gradient of a plain tensor, which is the sum over the examples.

The loop would give it each example's own. Both ways agree if the code is linear in the gradient, as
a mask or a straight-through estimator is. So its ops are watched, and any other use is refused.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked import unused
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.tracking import ownership
from matchbox.values.base import leaves, rebuild

_LINEAR, _CONSTANT, _OTHER = "linear", "constant", "other"
# For each hook's code or function's class, what its ops turned out to be.
_KINDS: "weakref.WeakKeyDictionary[Any, dict[Any, str]]" = weakref.WeakKeyDictionary()


def sharers() -> Lanes | None:
    """The examples that a plain tensor made now would serve, if there are several."""
    scope, lanes = ownership.current(), ACTIVE.get()
    if scope is None:
        return None
    if lanes is None and scope.receiver and not scope.receiver.has_looked_across():
        lanes = scope.receiver.lanes
    return lanes if lanes and lanes.count > 1 else None


def _refuse(name: str) -> Exception:
    return refusal(
        f"{name} would get the sum of all examples' gradients of a plain tensor, where the loop "
        "gives it each one's own. To work on the sum, set it up and call backward() outside the "
        "call that gets the batch. For each example's own, use a batch, as in w + x.new_zeros(())."
    )


def _is_pytorchs(code: Any) -> bool:
    home = getattr(getattr(code, "func", code), "__module__", None) or ""
    return home.startswith(("torch.autograd.", "torch.distributed.", "torch.utils.", "matchbox."))


def watch_function(function: type, result: Any) -> None:
    """Watch the backward of a custom function that has given this plain result."""
    if _is_pytorchs(function):
        return
    with private.unobserved():
        nodes = {x.grad_fn for x in leaves(result) if isinstance(x, Tensor)}
    for node in nodes:
        if private.function_of(node) is function:
            name = f"{function.__name__}.backward"
            private.around_backward(node, functools.partial(_run, function, name))


def hook_for(tensor: Tensor, hook: Callable[..., Any]) -> Callable[..., Any]:
    """What to register on a plain tensor, in place of the user's hook."""
    unused.mark_followed(tensor)
    return watched_hook(hook, lasts=tensor.is_leaf)


def watched_hook(hook: Callable[..., Any], lasts: bool = False) -> Callable[..., Any]:
    """A hook that `lasts`, as a parameter's does, may later run in passes that have no batch."""

    def run(gradient: Tensor | None) -> Any:
        if lasts and not unused.is_batchs_pass():
            return hook(gradient)
        name = f"The hook {getattr(hook, '__name__', type(hook).__name__)}"
        new = _run(getattr(hook, "__code__", run), name, hook, gradient)
        if new is None and gradient is not None:  # It only looks, perhaps with no op.
            raise _refuse(name)
        return new

    return run


def _after_accumulation(leaf: Tensor) -> None:
    raise _refuse("A hook of register_post_accumulate_grad_hook")


@contextmanager
def watching_leaves(roots: Sequence[Tensor]) -> Iterator[None]:
    """Watch the hooks of the parameters that a backward pass from these rows reaches."""
    replaced = []
    with private.unobserved():
        waiting: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
        seen = set(waiting)
        while waiting:
            edges = (node := waiting.pop()).next_functions
            for child, _ in edges:
                if child is not None and child not in seen:
                    seen.add(child)
                    waiting.append(child)
            if not edges and hasattr(node, "variable"):
                for after, hooks in enumerate(private.hook_tables(node.variable)):
                    for key, hook in list(hooks.items()):
                        if not _is_pytorchs(hook):
                            replaced.append((hooks, key, hook))
                            hooks[key] = _after_accumulation if after else watched_hook(hook)
    try:
        yield
    finally:
        for hooks, key, hook in replaced:
            if key in hooks:
                hooks[key] = hook


def _run(owner: Any, name: str, code: Callable[..., Any], *gradients: Any) -> Any:
    """`code(*gradients)`. It works on copies, so that any which it keeps will show."""
    with private.unobserved():
        if not all(_is_dense(x) for x in gradients if x is not None):
            return code(*gradients)
        watcher = _Watcher(_KINDS.setdefault(owner, {}), name)
        own = _mapped(gradients, lambda x: watcher.mark(x.clone()))
    with watcher:
        result = code(*own)
    with private.unobserved():
        unseen = any(isinstance(x, Tensor) and not watcher.follows(x) for x in leaves(result))
        result = _mapped(result, Tensor.clone)
        del own
        if not torch.is_grad_enabled() and watcher.is_kept():  # A graph would keep some too.
            raise _refuse(name)
        # A result that no op led to is a constant, or comes from NumPy or a kernel of its own.
        if unseen and watcher.kind(None, code, gradients, {}, lambda x: True) is _OTHER:
            raise _refuse(name)
    return result


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_meta


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, (tuple, list)):
        return rebuild(value, [_mapped(x, change) for x in value])
    if isinstance(value, dict):
        return {key: _mapped(x, change) for key, x in value.items()}
    return change(value) if isinstance(value, Tensor) else value


class _Watcher(private.DispatchMode):  # type: ignore[misc]
    """Follows what comes from a gradient, and refuses an op that is not linear in them."""

    def __init__(self, kinds: dict[Any, str], name: str) -> None:
        super().__init__()
        self._kinds, self._name = kinds, name
        self._memory: dict[int, Any] = {}

    def mark(self, x: Tensor) -> Tensor:
        if _is_dense(x):
            self._memory[private.storage_id(x)] = weakref.ref(x.untyped_storage())
        return x

    def follows(self, x: Any) -> bool:
        ref = self._memory.get(private.storage_id(x)) if isinstance(x, Tensor) else None
        return ref is not None and ref() is not None

    def is_kept(self) -> bool:
        return any(ref() is not None for ref in self._memory.values())

    def kind(self, key: Any, op: Any, args: Any, kwargs: Any, varies: Any) -> str:
        if key not in self._kinds:
            self._kinds[key] = _try_out(op, args, kwargs, varies)
        return self._kinds[key]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.__name__
        given = [] if op.is_view else list(leaves((args, kwargs)))
        followed = tuple(map(self.follows, given))
        if not any(followed) or "_like." in name or name.startswith("new_"):
            return op(*args, **kwargs)
        key = op, followed, tuple(x == 0 for x in given if isinstance(x, (int, float)))
        sends = "c10d" in op.namespace  # Other processes would have to try it out too.
        kind = _LINEAR if sends else self.kind(key, op, args, kwargs, self.follows)
        if kind is _OTHER:
            raise _refuse(self._name)
        result = op(*args, **kwargs)
        return _mapped(result, self.mark) if kind is _LINEAR else result


def _try_out(op: Any, args: Any, kwargs: Any, varies: Callable[[Tensor], bool]) -> str:
    """What kind of function an op is of some of its arguments, judged by random values."""

    def run(first: float, second: float) -> list[Any]:
        generator = torch.Generator().manual_seed(0)

        def probe(x: Tensor) -> Any:
            if not varies(x):
                return x.clone()
            a, b = torch.randn(2, *x.shape, generator=generator, device="cpu")
            return (first * a - second * b.copysign(a)).to(x)  # The two differ in sign.

        own, named = _mapped((args, kwargs), probe)
        result = op(*own, **named)
        return [x for x in leaves(own if result is None else result) if x is not None]

    try:
        with torch.no_grad(), private.unpacking_again():
            zero = run(0, 0)
            runs = [(run(s, 0), run(0, s), run(s, s)) for s in (2.0**-8, 1.0, 2.0**10, 2.0**30)]
    except Exception:
        return _OTHER
    kind = _CONSTANT
    for at, base in enumerate(zero):
        trials = [[found[at] for found in own] for own in runs]
        if isinstance(base, Tensor) and (base.is_floating_point() or base.is_complex()):
            if _finite(base).any() or not all(_adds_up(*own) for own in trials):
                return _OTHER
            kind = _LINEAR
        elif not all(_same(x, base) for own in trials[:3] for x in own):  # Halves overflow later.
            return _OTHER
    return kind


def _finite(x: Tensor) -> Any:
    return x.to_dense().nan_to_num(0, 0, 0)


def _same(a: Any, b: Any) -> bool:
    return bool(a.equal(b) if isinstance(a, Tensor) else a == b)


def _adds_up(a: Tensor, b: Tensor, both: Tensor) -> bool:
    if not both.numel() or not a.shape == b.shape == both.shape:
        return a.shape == b.shape == both.shape
    size = _finite(a).abs().max() + _finite(b).abs().max()
    return bool(_finite(a + b - both).abs().max() <= size / 32)  # Enough for bfloat16.
