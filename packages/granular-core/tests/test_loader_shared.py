"""SharedArray: other processes can fill it, and nothing stays behind."""

import os
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest

from granular.loader import SharedArray

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm")


def python(*args, **options):
    return subprocess.run([sys.executable, *args], capture_output=True, **options)


@pytest.mark.exhaustive
def test_a_pool_fills_it_without_a_warning(tmp_path):
    (tmp_path / "fill.py").write_text(
        "import multiprocessing\n"
        "from granular.loader import SharedArray\n"
        "def fill(shared, row):\n"
        "    shared.array[row] = row + 1\n"
        "if __name__ == '__main__':\n"
        "    shared = SharedArray((3, 1), 'i4')\n"
        "    with multiprocessing.get_context('spawn').Pool(2) as pool:\n"
        "        pool.starmap(fill, [(shared, row) for row in range(3)])\n"
        "    print(shared.result().tolist())\n"
    )
    done = python(tmp_path / "fill.py", text=True)
    assert (done.stdout, done.stderr) == ("[[1], [2], [3]]\n", "")


@pytest.mark.exhaustive
def test_it_outlives_an_unrelated_process_that_used_it():
    shared = SharedArray((2,), [("a", ">i2")])
    code = "import pickle, sys; pickle.load(sys.stdin.buffer).array['a'] += 3"
    for _ in range(2):
        assert python("-c", code, input=pickle.dumps(shared)).stderr == b""
    assert shared.result()["a"].tolist() == [6, 6]


@linux
@pytest.mark.parametrize("how", ["result", "close", "drop"])
def test_nothing_stays_behind_and_views_stay_valid(how):
    SharedArray((1,), int).close()  # Starts the resource tracker, which keeps a pipe.
    before = set(os.listdir("/proc/self/fd"))
    shared = SharedArray((4,), int)
    view, pickled = shared.array[2:], pickle.dumps(shared)
    if how != "drop":
        getattr(shared, how)()
        with pytest.raises(ValueError, match="closed"):
            shared.result()
    del shared
    with pytest.raises(FileNotFoundError, match="Keep the original"):
        pickle.loads(pickled)
    view += 1
    assert view.tolist() == [1, 1]
    del view
    assert set(os.listdir("/proc/self/fd")) <= before


@pytest.mark.exhaustive
@linux
def test_the_memory_of_a_killed_process_is_removed():
    code = (
        "import os; from granular.loader import SharedArray; shared = SharedArray((4,), int); "
        "print(shared._name, flush=True); os.kill(os.getpid(), 9)"
    )
    name = python("-c", code, text=True).stdout.strip()
    assert name
    while os.path.exists(f"/dev/shm/{name}"):  # The suite's timeout ends a wait in vain.
        time.sleep(0.02)


def test_odd_shapes_and_dtypes():
    assert SharedArray((0, 3), np.float32).result().shape == (0, 3)
    assert SharedArray((), bool).result().tolist() is False
    with pytest.raises(TypeError, match="objects"):
        SharedArray((2,), object)
    with pytest.raises(ValueError, match="at least 0"):
        SharedArray((-1,), int)
