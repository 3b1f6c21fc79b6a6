"""Worker processes: nothing hangs or stays behind."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from pathlib import Path

import pytest

from granular.loader import Loader
from granular.sources import Transform

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sends signals")


def whoami(step):
    return {"step": step, "pid": os.getpid()}


def take(loader, count, key="step"):
    return [int(x) for batch in itertools.islice(loader, count) for x in batch[key]]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until_dead(pids):
    while any(map(alive, pids)):  # The suite's timeout ends a wait in vain.
        time.sleep(0.02)


def script(tmp_path, code):
    path = tmp_path / "train.py"
    path.write_text(textwrap.dedent(code))
    return subprocess.Popen(
        [sys.executable, "-u", str(path)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@linux
def test_a_fork_that_inherits_a_held_lock_is_replaced():
    script = """
import multiprocessing, os, threading, granular, granular.workers.process
granular.workers.process.FORK_SECONDS = 0.5
lock = threading.Lock()
lock.acquire()
os.register_at_fork(after_in_child=lock.acquire)
os.register_at_fork(after_in_parent=lambda: lock.locked() and lock.release())
context = multiprocessing.get_context("fork")
loader = granular.Loader(lambda step: {"step": step}, 2, workers=1, mp=context)
print(*next(loader)["step"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 1\n"


@linux
@pytest.mark.parametrize("how", ["close", "end", "error"])
def test_nothing_stays_behind(how):
    before = threading.active_count(), set(os.listdir("/proc/self/fd"))
    source = Transform(range(40), lambda x: whoami(x) if x < 38 or how != "error" else 1 / 0)
    loader = Loader(source, 2)
    pids = set(take(loader, 10, "pid"))
    if how == "close":
        loader.close()
    elif how == "end":
        list(loader)
    else:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            list(loader)
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)
    assert threading.active_count() <= before[0]
    assert set(os.listdir("/proc/self/fd")) <= before[1]


@linux
@pytest.mark.parametrize("how", ["break", "ctrl-c", "killed worker"])
def test_nothing_stays_behind_a_loop_that_is_cut_short(how):
    def leftovers():
        maps = Path("/proc/self/maps").read_text().splitlines()
        shared = [line for line in maps if "/dev/shm" in line or "memfd" in line]
        return {*threading.enumerate(), *os.listdir("/proc/self/fd"), *shared}

    before, pids = leftovers(), set()
    with contextlib.suppress(KeyboardInterrupt):
        for number, batch in enumerate(Loader(whoami, 2, workers=1, prefetch=0)):
            pids.add(int(batch["pid"][0]))
            if how == "ctrl-c":
                signal.default_int_handler(signal.SIGINT, None)
            if how == "break" or len(pids) == 2:
                break
            if number == 0:
                os.kill(int(batch["pid"][0]), signal.SIGKILL)
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)
    assert leftovers() <= before


@linux
def test_a_killed_worker_is_replaced(caplog):
    with Loader(whoami, 2, workers=1, prefetch=0) as loader:
        (pid,) = set(take(loader, 1, "pid"))
        os.kill(pid, signal.SIGKILL)
        assert take(loader, 50) == list(range(2, 102))
        assert pid not in take(loader, 1, "pid")
    assert "killed by SIGKILL" in caplog.text


def test_a_worker_that_keeps_dying_is_an_error_after_the_sound_batches():
    with Loader(lambda step: sys.exit(7) if step == 7 else whoami(step), 2, 0, 1) as loader:
        assert take(loader, 3) == list(range(6))
        with pytest.raises(RuntimeError, match=r"step 6; the last one exited with status 7"):
            next(loader)


@linux
def test_a_death_is_noticed_while_the_workers_child_holds_its_socket(tmp_path):
    def source(step):
        if step == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            if os.fork() == 0:
                while not (tmp_path / "done").exists():
                    time.sleep(0.02)
            os._exit(1)
        return whoami(step)

    try:
        with Loader(source, 2, workers=1) as loader:
            assert take(loader, 2) == [0, 1, 2, 3]
    finally:
        (tmp_path / "done").touch()


@linux
def test_close_does_not_wait_for_a_stuck_worker():
    with Loader(lambda step: time.sleep(999) if step else whoami(0), 1, workers=1) as loader:
        (pid,) = take(loader, 1, "pid")
    assert not alive(pid)


def test_closing_from_another_thread_ends_a_wait(tmp_path):
    def source(step):
        if step:
            (tmp_path / "stuck").touch()
            time.sleep(999)
        return whoami(step)

    def close():
        while not (tmp_path / "stuck").exists():
            time.sleep(0.02)
        loader.close()

    loader = Loader(source, 2, workers=1)
    closer = threading.Thread(target=close)
    closer.start()
    with pytest.raises(ValueError, match="closed"):
        next(loader)
    closer.join()


@linux
def test_workers_die_with_their_parent(tmp_path):
    process = script(
        tmp_path,
        """
        import os
        from granular.loader import Loader
        # From step 1 on, the worker is busy and never lets go of the GIL.
        source = lambda step: {"pid": sum(range(10**15)) if step else os.getpid()}
        for batch in Loader(source, 1, workers=1):
            print(batch["pid"][0])
        """,
    )
    with process:
        pid = int(process.stdout.readline())
        assert alive(pid)
        process.kill()
    wait_until_dead([pid])


@linux
def test_ctrl_c_reaches_only_the_parent_which_can_go_on(tmp_path):
    process = script(
        tmp_path,
        f"""
        import os, signal, time
        from granular.loader import Loader
        signal.signal(signal.SIGINT, signal.default_int_handler)
        flag = {str(tmp_path / "go")!r}
        def source(step):
            while step == 1 and not os.path.exists(flag):
                time.sleep(0.01)
            return {{"step": step, "pid": os.getpid()}}
        loader = Loader(source, 1, workers=1)
        try:
            for batch in loader:
                print(batch["pid"][0])
        except KeyboardInterrupt:
            open(flag, "w").close()
            print(next(loader)["step"][0])
        """,
    )
    pid = int(process.stdout.readline())
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate() == ("1\n", "")
    assert not alive(pid)


@linux
def test_a_forked_copy_of_a_running_loader_has_workers_of_its_own(tmp_path):
    process = script(
        tmp_path,
        """
        import itertools, os, sys
        from granular.loader import Loader
        loader = Loader(lambda step: {"x": step}, 1, workers=1)
        next(loader)
        if child := os.fork():
            os.waitpid(child, 0)
        print([int(batch["x"][0]) for batch in itertools.islice(loader, 99)] == [*range(1, 100)])
        """,
    )
    assert process.communicate()[0] == "True\nTrue\n"


@linux
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_workers_stop_when_the_owner_of_the_transform_is_freed(executor):
    class Trainer:
        def __init__(self):
            source = Transform(range(99), self.prepare)
            self.loaders = [Loader(source, 2, workers=1, executor=executor) for _ in range(2)]

        def prepare(self, step):
            if step == 4:  # A waiting error leads back to us too, through its traceback.
                raise KeyError(step)
            return whoami(step)

    before = set(threading.enumerate())
    trainer = Trainer()
    pids = {int(next(loader)["pid"][0]) for loader in trainer.loaders} - {os.getpid()}
    threads, reference = set(threading.enumerate()) - before, weakref.ref(trainer)
    del trainer
    while reference() is not None:  # A thread holds the source for the length of a fetch.
        gc.collect()
        time.sleep(0.02)
    assert len(threads) == 2
    for thread in threads:
        thread.join()
    assert not any(map(alive, pids))


@linux
def test_loading_and_closing_late_in_an_exit(tmp_path):
    process = script(
        tmp_path,
        """
        import atexit, os, threading
        @atexit.register  # First in, so it runs after the handler of weakref.finalize.
        def late():
            batches = [next(loader) for _ in range(50)]
            loader.close()
            print([int(batch["x"][0]) for batch in batches] == [*range(1, 51)])
            print(os.path.exists(f"/proc/{batches[-1]['pid'][0]}"), threading.active_count())
        from granular.loader import Loader
        loader = Loader(lambda step: {"x": step, "pid": os.getpid()}, 1, workers=1)
        next(loader)
        """,
    )
    out, errors = process.communicate()
    if "at interpreter shutdown" in errors:
        pytest.skip("This Python starts no threads during exit.")
    assert (out, errors) == ("True\nFalse 1\n", "")


def test_deaths_within_a_large_fetch_are_traced_to_their_batch():
    def source(step):
        return sys.exit(7) if step == 301 else {"step": step}

    with Loader(source, 2, prefetch=0, workers=1, seed_globals=False) as loader:
        assert take(loader, 150) == list(range(300))
        with pytest.raises(RuntimeError, match=r"step 300; the last one exited with status 7"):
            next(loader)


def test_a_death_names_a_step_of_this_shard():
    def source(step):
        return sys.exit(7) if step == 3 else {"step": step}

    with pytest.raises(RuntimeError, match="batch that starts at step 2;"):
        next(Loader(source, 2, workers=1, prefetch=0, shard_id=1, num_shards=2))
