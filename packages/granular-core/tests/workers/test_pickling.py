"""What reaches worker processes, and what comes back."""

import dataclasses
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from granular.loader import Loader
from granular.sources import Epochs, Transform

FACTOR = 3


def whoami(step):
    return {"step": step, "pid": os.getpid()}


def take(loader, count, key="step"):
    return [int(x) for batch in itertools.islice(loader, count) for x in batch[key]]


@dataclasses.dataclass
class Box:
    value: int

    def scaled(self):
        return self.value * FACTOR


class Picky(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")


def test_a_script_needs_no_main_guard_and_may_use_lambdas_and_its_own_modules(tmp_path):
    (tmp_path / "helper.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "train.py").write_text(
        "import sys, helper\n"
        "from granular.loader import Loader\n"
        "print('started', 'torch' in sys.modules)\n"
        "loader = Loader(lambda step: {'x': helper.double(step)}, 3, workers=64)\n"
        "print(next(loader)['x'].tolist())\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "started False\n[0, 2, 4]\n", "")


def test_code_from_a_module_that_workers_cannot_import():
    method = Box.scaled
    source = Transform(range(6), lambda x: {"x": Box(x).scaled(), "box": Box(x), **whoami(x)})
    (batch,) = Loader(source, 6, workers=1)
    assert batch["x"].tolist() == [0, 3, 6, 9, 12, 15]
    assert batch["box"] == [Box(x) for x in range(6)]
    assert os.getpid() not in batch["pid"]
    assert Box.scaled is method


def test_many_workers_give_the_inline_stream():
    def augment(x, seed):
        return {"step": x, "image": np.random.default_rng(seed).random((200, 300))}

    source = Transform(Epochs(range(50), epochs=2), augment)
    batches = zip(Loader(source, 8, workers=64), Loader(source, 8, workers=0), strict=True)
    for ours, inline in batches:
        assert all(np.array_equal(ours[key], inline[key]) for key in inline)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_multiprocessing_context(method):
    def source(step):
        return {"step": step, "child": multiprocessing.parent_process() is not None}

    with Loader(source, 2, workers=1, mp=multiprocessing.get_context(method)) as loader:
        assert take(loader, 5) == list(range(10))
        assert take(loader, 1, "child") == [1, 1]
    assert not multiprocessing.active_children()


def test_a_source_that_cannot_be_pickled():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"lock.*executor='inline'"):
        iter(Loader(lambda step: {"x": lock.locked()}, 1))


def test_a_source_that_cannot_be_unpickled():
    class Source:
        def __call__(self, step):
            return {"x": step}

        def __reduce__(self):
            return int, ("not a source",)

    with pytest.raises(RuntimeError, match=r"(?s)could not unpickle.*not a source"):
        next(Loader(Source(), 1, workers=1))


def test_a_value_that_cannot_be_pickled():
    with pytest.raises(TypeError, match="step 0 cannot be sent"):
        next(Loader(lambda step: {"x": threading.Lock()}, 1, workers=1))


def test_an_exception_that_cannot_be_unpickled():
    def source(step):
        if step:
            raise Picky("this", "that")
        return whoami(step)

    with pytest.raises(RuntimeError, match=r"(?s)step 1: Picky: this and that.*in source"):
        next(Loader(source, 2, workers=1))
