"""Inverses, solvers and decompositions of matrices that have one size in all examples."""

from typing import Any

import torch
from torch import Tensor, linalg

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import normal_dim
from matchbox.rules.operands.broadcasting import as_batch, same_shape, sizes_of
from matchbox.rules.operands.cores import on_cores
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.shape.dimensions import movedim, squeeze, unsqueeze
from matchbox.rules.table import decline_if, named, rule

_OF_ONE = """cholesky cholesky_ex cond det eigvalsh inv inv_ex lu lu_factor matrix_exp matrix_power
    matrix_rank pinv slogdet svdvals"""
_OLDER = "cholesky_inverse det inverse logdet matrix_exp matrix_power pinverse slogdet"


def _on_matrices(op: Any, matrices: list[Tensor], args: Any, kwargs: Any) -> Any:
    decline_if(any(isinstance(x, Tensor) for x in (*args, *kwargs.values())))
    # One bad matrix can change the algorithm for all, or make the kernel raise.
    return on_cores(lambda *rows: op(*map(require_finite, rows), *args, **kwargs), matrices, 2)


@rule(*(getattr(linalg, name) for name in _OF_ONE.split()), _OLDER, with_op=True, restrides=True)
def of_one(op: Any, x: MaskedBatch, *args: Any, **kwargs: Any) -> Any:
    return _on_matrices(op, [x], args, kwargs)


@rule(linalg.eigh, linalg.qr, linalg.svd, with_op=True, restrides=True)
def basis(op: Any, x: MaskedBatch, *args: Any, **kwargs: Any) -> Any:
    # On a GPU, a batch of matrices has other algorithms, which choose other signs.
    decline_if(not x.is_cpu)
    return _on_matrices(op, [x], args, kwargs)


@rule(linalg.solve_triangular, "cholesky_solve", with_op=True, restrides=True)
def of_two(op: Any, a: Tensor, b: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return _on_matrices(op, [a, b], args, kwargs)


@rule(linalg.solve, restrides=True)
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Any:
    """PyTorch takes `B` for vectors if its shape fits, so each example must decide alike."""
    fitting, own = sizes_of(A)[:-1], sizes_of(B)
    if B.dim() == 1 or same_shape(fitting, own):
        decline_if(not left)
        return squeeze(_solve_matrices(A, unsqueeze(as_batch(B), -1), left), -1)
    if len(own) == len(fitting):
        fits: Any = True
        for one, other in zip(fitting, own, strict=True):
            fits = fits & (one == other)
        decline_if(fits is not False and fits.any())
    return _solve_matrices(A, B, left)


def _solve_matrices(a: Tensor, b: Tensor, left: bool) -> Any:
    return _on_matrices(linalg.solve, [a, b], (), {"left": left})


@rule(linalg.cross, *named("cross"), with_op=True)
def cross(op: Any, x: Tensor, other: Tensor, dim: int | None = None) -> Any:
    # Without `dim`, the older spelling takes the first dimension of size 3.
    decline_if(x.dim() != other.dim() or (dim is None and op is not linalg.cross))
    dim = normal_dim(-1 if dim is None else dim, x.dim())
    pair = [movedim(as_batch(each), dim, -1) for each in (x, other)]
    return movedim(on_cores(torch.linalg.cross, pair, 1), -1, dim)
