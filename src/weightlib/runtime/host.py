"""How much of this machine a load may use."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

#: Set by torchrun, Open MPI and MPICH.
_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_MEMBERSHIP = "/proc/self/cgroup"
_CGROUPS = "/sys/fs/cgroup"
#: The keys of memory.stat, in version 2 and then in version 1.
_PINNED_MEMORY = ("anon", "shmem", "total_rss", "total_shmem")

#: What the engines that are loading have said of their ranks on this host.
_stated_ranks: list[int] = []


@contextmanager
def sharing_host(ranks: int) -> Iterator[None]:
    """For an engine that starts its ranks itself, and so sets no launcher's variable."""
    _stated_ranks.append(ranks)
    try:
        yield
    finally:
        _stated_ranks.remove(ranks)


def local_ranks() -> int:
    """How many ranks the launcher or an engine has started on this host."""
    return max([_launched_ranks(), *_stated_ranks])


def _launched_ranks() -> int:
    for variable in _LOCAL_SIZE_VARIABLES:
        value = os.environ.get(variable, "")
        if value.isdecimal():
            return max(int(value), 1)
    return 1


def usable_cpus() -> int:
    """This rank's part of the CPUs, within its affinity and its cgroup's quota."""
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    # A launcher that pins each rank has already divided the affinity.
    return min(allowed, math.ceil(min([total, *_quotas()]) / local_ranks()))


def available_memory() -> float:
    """The bytes that this process may still take without swapping or being killed. Infinite where nothing says."""
    stated = re.search(r"^MemAvailable:\s+(\d+) kB", _text("/proc/meminfo"), re.MULTILINE)
    room = [int(stated[1]) << 10 if stated else math.inf]
    for words in _limits("memory", ["memory.max", "memory.stat"], ["memory.limit_in_bytes", "memory.stat"]):
        # The page cache counts towards the limit too, but it gives way.
        counts = dict(zip(words[1::2], words[2::2], strict=False))
        if words and words[0].isdecimal():
            room.append(int(words[0]) - sum(int(counts.get(key, 0)) for key in _PINNED_MEMORY))
    return min(room)


def _quotas() -> Iterator[float]:
    """In CPUs."""
    for words in _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        match words:
            case [quota, period] if quota.isdecimal() and period.isdecimal():
                yield int(quota) / int(period)


def _limits(controller: str, version_2: list[str], version_1: list[str]) -> Iterator[list[str]]:
    """The words in these files of this process's cgroup, and of each of its ancestors, in either version of cgroups."""
    for line in _text(_MEMBERSHIP).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            root, files = _CGROUPS, version_2
        elif controller in controllers.split(","):
            root, files = f"{_CGROUPS}/{controller}", version_1
        else:
            continue
        # In a container the path may be the host's, with the container's own group mounted as the root.
        for group in (Path(path), *Path(path).parents):
            yield [word for file in files for word in _text(f"{root}{group}/{file}").split()]


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""  # No such limit on this system.
