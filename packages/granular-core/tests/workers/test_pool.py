"""The pool by itself, as a plugin would use it."""

import functools
import gc
import operator
import os
import sys
import threading
import time
import weakref

import numpy as np
import pytest

from granular.workers import Pool, SendError, WorkerDiedError


@pytest.fixture(params=["threads", "processes"])
def pool(request):
    pool = Pool(operator.call, "test", processes=request.param == "processes")
    yield pool
    pool.close()


processes = pytest.mark.parametrize("pool", ["processes"], indirect=True)


def test_each_future_has_the_result_or_the_error_of_its_job(pool):
    def fail():
        raise KeyError("outer") from OSError("inner")

    pool.grow(2)
    failing = pool.submit(fail)
    futures = [pool.submit(functools.partial(np.arange, n)) for n in (3, 100_000, 0)]
    assert [len(future.result()) for future in futures] == [3, 100_000, 0]
    with pytest.raises(KeyError, match="outer") as caught:
        failing.result()
    assert repr(caught.value.__cause__) == "OSError('inner')"


def test_jobs_that_nobody_wants_are_skipped(pool, tmp_path):
    pool.submit((tmp_path / "freed").touch)
    wanted = pool.submit((tmp_path / "wanted").touch)
    pool.grow(1)
    wanted.result()
    assert os.listdir(tmp_path) == ["wanted"]


def test_waiting_on_a_closed_pool_is_an_error(pool):
    future = pool.submit(int)
    pool.close()
    assert not pool.running
    with pytest.raises(ValueError, match="closed"):
        future.result()


@processes
def test_the_pool_goes_on_after_jobs_that_kill_or_cannot_answer(pool):
    class Picky(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def fail():
        raise Picky("this", "that")

    pool.grow(1)
    with pytest.raises(WorkerDiedError, match="exited with status 7"):
        pool.submit(lambda: sys.exit(7)).result()
    with pytest.raises(SendError, match="lock"):
        pool.submit(lambda: threading.Lock()).result()
    with pytest.raises(RuntimeError, match="Picky: this and that"):
        pool.submit(fail).result()
    assert pool.submit(os.getpid).result() != os.getpid()


def test_a_stuck_process_does_not_keep_the_pools_owner_alive(tmp_path):
    class Owner:
        def work(self, path):
            path.touch()
            time.sleep(999)

        def __getstate__(self):
            return None

    owner, before = Owner(), set(threading.enumerate())
    owner.pool = Pool(owner.work, "test", processes=True)
    owner.pool.grow(1)
    owner.future = owner.pool.submit(tmp_path / "stuck")
    while not (tmp_path / "stuck").exists():  # The suite's timeout ends a wait in vain.
        time.sleep(0.02)
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None and set(threading.enumerate()) <= before
