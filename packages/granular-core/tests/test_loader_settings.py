"""Workers see what the script assigned in its own modules."""

import importlib
import sys
import threading

import numpy as np
import pytest

from granular.loader import Loader
from granular.sources import Transform

CONFIG = """
import threading, types
import numpy as np

SCALE, LATE, HIDDEN = 1, 1, 1
OPTIONS = {"shift": 0}
MIXED = {"lock": threading.Lock(), "value": 0}
ARGS = types.SimpleNamespace(size=0)
UNSET = object()
LARGE = np.zeros(17 << 20, np.uint8)
LOCK = HANDLE = None
rng = np.random.default_rng(0)

class Defaults:
    rate = 0

def finish(x):
    return 0
"""
STEPS = """
import threading
import numpy as np
from . import config
from .config import OPTIONS, UNSET

def compute(x, options=OPTIONS, unset=UNSET):
    from .config import LATE

    if config.HANDLE is None:
        config.HANDLE = threading.Lock()
    return {"x": [
        x * config.SCALE, LATE, vars(config)["HID" + "den".upper()], options["shift"],
        config.MIXED["value"], config.ARGS.size, config.Defaults.rate, config.finish(x),
        int(unset is UNSET), int(config.LARGE[0]), config.ADDED,
    ]}

def noisy(x, own=np.random.default_rng(1)):
    return {"x": [config.rng.random(), own.random()]}

def locked(x):
    return {"x": config.LOCK is None}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.py").write_text(CONFIG)
    (tmp_path / "project/steps.py").write_text(STEPS)
    monkeypatch.syspath_prepend(tmp_path)
    steps = importlib.import_module("project.steps")
    yield steps.config, steps
    for name in "project", "project.config", "project.steps":
        del sys.modules[name]


def values(loader):
    return [row for batch in loader for row in batch["x"].tolist()]


def test_workers_compute_what_the_script_would(project):
    config, steps = project
    config.SCALE, config.LATE, config.HIDDEN, config.ADDED = 2, 3, 4, 11
    config.OPTIONS["shift"], config.MIXED["value"] = 5, 6
    config.ARGS.size, config.Defaults.rate, config.finish = 7, 8, lambda x: 9
    loader = Loader(Transform([1], steps.compute), 1, workers=1)
    assert values(loader) == [[2, 3, 4, 5, 6, 7, 8, 9, 1, 0, 11]]
    config.SCALE = 20
    assert values(loader) == [steps.compute(1)["x"]]


def test_a_generator_in_a_module_follows_the_step(project):
    config, steps = project
    config.rng.random()
    source = Transform(range(40), steps.noisy)
    found = values(Loader(source, 2, workers=2))
    assert found == values(Loader(source, 2, workers=0))
    assert len(np.unique(found)) == 80


def test_a_setting_that_cannot_be_sent_is_refused(project):
    config, steps = project
    config.LOCK, config.LARGE, config.ADDED = threading.Lock(), config.LARGE + 1, 0
    for fn, name in (steps.locked, "LOCK"), (steps.compute, "LARGE"):
        with pytest.raises(RuntimeError, match=f"changed project.config.{name} "):
            next(Loader(Transform([1], fn), 1, workers=1))
