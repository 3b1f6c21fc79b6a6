"""The layers that models call most, without PyTorch's Python and its way back to the dispatcher."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from matchbox import private, upcalls
from matchbox.dispatch import direct, plans
from matchbox.flow.calls.functions import set_stand_in
from matchbox.flow.calls.tables import IN_PYTHON, home
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import ACTIVE

# Some libraries replace these functions, and then the layers must call theirs.
_LINEAR, _LAYER_NORM, _DROPOUT = F.linear, F.layer_norm, F.dropout
_SEQUENTIAL: Any = nn.Sequential.forward


def _linear(self: Any, input: Any) -> Any:
    args = input, private.member(self, "weight"), private.member(self, "bias")
    is_usual = type(input) is MaskedBatch and F.linear is _LINEAR
    result = direct.call(_LINEAR, args, {}) if is_usual else None
    return F.linear(*args) if result is None else result


def _layer_norm(self: Any, input: Any) -> Any:
    weight, bias = private.member(self, "weight"), private.member(self, "bias")
    args: Any = input, self.normalized_shape, weight, bias, self.eps
    if type(input) is not MaskedBatch or F.layer_norm is not _LAYER_NORM or not direct.is_open():
        return F.layer_norm(*args)
    args += (torch.backends.cudnn.enabled,)
    result = direct.call(torch.layer_norm, args, {})
    return torch.layer_norm(*args) if result is None else result


def _dropout(self: Any, input: Any) -> Any:
    is_off = self.training is False and type(self.p) is float and 0 <= self.p <= 1
    is_ready = type(input) is MaskedBatch and input._layout.lanes is ACTIVE.get()
    if is_off and is_ready and F.dropout is _DROPOUT and direct.is_open():
        return input
    return F.dropout(input, self.p, self.training, self.inplace)


def _sequential(self: Any, input: Any) -> Any:
    if type(self).__iter__ is not nn.Sequential.__iter__:
        return upcalls.rewritten(_SEQUENTIAL)(self, input)
    for module in self:
        input = upcalls.call(module, input)
    return input


def _activation(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 1 and not kwargs and type(args[0]) is MaskedBatch and direct.is_open()
    result = plans.run(function, args, kwargs) if is_usual else None
    return function(*args, **kwargs) if result is None else result


IN_PYTHON.function(F.relu, F.silu)(_activation)
_LAYERS: dict[Any, Any] = {nn.Linear: _linear, nn.LayerNorm: _layer_norm, nn.Dropout: _dropout}
for _kind, _forward in {**_LAYERS, nn.Sequential: _sequential}.items():
    if home(_kind.forward) == f"{_kind.__module__}.":  # It has not been replaced.
        set_stand_in(lambda _, forward=_forward: forward, _kind.forward)  # type: ignore[misc]
