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
import sys, threading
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
    return {"x": [config.rng.random(), own.random(), config.ARGS.rng.random()]}

def locked(x):
    return {"x": config.LOCK is None}

class Store:
    def __init__(self):
        self.table = self.link = self.handle = self.name = None
        self.opened = False

    def connect(self):
        self.link = threading.Lock()

    def get(self):
        if not self.opened:
            self.name = self.name or "any"
            self.handle, self.opened, self.size = threading.Lock(), True, len(self.name)
        return self.handle

store, MAPPED, READY, GUARD, DONE, NAMES = Store(), None, False, None, False, []

def connected(x):
    return {"x": store.link is None}

def large(x):
    return {"x": [int(config.LARGE[12345]), int(store.table[0]), int(MAPPED[1])]}

def lazy(x):
    global READY, GUARD
    if not READY:
        GUARD, READY = threading.Lock(), True
    return {"x": [int(not GUARD.locked()), int(not store.get().locked()), store.size]}

def registers(x):
    global DONE
    if not DONE:
        sys.registered = DONE = True
        NAMES.append("once")
    return {"x": [int(sys.registered), len(NAMES)]}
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


@pytest.mark.parametrize("padding", [0, 2 << 20])
def test_a_generator_in_a_module_follows_the_step(project, padding):
    config, steps = project
    found = []
    for workers in 0, 2:
        config.ARGS.rng, config.ARGS.padding = np.random.default_rng(5), bytes(padding)
        config.rng, steps.noisy.__defaults__ = np.random.default_rng(2), (np.random.default_rng(3),)
        found.append(values(Loader(Transform(range(40), steps.noisy), 2, workers=workers)))
    assert found[0] == found[1] and len(np.unique(found)) == 120


def test_a_setting_that_cannot_be_sent_is_refused(project):
    config, steps = project
    config.LOCK = threading.Lock()
    steps.store.connect()
    for fn, name in (steps.locked, "config.LOCK"), (steps.connected, "steps.store.link"):
        with pytest.raises(RuntimeError, match=f"^The script has changed project.{name} "):
            next(Loader(Transform([1], fn), 1, workers=1))


def test_large_values_arrive_if_they_differ_anywhere(project, tmp_path):
    config, steps = project
    config.LARGE[12345] = 7
    steps.store.table = np.full(17 << 20, 3, np.uint8)
    np.save(tmp_path / "mapped.npy", np.arange(100))
    steps.MAPPED = np.load(tmp_path / "mapped.npy", mmap_mode="r")[90:10:-2]
    loader = Loader(Transform([1], steps.large), 1, workers=1)
    assert values(loader) == [[7, 3, 88]]


@pytest.mark.parametrize("warm", [False, True])
def test_workers_do_their_own_set_up(project, warm):
    _, steps = project
    steps.store.name = "chosen"
    if warm:
        steps.lazy(0)
    for _ in range(2):
        assert values(Loader(Transform([1], steps.lazy), 1, workers=1)) == [[1, 1, 6]]


def test_what_the_trial_run_changed_is_no_setting(project, monkeypatch):
    _, steps = project
    monkeypatch.setattr(sys, "registered", False, raising=False)
    for _ in range(2):
        assert values(Loader(Transform([1], steps.registers), 1, workers=1)) == [[True, 1]]


def test_a_rewound_loader_sees_new_settings(project):
    config, steps = project
    config.ADDED = 0
    loader = Loader(Transform([1], steps.compute), 1, workers=1)
    for config.SCALE in 2, 3:
        loader.consumed = 0
        assert next(loader)["x"][0, 0] == config.SCALE
