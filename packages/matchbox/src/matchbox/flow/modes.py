"""Settings that all examples share: seeds, the grad mode, autocast and the default dtype."""

import random
from typing import Any

import numpy as np
import torch

from matchbox.errors import refusal
from matchbox.flow.per_group import for_each, own, owners
from matchbox.outside import seeds
from matchbox.state.lanes import diverged
from matchbox.tracking import ownership
from matchbox.values.base import find

Modes = tuple[bool, torch.dtype, bool, bool]
GENERATORS = (torch.Generator, *seeds.FOREIGN)
_SEEDING = {"seed", "manual_seed"}
SETTERS = {*_SEEDING, "manual_seed_all", "setstate", "set_state", "set_default_device"}
SETTERS |= {"set_rng_state", "set_rng_state_all"}
MAKERS = (torch.Generator, random.Random, np.random.RandomState, np.random.default_rng)


def current() -> Modes:
    autocast = torch.is_autocast_enabled
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast("cpu"), autocast("cuda")


def require(*allowed: Modes) -> None:
    """Check that the examples which ran last have left the modes as the others know them."""
    if current() not in allowed:
        grad, dtype, on_cpu, on_cuda = allowed[0]
        torch.set_grad_enabled(grad)
        torch.set_default_dtype(dtype)
        torch.set_autocast_enabled("cpu", on_cpu)
        torch.set_autocast_enabled("cuda", on_cuda)
        raise refusal(
            "Only some examples change the grad mode, autocast or the default dtype, but all of "
            "them share it. Use a with statement inside the branch."
        )


def make_generator(maker: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each example gets a generator of its own, which it may seed as it likes."""

    def make() -> Any:
        generator = maker(*own(args), **own(kwargs))
        ownership.note_object(generator)
        return generator

    return for_each(make)


def seed(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function or method that sets the state of a generator."""
    numpys = (func.__module__ or "").startswith("numpy")
    generator = getattr(
        func, "__self__", seeds.NUMPY_DEFAULT if numpys else torch.default_generator
    )
    made = ownership.makers(generator) is not None and not owners(generator)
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
