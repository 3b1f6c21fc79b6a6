"""Cases of recurrent cells and layers."""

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


# fmt: off
ANY_LENGTH = [
    lambda gru_cell, v: gru_cell(v, v), lambda gru_cell, v: gru_cell(v[0]),
    lambda tanh_cell, w, v: tanh_cell(w[:1], v), lambda relu_cell, v: relu_cell(v),
    lambda lstm_cell, v, w: lstm_cell(v[0], (v[0], w[0])),
    lambda gru_cell, x, y: gru_cell(x[0], y[0]),
    lambda lstm_cell, x, y: lstm_cell(x[0], (y[0], x[0])),
]

NOT_EMPTY = [
    lambda rnn, x: rnn(x), lambda rnn, x, v: rnn(x, v[None]),
    lambda rnn, table, v: rnn(table[None], v[None]), lambda relu_rnn, x: relu_rnn(x[0]),
    lambda gru, x, w: gru(x, w[:, None]), lambda gru, pair: gru(pair), lambda lstm, x: lstm(x),
    lambda lstm, x, w, v: lstm(x[0], (w * v, w)), lambda lstm, grid: lstm(grid),
    lambda projected, grid: projected(grid), lambda projected, pair: projected(pair),
    lambda bare, x: bare(x[0, :, None]), lambda rnn, grid, x: rnn(grid, x),
]

RANDOM = [
    lambda dropping, x: dropping(x),
]
