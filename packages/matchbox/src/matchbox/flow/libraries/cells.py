"""PyTorch's recurrent cells as one op. For a vector, their own `forward` would dispatch four."""

from typing import Any

import torch
from torch import nn

from matchbox import private
from matchbox.dispatch import user_rules
from matchbox.flow.calls.tables import IN_PYTHON
from matchbox.flow.per_group import active
from matchbox.masked import MaskedBatch
from matchbox.rules.nn.recurrent import usual_step
from matchbox.rules.table import DECLINING
from matchbox.tracking.provenance import MARK

_SIMPLE = {"tanh": torch.rnn_tanh_cell, "relu": torch.rnn_relu_cell}
_GATED = {nn.GRUCell.forward: torch.gru_cell, nn.LSTMCell.forward: torch.lstm_cell}
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


@IN_PYTHON.function(nn.RNNCell.forward, *_GATED)
def _cell(forward: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 2 and not kwargs and type(x := args[0]) is MaskedBatch:
        op = _GATED.get(forward) or _SIMPLE.get(module.nonlinearity)
        watched = (
            user_rules.USER_RULES or private.mode_count() != 1 or not private.tracks_tangents()
        )
        weights = private.own_parameters(module, _WEIGHTS)
        if op and weights and not watched and MARK not in vars(x._rows):
            try:
                with private.unobserved():
                    if (result := usual_step(op, x, args[1], weights, active())) is not None:
                        return result
            except torch.OutOfMemoryError:
                raise
            except DECLINING:
                pass  # The ordinary way gives the loop's error.
    return forward(module, *args, **kwargs)
