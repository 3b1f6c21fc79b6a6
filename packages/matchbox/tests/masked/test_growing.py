"""A decoder's cache lies in a shared buffer. Nothing that a program does may show that."""

import random

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox.masked import growing
from matchbox.testing import assert_matches_loop


class Cache:
    def __init__(self, keys):
        self.keys, self.values = keys, keys.cos()

    def step(self, new, mask=None):
        self.keys = torch.cat([self.keys, new], dim=-2)
        self.values = torch.cat((self.values, new.cos()), 2)
        if mask is not None:
            mask = self.keys[:, :1, None, :, 0] * 1
            mask = (mask > 0) | (mask == mask.max()) if new.size(2) == 1 else mask
        query = torch.cat([new, -new], 1)
        out = F.scaled_dot_product_attention(query, self.keys, self.values, mask, enable_gqa=True)
        return out[:, :2, -1:] + new[:, :, -1:].roll(1, -1)


@matchbox.batch
def decode(prompt, actions, steps):
    cache, kept = Cache(prompt), []
    new = prompt[:, :, -1:]
    for step, action in enumerate(actions):
        if step == steps:
            break
        if action == "keep":
            kept.append(cache.keys)
        elif action == "go back" and kept:
            cache.keys = kept[-1]
            cache.values = cache.keys.cos()
        elif action == "write":
            cache.keys[:, :, 0] += 1
        elif action == "write to kept" and kept:
            kept[-1].mul_(0.5)
        elif action == "twice":
            new = torch.cat([new, new.sin()], 2)
        elif action == "fork":
            kept.append(torch.cat([cache.keys, new * 2], 2))
        if action != "some" or new.sum() > 0:
            new = cache.step(new, True if action == "mask" else None).tanh()
    return new, cache.keys, cache.values, kept


ACTIONS = ["step"] * 6 + [
    "keep",
    "go back",
    "write",
    "write to kept",
    "twice",
    "fork",
    "some",
    "mask",
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("seed", range(8))
def test_programs_that_keep_fork_and_write_to_a_cache(make, monkeypatch, mode, seed):
    monkeypatch.setattr(growing, "_LEAST_SPARE", 2)
    rng = random.Random(seed)
    with mode():
        prompt = make(2, tuple(rng.randint(1, 6) for _ in range(4)), 3)
        steps = matchbox.each([rng.randint(2, 12) for _ in range(4)])
        assert_matches_loop(decode, prompt, tuple(rng.choices(ACTIONS, k=12)), steps)


def test_a_cache_is_not_packed_while_it_grows_or_sheds(make, monkeypatch):
    fetched, fetch = [], growing._fetch
    monkeypatch.setattr(growing, "_fetch", lambda x: fetched.append(1) or fetch(x))

    @matchbox.batch
    def run(prompt, steps):
        cache, new = Cache(prompt), prompt[:, :, -1:]
        for _ in range(steps):
            new = cache.step(new).tanh()
        return new

    with torch.no_grad():
        given = make(2, (3, 1, 5, 4), 3), matchbox.each([30, 4, 9, 25])
        assert_matches_loop(run, *given, strict=True)
    assert not fetched


def test_a_cache_that_is_returned_holds_batches(make):
    @matchbox.batch
    def run(prompt, steps, out):
        out.append(cache := Cache(prompt))
        for _ in range(steps):
            cache.step(prompt[:, :, -1:])

    with torch.no_grad():
        run(make(2, (3, 1, 5), 3), matchbox.each([4, 2, 6]), out := [])
    assert type(out[0].keys) is matchbox.MaskedBatch
    assert out[0].keys.size(2).examples() == [7, 3, 11]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_key_that_is_not_finite_stays_with_its_example(make, bad):
    @matchbox.batch
    def run(prompt, factor):
        cache, new = Cache(prompt), prompt[:, :, -1:]
        return [cache.step(new * factor if step == 2 else new) for step in range(4)]

    with torch.no_grad():
        assert_matches_loop(run, make(2, (3, 1, 5), 3), matchbox.each([1.0, bad, 2.0]))


@pytest.mark.parametrize("kind", [torch.bool, torch.float64])
def test_an_encoders_keys_are_read_again_after_a_write(make, kind):
    @matchbox.batch
    def run(memory, steps):
        keys, new = memory * 1, memory[:, :, -1:]
        mask = keys[:, :1, None, :, 0]
        mask = (mask > 0) | (mask == mask.max()) if kind is torch.bool else mask * 1
        for step in range(steps):
            new = F.scaled_dot_product_attention(new, keys, memory, mask)
            if step == 2:
                keys *= -1
        return new

    with torch.no_grad():
        given = make(2, (3, 1, 5, 5), 3), matchbox.each([2, 4, 6, 8])
        assert_matches_loop(run, *given, strict=True)


def test_gradients_pass_through_a_cache(make):
    assert_matches_loop(decode, make(2, (3, 1, 5), 3), ("step",) * 4, matchbox.each([4, 2, 3]))
