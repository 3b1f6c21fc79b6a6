"""The frame at which Dynamo starts. It may read this file, unlike the others here.

The function gets aliases of the stand-ins. Of an input itself, Dynamo would read `x.mT` or
`x.shape` outside the graph, and so from the stand-in.
"""

from typing import Any

import torch

# An argument is a pair of a kind and its contents. The other kinds are types of containers.
STAND_IN, AS_IT_IS = "stand-in", "as it is"


def step(stand_ins: Any, function: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """The function's result, and the lists and dicts that were built for it, inner ones first."""
    if not torch.compiler.is_dynamo_compiling():  # The function must never run on the stand-ins.
        raise RuntimeError("Dynamo is switched off.")
    aliases, built = [torch.ops.aten.alias.default(x) for x in stand_ins], []  # type: ignore[var-annotated]
    args = [_build(own, aliases, built) for own in args]
    return function(*args, **{key: _build(own, aliases, built) for key, own in kwargs}), built


def _build(argument: Any, aliases: list[Any], built: list[Any]) -> Any:
    kind, contents = argument
    if isinstance(kind, str):
        return aliases[contents] if kind == STAND_IN else contents
    if kind is dict:
        built.append({key: _build(own, aliases, built) for key, own in contents})
    elif kind is list:
        built.append([_build(own, aliases, built) for own in contents])
    else:
        items = [_build(own, aliases, built) for own in contents]
        return tuple(items) if kind is tuple else kind(*items)
    return built[-1]
