import os

import pytest

from granular.workers import cpu_quota

V1 = {"cpu,cpuacct/a/cpu.cfs_period_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/", {}, 96),
        ("0::/", {"cpu.max": "max 100000"}, 96),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "20000000 100000"}, 96),
        ("0::/a/b", {"a/cpu.max": "30 10", "a/b/cpu.max": "80 10", "b/cpu.max": "10 10"}, 3),
        ("0::/host/pod/b", {"cpu.max": "80 10", "b/cpu.max": "40 10"}, 4),
        ("0::/host/pod", {"cpu.max": "80 10"}, 8),
        ("0::/../other", {}, 96),
        ("3:cpuset:/\n2:cpu,cpuacct:/a", {**V1, "cpu,cpuacct/a/cpu.cfs_quota_us": "-1"}, 96),
        ("2:cpu,cpuacct:/a\n0::/", {**V1, "cpu,cpuacct/a/cpu.cfs_quota_us": "500000"}, 5),
        ("2:cpu,cpuacct:/docker/1f", {**V1, "cpu,cpuacct/cpu.cfs_quota_us": "200000"}, 2),
    ],
)
def test_the_tightest_quota_counts(tmp_path, monkeypatch, membership, files, wanted):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cpu_quota, "MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(cpu_quota, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)), raising=False)
    assert cpu_quota.cores() == wanted
