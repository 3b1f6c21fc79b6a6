"""Cases for `test_rules.py`: recurrent."""

from torch import nn


def module(kind, *args, **options):
    return lambda make, t, s: kind(4, *args, **options)


INPUTS = {
    "tanh_cell": module(nn.RNNCell, 4),
    "relu_cell": module(nn.RNNCell, 3, False, "relu"),
    "gru_cell": module(nn.GRUCell, 4),
    "lstm_cell": module(nn.LSTMCell, 4),
    "rnn": module(nn.RNN, 4, batch_first=True),
    "relu_rnn": module(nn.RNN, 3, 2, nonlinearity="relu", bias=False, bidirectional=True),
    "gru": module(nn.GRU, 4, 2, batch_first=True, bidirectional=True),
    "lstm": module(nn.LSTM, 4, 2, batch_first=True, bidirectional=True),
    "projected": module(nn.LSTM, 5, 2, proj_size=3, bidirectional=True),
    "bare": module(nn.LSTM, 5, bias=False, proj_size=3),
    "dropping": module(nn.GRU, 3, 2, dropout=0.5, batch_first=True),
    "grid": lambda make, t, s: make(t, s, 4)[0],
    "pair": lambda make, t, s: make(2, t, 4)[0],
}

ANY_LENGTH = """
gru_cell(v, v); gru_cell(v[0]); tanh_cell(w[:1], v); relu_cell(v); lstm_cell(v[0], (v[0], w[0]))
gru_cell(x[0], y[0]); lstm_cell(x[0], (y[0], x[0]))
"""

NOT_EMPTY = """
rnn(x); rnn(x, v[None]); rnn(table[None], v[None]); relu_rnn(x[0]); gru(x, w[:, None]); gru(pair)
lstm(x); lstm(x[0], (w * v, w)); lstm(grid); projected(grid); projected(pair); bare(x[0, :, None])
rnn(grid, x)
"""

RANDOM = """
dropping(x)
"""
