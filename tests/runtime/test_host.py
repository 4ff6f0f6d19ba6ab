import os

import pytest

from weightlib.runtime import host


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host of 64 CPUs. Call it to lay out its cgroups."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(host, "_MEMBERSHIP", str(tmp_path / "membership"))
    monkeypatch.setattr(host, "_CGROUPS", str(tmp_path))
    for variable in host._LOCAL_SIZE_VARIABLES:
        monkeypatch.delenv(variable, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 64),
        ({"membership": "0::/\n", "cpu.max": "max 100000\n"}, 64),
        ({"membership": "0::/\n", "cpu.max": "250000 100000\n"}, 3),
        ({"membership": "0::/a/b\n", "a/b/cpu.max": "max 100000\n", "a/cpu.max": "400000 100000\n"}, 4),
        ({"membership": "0::/seen/from/the/host\n", "cpu.max": "10000 100000\n"}, 1),
        ({"membership": "2:cpu,cpuacct:/\n", "cpu/cpu.cfs_quota_us": "800", "cpu/cpu.cfs_period_us": "100"}, 8),
        ({"membership": "2:cpu:/\n", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_cgroup_quotas(machine, files, cpus):
    machine(files)
    assert host.usable_cpus() == cpus


@pytest.mark.parametrize(
    ("ranks", "affinity", "cpus"), [("8", 64, 8), ("8", 8, 8), ("8", 2, 2), ("0", 64, 64), ("many", 64, 64)]
)
def test_ranks_divide_the_host(machine, monkeypatch, ranks, affinity, cpus):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity))
    assert host.usable_cpus() == cpus
