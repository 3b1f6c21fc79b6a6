"""Random generators of Python, NumPy and PyTorch: making them, seeding them, and Python's draws."""

import random
from typing import Any

import numpy as np
import torch

from matchbox.errors import refusal
from matchbox.flow.calls.tables import FIRST, IN_PYTHON
from matchbox.flow.containers import list_methods
from matchbox.flow.effects.sharing import bystanders
from matchbox.flow.expressions.attributes import narrow_number
from matchbox.flow.per_group import active, for_each, own
from matchbox.merge import merge
from matchbox.outside import seeds
from matchbox.state.lanes import diverged, running
from matchbox.tracking import ownership
from matchbox.values.base import find
from matchbox.values.columns import DECLINED
from matchbox.values.lists import LocalList, UnevenList

_GENERATORS = (torch.Generator, *seeds.FOREIGN)
_SEEDING = {"seed", "manual_seed"}
_SETTERS = {*_SEEDING, "manual_seed_all", "setstate", "set_state", "set_default_device"}
_SETTERS |= {"set_rng_state", "set_rng_state_all"}


@FIRST.function(torch.Generator, random.Random, np.random.RandomState, np.random.default_rng)
def _make_generator(maker: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each example gets a generator of its own, which it may seed as it likes."""

    def make() -> Any:
        generator = maker(*own(args), **own(kwargs))
        ownership.note_object(generator)
        return generator

    return for_each(make)


@FIRST.function(np.random.seed)
@FIRST.method(*_GENERATORS, names=_SETTERS)
@IN_PYTHON.module("torch.", when=lambda function: function.__code__.co_qualname in _SETTERS)
def _seed(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function or method that sets the state of a generator."""
    numpys = (func.__module__ or "").startswith("numpy")
    generator = getattr(
        func, "__self__", seeds.NUMPY_DEFAULT if numpys else torch.default_generator
    )
    made = ownership.makers(generator) is not None and not bystanders(generator)
    args, kwargs = own((args, kwargs)) if made else (args, kwargs)
    if not made and (diverged() or find((args, kwargs)) is not None):
        raise refusal(
            f"Only some examples call {func.__name__}() like this, but all of them share what it "
            "sets. Call it for all examples alike, or make a generator under @matchbox.batch, "
            "as with torch.Generator().manual_seed(seed)."
        )
    result, given = func(*args, **kwargs), [*args, *kwargs.values()]
    if not made and func.__name__ in _SEEDING and given and given[0] is not None:
        seeds.note(generator)
    return result


@FIRST.method(random.Random)
def _draw(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each example draws for itself, unless all of them have just seeded the generator alike."""
    if method.__name__ == "getstate":
        return DECLINED
    if method.__name__ == "shuffle":
        if args and isinstance(args[0], (LocalList, UnevenList)):
            return list_methods.edit(args[0], method)
        raise refusal("Examples cannot each shuffle one list in place. Use random.sample.")
    if seeds.is_seeded(method.__self__) and find((args, kwargs)) is None:
        return seeds.draw(method.__self__, lambda: method(*args, **kwargs))
    parts = []
    for lane in active().singles():
        with running(lane):
            parts.append((lane, method(*map(narrow_number, args), **kwargs)))
    return merge(parts)
