"""`flex_attention` on batches. PyTorch's own is slow to start, so most tests use the definition."""

import types

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import matchbox
from matchbox.testing import assert_matches_loop

pytestmark = pytest.mark.filterwarnings("ignore")

SLOPES = torch.tensor([[0.5, 0.25], [1.0, 2.0]], dtype=torch.float64)


@pytest.fixture
def x(make):
    return make(2, (3, 1, 6, 3), 4)


def alibi(score, b, h, q, k):
    return score - SLOPES[b][h] * (q - k).abs()


def earlier(b, h, q, k):
    return k < q


def assert_equals_loop(function, x, strict=True):
    """Values only, since on the CPU PyTorch's own has no backward pass."""
    with matchbox.explain(strict=strict):
        found = matchbox.batch(function)(x)
    own = zip(*(item.examples() for item in found), strict=True)
    torch.testing.assert_close(list(own), [function(e) for e in x.examples()])


def test_it_agrees_with_pytorchs_own(x, monkeypatch):
    kind = torch.distributions.Distribution  # The first compilation turns their checks off.
    monkeypatch.setattr(kind, "_validate_args", kind._validate_args)

    def attend(x):
        mask = create_block_mask(earlier, None, None, x.size(2), x.size(2), x.device)
        one = x[:, :1]
        wanted = AuxRequest(lse=True)
        out, aux = flex_attention(x, one, one.cos(), alibi, mask, 0.3, True, return_aux=wanted)
        return out, aux.lse

    assert_equals_loop(attend, x.batch_select([0, 2]))


def by_definition(x, bias):
    return (x @ x.mT / 2 + bias).softmax(-1) @ x


def assert_equals_definition(flex, bias, x):
    def either(x):
        is_batch = isinstance(x, matchbox.MaskedBatch)
        return matchbox.batch(flex)(x) if is_batch else by_definition(x, bias(x))

    assert_matches_loop(either, x, strict=True)


def distances(x):
    places = torch.arange(x.size(2))
    return (places[:, None] - places).abs()


def test_no_function_and_a_shared_one(x):
    assert_equals_definition(lambda x: flex_attention(x, x, x), lambda x: 0, x)
    slopes = SLOPES[0, :, None, None]
    assert_equals_definition(
        lambda x: flex_attention(x, x, x, alibi), lambda x: -slopes * distances(x), x
    )


def test_functions_that_read_the_examples_own_values(x):
    def flex(x):
        keys, length, part = x[0, 0, :, 0], x.size(2), x[0, 0, :, 1] > 0

        def same_part(b, h, q, k):
            return part[q] == part[k]

        mask = create_block_mask(same_part, 1, 1, length, length, x.device)
        return flex_attention(x, x, x, lambda s, b, h, q, k: s + keys[k] / length, mask)

    def bias(x):
        part = x[0, 0, :, 1] > 0
        return (x[0, 0, :, 0] / x.size(2)).where(part[:, None] == part, -torch.inf)

    assert_equals_definition(flex, bias, x)


def test_a_function_finds_an_examples_values_in_an_object(x):
    @matchbox.batch
    def attend(x, flex):
        held = types.SimpleNamespace(scale=x.sum().detach(), length=x.size(2))
        if flex:
            return flex_attention(x, x, x, lambda s, b, h, q, k: s * held.scale / held.length)
        return (x @ x.mT / 2 * held.scale / held.length).softmax(-1) @ x

    torch.testing.assert_close(attend(x, True).examples(), attend(x, False).examples())


def test_bad_arguments_raise_the_loops_error(x):
    with pytest.raises(NotImplementedError, match="4D"):
        matchbox.batch(lambda x: flex_attention(x[0], x[0], x[0]))(x)


def test_compiled_in_a_branch_with_a_result_that_some_never_use(x):
    compiled = torch.compile(flex_attention)

    def flex(x):
        if x.size(2) == 1:
            return x
        out = compiled(x / (6 - x.size(2)), x, x, alibi)
        return out if x.size(2) == 3 else x

    def plain(x):
        bias = -SLOPES[0, :, None, None] * distances(x)
        return (x @ x.mT / 6 + bias).softmax(-1) @ x if x.size(2) == 3 else x

    def either(x):
        return matchbox.batch(flex)(x) if isinstance(x, matchbox.MaskedBatch) else plain(x)

    assert_matches_loop(either, x)
