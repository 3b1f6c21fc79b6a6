"""The grad mode, autocast and the default dtype. A branch must leave them as it found them."""

import torch

from matchbox.errors import refusal

Modes = tuple[bool, torch.dtype, bool, bool]
_grad, _dtype, _autocast = torch.is_grad_enabled, torch.get_default_dtype, torch.is_autocast_enabled


def current() -> Modes:
    return _grad(), _dtype(), _autocast("cpu"), _autocast("cuda")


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
