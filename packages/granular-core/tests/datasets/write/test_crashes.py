"""Whatever stops a writer, what it flushed reads, nothing else is wrong, and writing resumes."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

import granular

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

KINDS = {
    "columns": ({"a": "int", "b": "bytes", "c": "utf8"}, None),
    "refs": ({"a": "int", "b": "bytes[]"}, None),
    "sharded columns": ({"a": "int", "b": "bytes"}, 2),
    "sharded refs": ({"b": "bytes[]"}, 2),
}
CHANGES = "pwrite", "replace", "ftruncate", "unlink", "fsync", "mkdir", "open"


@pytest.fixture(autouse=True)
def quick_syncs(monkeypatch):
    """A kill cannot tell whether a sync waited for the disk, and there are thousands."""
    monkeypatch.setattr(os, "fsync", os.fstat)


class Subject:
    """A dataset whose datapoints show their index, and which run of a writer added them."""

    def __init__(self, path, kind, checksums=True):
        self.path, self.checksums = path, checksums
        self.spec, self.shardlen = KINDS[kind]

    def writer(self):
        options = {"append": True, "checksums": self.checksums}
        if self.shardlen:
            options["shardlen"] = self.shardlen
            return granular.ShardedDatasetWriter(self.path, self.spec, **options)
        return granular.DatasetWriter(self.path, self.spec, **options)

    def datapoint(self, index, run):
        blob = random.Random(f"{index} {run}").randbytes(1 + (index + run) % 3 * 1700)
        values = {"a": index * 1000 + run, "b": blob, "c": "x" * run}
        if self.spec["b"] == "bytes[]":
            values["b"] = [blob, b""][: 1 + index % 2]
        return {key: values[key] for key in self.spec}

    def read(self):
        if not any(self.path.rglob("spec.json")):
            return []
        found = list(granular.open(self.path, strict=False))
        with contextlib.suppress(granular.UnfinishedError):
            assert list(granular.open(self.path)) == found
        return found

    def check(self, before, run, flushed):
        """Check that one run added a prefix of its datapoints, and return them all."""
        found = self.read()
        added = [self.datapoint(index, run) for index in range(len(before), len(found))]
        assert found == before + added
        assert len(found) >= flushed
        return found

    def resume(self, before):
        with self.writer() as writer:
            assert len(writer) == len(before)
            writer.append(self.datapoint(len(before), 9))
        self.check(before, 9, len(before) + 1)
        assert len(granular.open(self.path)) == len(before) + 1
        litter = [path for path in self.path.rglob("*") if path.suffix in (".lock", ".tmp")]
        if self.spec["b"] == "bytes[]":
            litter += self.path.rglob("*.idx")
        assert not litter

    def session(self, run, acknowledge):
        """Create or reopen, flush singly and together, seal, and reopen again."""
        for flushes in (True, False, True), (True,):
            with self.writer() as writer:
                for flush in flushes:
                    writer.append(self.datapoint(len(writer), run), flush)
                    if flush:
                        acknowledge(len(writer))


@contextlib.contextmanager
def at_change(number, fault):
    """Call `fault` at one of the process's changes to the disk, halfway through if a write."""
    calls, reached = itertools.count(), []

    def wrap(name, real):
        def call(*args, **options):
            if next(calls) == number:
                reached.append(name)
                if name == "pwrite":
                    real(args[0], args[1][: len(args[1]) * 5 // 8], args[2])
                fault()
            return real(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        yield reached


def in_child(work, kill_after=None):
    """Run `work(acknowledge)` in a fork. Return whether it was killed, and its last word."""
    source, sink = os.pipe()
    if not (pid := os.fork()):
        try:
            work(lambda count: os.write(sink, b"%d " % count))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(sink)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(pid, signal.SIGKILL)
    with open(source, "rb") as pipe:
        counts = pipe.read().split()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0, int(counts[-1]) if counts else 0


def killed_at(subject, number, run):
    def work(acknowledge):
        with at_change(number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            subject.session(run, acknowledge)

    return in_child(work)


@pytest.mark.parametrize(
    ("kind", "checksums"), [*((kind, True) for kind in KINDS), ("columns", False), ("refs", False)]
)
def test_a_kill_at_every_change_and_another_during_recovery(tmp_path, kind, checksums):
    for number in itertools.count():
        subject = Subject(tmp_path / "data", kind, checksums)
        killed, flushed = killed_at(subject, number, 1)
        found = subject.check([], 1, flushed)
        early = granular.open(subject.path, strict=False) if found else []
        assert list(early) == found
        flushed = killed_at(subject, random.Random(number).randrange(24), 2)[1]
        subject.resume(subject.check(found, 2, flushed))
        assert list(early) == found
        shutil.rmtree(subject.path)
        if not killed:
            break
    assert number > 40


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_at_every_step_leaves_a_finished_version_or_a_refusal(tmp_path, kind, appends):
    def write(subject, stop):
        with subject.writer() as writer:
            for index in range(len(writer), stop):
                writer.append(subject.datapoint(index, 1))

    refusals = 0
    for number in itertools.count():
        subject = Subject(tmp_path / str(number), kind)
        rows = [subject.datapoint(index, 1) for index in range(6)]
        if appends:
            write(subject, 3)

        def work(_, subject=subject, number=number):
            with at_change(number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                write(subject, 6)

        killed, _ = in_child(work)
        try:
            assert list(granular.open(subject.path)) in ([rows, rows[:3]] if appends else [rows])
            assert granular.tools.verify(subject.path).ok
        except granular.UnfinishedError as error:
            refusals += 1
            assert "append=True" in str(error) and "strict=False" in str(error)
            assert not subject.read() or granular.tools.verify(subject.path).unfinished
        except FileNotFoundError:
            assert not appends and not any(subject.path.rglob("*.bag"))
        write(subject, 6)
        assert list(granular.open(subject.path)) == rows
        if not killed:
            break
    assert refusals > 20


@pytest.mark.parametrize("kind", KINDS)
def test_real_kills_at_random_moments(tmp_path, kind):
    rng = random.Random(0)
    for trial in range(10):
        subject, found = Subject(tmp_path / str(trial), kind), []
        subject.shardlen = subject.shardlen and 25

        for run in range(5):

            def work(acknowledge, subject=subject, run=run):
                for _ in range(10_000):
                    subject.session(run, acknowledge)

            killed, flushed = in_child(work, rng.uniform(0.002, 0.03))
            assert killed
            found = subject.check(found, run, flushed)
        subject.resume(found)


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", [no_space, interrupt])
def test_an_error_at_every_change_leaves_the_with_block(tmp_path, kind, fault):
    for number in itertools.count():
        subject, counts = Subject(tmp_path / str(number), kind), [0]
        with at_change(number, fault) as reached, contextlib.suppress(OSError, KeyboardInterrupt):
            subject.session(1, counts.append)
        subject.resume(subject.check([], 1, counts[-1]))
        if not reached:
            break


@pytest.mark.parametrize("kind", KINDS)
def test_after_an_error_at_every_change_the_writer_goes_on(tmp_path, kind):
    for number in itertools.count():
        subject, added = Subject(tmp_path / str(number), kind), []
        with subject.writer() as writer, at_change(number, no_space) as reached:
            for index, flush in enumerate([True, False, True, False, False, True]):
                datapoint = subject.datapoint(index, 1)
                with contextlib.suppress(OSError):
                    writer.append(datapoint, flush)
                    added.append(datapoint)
                assert len(writer) == len(added)
        assert subject.read() == added
        if not reached:
            break


FILL = """
import errno, pathlib, resource, sys, granular
folder, cause, layout = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3]
limit = lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
(folder / "ballast").write_bytes(bytes(600_000))
point = lambda n: {"n": n, "blob": bytes([n % 256]) * (n % 700)}
writer = granular.DatasetWriter(folder / "data", {"n": "int", "blob": "bytes"}, layout=layout)
if cause == "limit":
    limit(100_001)
for attempt in range(3):
    try:
        for n in range(len(writer), 5000):
            writer.append(point(n), flush=n % 3 == 0)
    except OSError as error:
        print(error.errno in (errno.ENOSPC, errno.EFBIG), str(folder) in str(error))
flushed = list(granular.open(folder / "data"))
print(len(writer) - 3 <= len(flushed) > 0, flushed == [point(n) for n in range(len(flushed))])
limit(resource.RLIM_INFINITY)
(folder / "ballast").unlink()
with writer:
    writer.append(point(-1))
wanted = [point(n) for n in [*range(len(writer) - 1), -1]]
print(list(granular.open(folder / "data")) == wanted)
"""


@pytest.mark.parametrize("layout", ["columns", "refs"])
@pytest.mark.parametrize("cause", ["limit", "disk"])
def test_a_full_disk(tmp_path, cause, layout):
    command = [sys.executable, "-c", FILL, tmp_path, cause, layout]
    if cause == "disk":  # A small file system that only this process sees.
        mount = 'mount -t tmpfs -o size=1m none "$0" && exec "$@"'
        private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
        if not shutil.which("unshare") or subprocess.call([*private, "true"]):
            pytest.skip("cannot mount a small file system")
        command = private + command
    assert subprocess.check_output(command, text=True).split() == ["True"] * 9


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("kind", ["columns", "refs"])
def test_after_a_loss_of_power_what_was_synced_can_be_kept(tmp_path, kind, zeros):
    """Each file is cut or zeroed from any point after the sync, and the slots are the latest."""
    subject = Subject(tmp_path / "live", kind)
    with subject.writer() as writer:
        for index in range(30):
            writer.append(subject.datapoint(index, 1))
            if index == 9:
                writer.flush(sync=True)
                synced = {path.name: path.stat().st_size for path in subject.path.iterdir()}
        for seed in range(30):
            shutil.copytree(subject.path, tmp_path / str(seed))
    for seed in range(30):
        subject.path, rng = tmp_path / str(seed), random.Random(seed)
        for path in sorted(subject.path.iterdir()):
            size = path.stat().st_size
            os.truncate(path, rng.choice([size, rng.randint(synced[path.name], size)]))
            if zeros:
                os.truncate(path, size)
        left = list(granular.open(subject.path, strict=False))
        assert len(left) >= 10 and left == [subject.datapoint(i, 1) for i in range(len(left))]
        granular.DatasetWriter(subject.path, subject.spec, append=True, repair=True).close()
        subject.resume(left)
