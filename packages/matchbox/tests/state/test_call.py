"""Decorated calls in threads and tasks, and what they leave behind."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import itertools
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.state.call import OUTSIDE
from matchbox.testing import assert_matches_loop


@matchbox.batch
def walk(x):
    total, seen = torch.zeros(1, 4, dtype=x.dtype), []
    for step in x.unbind(1):
        if step.sum() > 0:
            total += step
            continue
        seen.append(step if step.max() > 1 else -step)
    return total + sum([item * 2 for item in seen])


def state():
    variables = {v.name: x for v, x in contextvars.copy_context().items() if "matchbox" in v.name}
    left = {name: x for name, x in variables.items() if x and x is not OUTSIDE}
    return left, torch.overrides.has_torch_function((torch.ones(1),)), torch.is_grad_enabled()


CLEAN = {}, False, True


def test_threads_rewrite_and_run_the_same_functions_at_once(make):
    @matchbox.batch
    def fresh(x):
        for step in x.unbind(1):
            if step.sum() > 1:
                return walk(x)
        return x.sum(1)

    def run(batch):
        barrier.wait()
        return fresh(batch)

    batches = [make(tuple(range(1, n)), 4) for n in range(3, 9)]
    barrier, filters = threading.Barrier(6), warnings.filters[:]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            outputs = list(pool.map(run, batches))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == filters
    for batch, output in zip(batches, outputs, strict=True):
        torch.testing.assert_close(output.examples(), [fresh(x) for x in batch.examples()])


def test_a_thread_started_within_a_call(x):
    noise = matchbox.batch(lambda x: torch.rand(()))

    @matchbox.batch
    def spawn(x):
        if x.size(1) > 2:
            return pool.submit(walk, x).result()
        return pool.submit(contextvars.copy_context().run, walk, x * 2).result()

    @matchbox.batch
    def draw(x):
        return pool.submit(contextvars.copy_context().run, noise, x).result()

    @matchbox.batch
    def without_context(x):
        return pool.submit(walk, x * 2).result() if x.size(1) > 2 else None

    with ThreadPoolExecutor(1) as pool:
        assert_matches_loop(spawn, x)
        assert len(draw(x).data.unique()) == 6
        with pytest.raises(BatchError, match="missing for example"):
            without_context(x)


def test_tasks_and_contexts_that_outlive_a_call(x):
    async def later():
        await asyncio.sleep(0)
        return len(x.examples()), walk(x)

    @matchbox.batch
    def start(x):
        if x.size(1) > 2:
            return asyncio.create_task(later()), contextvars.copy_context()
        return None

    async def main():
        task, context = start(x).examples()[0]
        count, result = await task
        assert count == 6
        return result, context.run(walk, x), await asyncio.to_thread(walk, x)

    for result in asyncio.run(main()):
        torch.testing.assert_close(result.examples(), [walk(e) for e in x.examples()])


def test_another_batch_within_a_call_is_refused(x, make):
    examples = make((1, 2), 4).examples()
    with pytest.raises(BatchError, match=r"test_call.py:\d+: A batch"):
        matchbox.batch(lambda x: walk(MaskedBatch.fromlist(examples)))(x)
    alike = MaskedBatch.fromlist(examples * 3)
    builders = (
        lambda: MaskedBatch.fromlist(examples * 3),
        functools.partial(MaskedBatch, alike.data, alike.mask, alike.dims),
    )
    for build in builders:
        with pytest.raises(BatchError, match="a new batch cannot be made"):
            matchbox.batch(lambda x, make: walk(make()) if x.size(1) > 2 else 0)(x, build)
    assert state() == CLEAN


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit])
def test_an_exception_leaves_no_state(x, kind):
    @matchbox.batch
    def fail(x):
        with torch.no_grad():
            for step in x.unbind(1):
                if step.sum() > 0:
                    raise kind

    with pytest.raises(kind):
        fail(x)
    assert state() == CLEAN


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_leaves_no_state(make):
    x = make((2, 1, 2), 4)
    expected = walk(x).data

    def run(moment):
        calls = itertools.count()

        def interrupt(frame, event, arg):
            if event == "call" and next(calls) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            walk(x)
        except KeyboardInterrupt:
            assert state() == CLEAN
        finally:
            sys.setprofile(None)
        assert state() == CLEAN
        return next(calls)

    count = run(None)
    for moment in (*range(40), *range(40, count - 30, 29), *range(count - 30, count)):
        run(moment)
    assert torch.equal(walk(x).data, expected)


def test_batches_and_modules_die_without_the_collector(make):
    class Walker(torch.nn.Module):
        def forward(self, x):
            return walk(x)

    model, x = matchbox.batch(Walker()), make((3, 1, 2), 4)
    gc.disable()
    try:
        result = model(x)
        refs = [weakref.ref(value) for value in (model, x, x._rows, result, result._rows)]
        del model, x, result
        assert [ref() is None for ref in refs] == [True] * 5
    finally:
        gc.enable()


def test_a_batch_dies_after_an_exception_too(make):
    @matchbox.batch
    def fail(x):
        if x.size(1) > 2:
            raise ValueError

    x = make((3, 1, 2), 4)
    ref = weakref.ref(x)
    gc.disable()
    try:
        with contextlib.suppress(ValueError):
            fail(x)
        del x
        assert ref() is None
    finally:
        gc.enable()


def test_deep_recursion(make):
    @matchbox.batch
    def down(x, depth):
        if depth == 0:
            return x
        return down(x, depth - 1)

    x = make((1, 2), 4)
    assert down(x, sys.getrecursionlimit() // 4) is x
    with pytest.raises(RecursionError, match="setrecursionlimit"):
        down(x, sys.getrecursionlimit())
    assert state() == CLEAN
