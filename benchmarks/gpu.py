"""Run Matchbox's CUDA tests, then time training steps in bfloat16 at width 768.

`python benchmarks/gpu.py` needs Matchbox, pytest and its plugins, and for BERT, transformers.
`--no-tests` skips the tests. `--trial` runs a tiny version on the CPU, only to check this script.
The file is not named cuda.py, which would hide a package that torch imports.
"""

import argparse
import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from offline import OFFLINE
from sequence_models import Block, Contender, lengths_of, pad
from timing import race, report
from torch import Tensor, nn

import matchbox

os.environ.update(OFFLINE)  # transformers reads these as it is imported.
HEADS, DROPOUT = 12, 0.1


class Encoder(nn.Module):
    """Runs on one example, on a padded batch with a mask, and on a jagged tensor."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def attend(self, qkv: Tensor, mask: Tensor | None) -> Tensor:
        parts = qkv.chunk(3, -1)
        if qkv.is_nested and qkv.is_cpu:  # Only the CUDA kernels take jagged views.
            parts = tuple(x.contiguous() for x in parts)
        q, k, v = (x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in parts)
        out = F.scaled_dot_product_attention(q, k, v, mask, DROPOUT * self.training)
        return out.transpose(1, 2).flatten(-2)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        keys = None if mask is None else mask[:, None, None]
        for block in self.blocks:
            x = block(x, lambda qkv: self.attend(qkv, keys))
        return pooled(x, mask)


class Bert(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        from transformers import BertConfig, BertModel

        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
        self.model = BertModel(BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return pooled(self.model(inputs_embeds=x, attention_mask=mask).last_hidden_state, mask)


def pooled(x: Tensor, mask: Tensor | None) -> Tensor:
    if x.is_nested:  # Its own mean has no working gradient.
        rows, lengths = x.values(), x.offsets().diff()
        owners = torch.repeat_interleave(lengths, output_size=len(rows))
        sums = rows.new_zeros(len(lengths), rows.size(1), dtype=torch.float32)
        return (sums.index_add(0, owners, rows.float()) / lengths[:, None]).to(x.dtype)
    return x.mean(1) if mask is None else (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def batched(model: Callable[..., Tensor]) -> Contender:
    return lambda examples: model(matchbox.MaskedBatch.fromlist(examples)).data


def padded(model: Callable[..., Tensor]) -> Contender:
    return lambda examples: model(*pad(examples))


def jagged(model: Callable[..., Tensor]) -> Contender:
    def run(examples: list[Tensor]) -> Tensor:
        rows, lengths = torch.cat(examples, 1)[0], lengths_of(examples)
        offsets = F.pad(lengths.cumsum(0), (1, 0)).to(rows.device, non_blocking=True)
        extremes = {"min_seqlen": int(lengths.min()), "max_seqlen": int(lengths.max())}
        return model(torch.nested.nested_tensor_from_jagged(rows, offsets, **extremes))

    return run


def measure(kind: type[nn.Module], trial: bool) -> None:
    device, dtype = ("cpu", torch.float32) if trial else ("cuda", torch.bfloat16)
    width, depth, count, median = (96, 1, 4, 8) if trial else (768, 12, 64, 128)
    compiled = functools.partial(torch.compile, backend="aot_eager" if trial else "inductor")
    torch.manual_seed(0)
    model = kind(width, depth).to(device, dtype)
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.7, count).round().clip(2, 512)
    examples = [torch.randn(1, int(n), width, device=device, dtype=dtype) for n in lengths]
    target = torch.randn(count, width, device=device, dtype=dtype)
    contenders = {
        "matchbox": batched(matchbox.batch(lambda x: model(x))),
        "matchbox, compiled": batched(compiled(matchbox.batch(lambda x: model(x)))),
        "padded": padded(model),
        "padded, compiled": padded(compiled(model)),
    }
    if kind is Encoder:  # BERT's own code does not take jagged tensors.
        contenders |= {"jagged": jagged(model), "jagged, compiled": jagged(compiled(model))}

    def step(name: str) -> Tensor:
        out = contenders[name](examples)
        torch.autograd.grad((out * target).mean(), list(model.parameters()), allow_unused=True)
        if not trial:
            torch.cuda.synchronize()
        return out.detach().float()

    model.eval()  # Without dropout, all must agree.
    expected = step("padded")
    for name in list(contenders):
        try:
            error = (step(name) - expected).norm() / expected.norm()
        except Exception as failure:
            if "jagged" not in name:
                raise
            print(f"{name} is left out: {type(failure).__name__}: {str(failure)[:200]}")
            del contenders[name]
        else:
            assert error < 0.05, f"{name} is {error:.0%} off."
    model.train()
    seconds = race({name: functools.partial(step, name) for name in contenders}, 1 if trial else 15)
    title = (
        f"{kind.__name__}, {depth} layers of width {width}, dropout {DROPOUT}, {count} examples, "
        f"median length {median} ({lengths.mean() / lengths.max():.0%} real), {dtype} on "
        f"{'the CPU' if trial else torch.cuda.get_device_name()}"
    )
    for ours in ("matchbox", "matchbox, compiled"):
        report(title, seconds, ours)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--trial", action="store_true")
    options, status = parser.parse_args(), 0
    if not options.trial and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device.")
    if not options.no_tests and not options.trial:
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "packages/matchbox"]
        status = subprocess.run(tests, cwd=Path(__file__).resolve().parents[1]).returncode
    measure(Encoder, options.trial)
    if importlib.util.find_spec("transformers"):
        measure(Bert, options.trial)
    else:
        print("BERT is left out, since transformers is not installed.")
    return status


if __name__ == "__main__":
    sys.exit(main())
