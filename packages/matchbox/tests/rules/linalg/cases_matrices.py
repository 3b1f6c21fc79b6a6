"""Cases of inverses, solvers and decompositions."""

import torch
from torch import linalg


def positive(x):
    return x @ x.mT + torch.eye(3, dtype=x.dtype)


INPUTS = {
    "a": lambda make, t, s: make(t, 3, 3) + 4 * torch.eye(3).double(),
    "b": lambda make, t, s: make(t, 3, 2),
    "p": lambda make, t, s: positive(make(t, 3, 3)),
    "one": lambda make, t, s: positive(make(3, t))[0],
    "points": lambda make, t, s: make(t, 3),
    "shared": lambda make, t, s: positive(torch.randn(3, 3).double()),
}


# fmt: off
NOT_EMPTY = [
    lambda points: linalg.cross(points, points.cos()), lambda b: b.cross(b.cos(), 2),
    lambda points, shared: torch.cross(shared[None, :1], points, dim=-1),
]

# A kernel that may fail tells the host whether it has.
READS_VALUES = [
    lambda a, one: (linalg.inv(a), one.inverse()), lambda a: linalg.inv_ex(a),
    lambda a, one: (linalg.det(a), one.det()), lambda a: (linalg.slogdet(a), a.slogdet()),
    lambda p: p.logdet(), lambda p: (linalg.cholesky(p), linalg.cholesky_ex(p, upper=True)),
    lambda p: linalg.cholesky(p).cholesky_inverse(), lambda b, a: b.cholesky_solve(a.tril()),
    lambda one: linalg.eigvalsh(one, "U"), lambda b: linalg.svdvals(b), lambda a: linalg.cond(a),
    lambda b: (linalg.pinv(b), b.pinverse()), lambda b: linalg.matrix_rank(b),
    lambda a: (linalg.matrix_exp(a.double() / 4), (a.double() / 4).matrix_exp()),
    lambda a: (linalg.matrix_power(a, -2), a.matrix_power(3)),
    lambda a: (linalg.lu(a), linalg.lu_factor(a)), lambda a, b: linalg.solve(a, b),
    lambda a, points: linalg.solve(a, points), lambda a, shared: linalg.solve(a, shared[0]),
    lambda shared, b: linalg.solve(shared, b.mT, left=False), lambda one, b: linalg.solve(one, b),
    lambda a, b: linalg.solve_triangular(a, b, upper=False, unitriangular=True),
    lambda p: linalg.eigh(p), lambda b: linalg.qr(b), lambda b: linalg.svd(b, False),
]

NO_RULE = [
    lambda x: linalg.inv(x @ x.mT + torch.eye(x.size(1))),
    lambda b: linalg.qr(b.detach(), "r"),
]
