"""The frame at which Dynamo starts. It may read this file, unlike the others here."""

from typing import Any

import torch


def step(stand_ins: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # The function must never run on the stand-ins.
        raise RuntimeError("Dynamo is switched off.")
    for x in stand_ins:
        x.detach()  # So that the graph has it as an input, even if only its size is read.
    return function(*args, **kwargs)
