"""Compare every base model of transformers that shrinks to a tiny one with the loop.

Each runs unmodified, with random weights, on uneven examples. Values and gradients must agree.
A model is left out only if plain PyTorch cannot build it, run it, or repeat its own result.
Name some models, such as `mixtral rwkv`, to run only those, and to see their tracebacks.
"""

import argparse
import collections
import copy
import inspect
import sys
import textwrap
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import transformers
from timing import figure
from tiny_models import INPUTS, MODEL_MAPPING_NAMES, example_sets, kind_of, tiny_model

import matchbox
from matchbox.testing import assert_matches_loop

EXACT, FALLBACK, REFUSED, WRONG, LEFT_OUT = "exact", "fallback", "refused", "wrong", "left out"
TARGETS = {"text": 97}
CLOSE = {"rtol": 1e-3, "atol": 1e-3}  # For float32, since experts have no other kernel.


def outputs_of(model, kind):
    """The function of one example: every tensor that the model returns."""
    taken = inspect.signature(model.forward).parameters
    decodes = kind == "text" and model.config.is_encoder_decoder
    options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in taken else {}

    def run(x):
        out = model(x, decoder_input_ids=x[:, :7]) if decodes else model(x, **options)
        values = out.values() if isinstance(out, Mapping) else [out]
        return [value for value in values if isinstance(value, torch.Tensor)]

    return run


def examples_for(run, kind):
    """The first examples that the model takes. It raises if there are none."""
    for examples in example_sets(kind):
        try:
            outputs = [run(x) for x in examples]
            torch.testing.assert_close(run(examples[0]), outputs[0], msg="Its result is random.")
        except Exception as error:
            failure = error
        else:
            return examples, outputs
    raise failure


def greatest_gradient(model, outputs):
    """The size of the loop's gradients, or None if it has no backward pass."""
    try:
        sum(out.sum() for out in outputs if out.requires_grad).backward()
    except Exception:
        return None
    found = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return torch.cat(found).nan_to_num(0, 0, 0).abs().max().item()


def compare(model, kind, examples, expected, gradient):
    """What `explain` reports. It raises if the batch differs from the loop."""
    function, x = matchbox.batch(outputs_of(model, kind)), matchbox.MaskedBatch.fromlist(examples)
    with matchbox.explain() as report:
        with torch.no_grad():  # Before the loop, since some models change on their first call.
            outputs = function(x)
        for at, output in enumerate(outputs):
            own = output.examples() if type(output) is type(x) else [output] * len(examples)
            torch.testing.assert_close(
                own, [each[at] for each in expected], equal_nan=True, **CLOSE
            )
        # An element of a gradient is a sum, whose rounding follows the greatest terms.
        atol = max(CLOSE["atol"], 4 * torch.finfo().eps * (gradient or 0))
        with torch.set_grad_enabled(gradient is not None):
            assert_matches_loop(
                function, x, parameters=model.parameters(), **CLOSE | {"atol": atol}
            )
    return report


def judge(name, kind, dtype=torch.float32):
    """The verdict, with the report or the error."""
    torch.set_default_dtype(dtype)
    try:
        model = tiny_model(name).to(dtype)
        plain = copy.deepcopy(model)
        examples, expected = examples_for(outputs_of(plain, kind), kind)
    except Exception as error:
        return LEFT_OUT, error
    try:
        report = compare(model, kind, examples, expected, greatest_gradient(plain, expected[0]))
    except matchbox.BatchError as error:
        return REFUSED, error
    except Exception as error:  # Any other error breaks the promise too.
        if dtype is torch.float32 and isinstance(error, AssertionError):
            again = judge(name, kind, torch.float64)  # A deep random model amplifies rounding.
            if again[0] != LEFT_OUT:
                return again
        return WRONG, error
    return FALLBACK if report.fallbacks else EXACT, report


def sweep(names, kind, verbose):
    counts, ops = collections.Counter(), collections.Counter()
    for name in names:
        verdict, found = judge(name, kind)
        counts[verdict] += 1
        if isinstance(found, Exception):
            text = " ".join(f"{type(found).__name__}: {found}".split())[:200]
            if verbose:
                text += "\n" + "".join(traceback.format_exception(found))
        else:
            ops.update(own := sorted({entry.op for entry in found.fallbacks}))
            text = " ".join(own)
            if found.splits:  # As where a model treats a length of 1 apart.
                text += f" (groups ran apart at {Path(found.splits[0].where).name})"
            if verbose:
                text += "\n" + textwrap.indent(str(found), "    ")
        print(f"{name}: {verdict} {text}".rstrip(), flush=True)
    print(f"\n{kind}:", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    for op, count in ops.most_common():
        print(f"  {op} falls back in {count}")
    return counts


def record(kind, counts):
    total = counts.total() - counts[LEFT_OUT]
    title = f"Of {total} models for {kind} in transformers {transformers.__version__}"
    share = 100 * counts[EXACT] / total
    figure(f"{title}, exact with no fallback", share, "%", at_least=TARGETS.get(kind))
    figure("Of those models, exact with a fallback", counts[FALLBACK])
    figure("Of those models, refused", counts[REFUSED])
    figure("Of those models, wrong", counts[WRONG], at_most=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, or text, images or audio")
    asked = parser.parse_args().names
    if unknown := set(asked) - {*MODEL_MAPPING_NAMES, *INPUTS.values()}:
        parser.error(f"transformers has no base model of the type {', '.join(sorted(unknown))}.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    wrong = 0
    for kind in INPUTS.values():
        whole = not asked or kind in asked
        names = [n for n in MODEL_MAPPING_NAMES if (whole or n in asked) and kind_of(n) == kind]
        if names:
            counts = sweep(names, kind, verbose=not whole)
            wrong += counts[WRONG]
            if whole:
                record(kind, counts)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
