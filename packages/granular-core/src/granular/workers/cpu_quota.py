"""How many workers the machine can keep busy."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """Count the cores that this process may run on, and that its container's quota pays for."""
    if hasattr(os, "sched_getaffinity"):
        return min([len(os.sched_getaffinity(0)), *_quotas()])
    return os.cpu_count() or 1


def _quotas() -> Iterator[int]:
    """Yield the quota, in whole cores, of each control group that this process is inside."""
    try:
        lines = MEMBERSHIPS.read_text(errors="surrogateescape").splitlines()
    except OSError:
        lines = ["0::/"]
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers:
            roots, names = [CGROUPS], ["cpu.max"]
        elif "cpu" in controllers.split(","):  # Version 1.
            roots = [CGROUPS / name for name in {"cpu", controllers}]
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for folder in (folder for root in roots for folder in _folders(root, group)):
            with contextlib.suppress(OSError, ValueError):  # No quota is "max", or -1.
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0 < period:
                    yield -(-quota // period)


def _folders(root: Path, group: str) -> list[Path]:
    """Return a group's folder and those above it. A container's root may be any of them."""
    parts = Path(group).parts[1:]
    hidden = next((n for n in range(len(parts)) if os.path.isdir(root.joinpath(*parts[n:]))), 0)
    return [root.joinpath(*parts[hidden:stop]) for stop in range(hidden, len(parts) + 1)]
