"""In a branch, a number that differs elsewhere may be the only per-example operand, and agree."""

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox.testing import assert_matches_loop

OPS = """t + n; n - t; t * n; t / n; t**n; t % n; t < n; t.add(n); t.add(t, alpha=n); t.clamp(max=n)
    t.clamp(n, n + 1); torch.where(t > 0, t, n); t.masked_fill(t > 0, n); t.lerp(t * 2, n / 4)
    torch.full_like(t, n); t.new_full((1,), n); t.new_zeros(n); t.repeat(*[n] * max(t.dim(), 1))
    t.expand(n, *t.shape); t.reshape(n - 2, -1); t.flatten()[n - 3]; t.flatten()[: n - 2]
    t.flatten().roll(n); t.flatten().narrow(0, 0, n - 2); t.flatten().topk(n - 2).values
    t.flatten().repeat_interleave(n); F.pad(t.flatten(), (0, n)); t.flatten().split(n)
    t.flatten().chunk(n); t.unsqueeze(n - 3); t.sum(n - 3); t.tile(n); t.norm(n); t.clone().fill_(n)
    t.clone().add_(n); t.clone().mul_(n); F.one_hot(t.long() * 0, n); F.leaky_relu(t, n); t == n
    t.flatten().select(0, n - 3); t.view(-1, 1).tril(n - 3); t.isclose(t + n); torch.isin(t, n)
    t.flatten().unfold(0, n - 2, 1); t.flatten().index_fill(0, torch.tensor([0]), n)
    t.round(decimals=n)
    F.interpolate(t.view(1, 1, -1), n); F.adaptive_avg_pool1d(t.view(1, 1, -1), n); t.fmod(n)
    torch.fft.fft(t.flatten(), n); t.flatten().softmax(n - 3); torch.bucketize(n, t.flatten())"""
SOURCES = [source.strip() for source in OPS.replace("\n", ";").split(";")]


@pytest.mark.parametrize("source", SOURCES)
def test_it_matches_the_loop(source, tmp_path):
    path = tmp_path / "program.py"
    path.write_text(f"def f(n, t):\n    return ({source}) if n == 3 else None\n")
    names = {"torch": torch, "F": F, "__name__": "program"}
    exec(compile(path.read_text(), path, "exec"), names)
    for numbers in [5, 3, 7], [3, 5, 3]:
        for shape in (), (1,), (1, 1), (2,), (2, 1):
            t = torch.linspace(1, 2, 2)[: torch.Size(shape).numel()].view(shape)
            assert_matches_loop(matchbox.batch(names["f"]), matchbox.each(numbers), t)
