"""Conjugate gradients on systems of different sizes. Each stops when its own residual is small."""

import compare
import torch

import matchbox


@matchbox.batch
def solve(a, b, tolerance=1e-6):
    a, b = a[0], b[0]
    x = torch.zeros_like(b)
    residual = direction = b
    error, steps = residual @ residual, 0
    while error.sqrt() > tolerance * b.norm():
        pushed = a @ direction
        rate = error / (direction @ pushed)
        x += rate * direction
        residual = residual - rate * pushed
        error, previous = residual @ residual, error
        direction = residual + error / previous * direction
        steps += 1
    return x, steps


def build(count):
    roots = [torch.randn(1, size, size) for size in torch.randint(2, 20, (count,))]
    a = [root @ root.mT / root.size(1) + torch.eye(root.size(1)) for root in roots]
    b = [torch.randn(1, root.size(1)) for root in roots]
    return solve, matchbox.MaskedBatch.fromlist(a), matchbox.MaskedBatch.fromlist(b)


if __name__ == "__main__":
    compare.main(build)
