"""How much of this machine a load may use."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

#: Set by torchrun, Open MPI and MPICH.
_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_MEMBERSHIP = "/proc/self/cgroup"
_CGROUPS = "/sys/fs/cgroup"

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


def _quotas() -> Iterator[float]:
    """The quotas, in CPUs, of this process's cgroup and its ancestors, in either version of cgroups."""
    for line in _text(_MEMBERSHIP).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            root, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = f"{_CGROUPS}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # In a container the path may be the host's, with the container's own group mounted as the root.
        for group in (Path(path), *Path(path).parents):
            match [word for file in files for word in _text(f"{root}{group}/{file}").split()]:
                case [quota, period] if quota.isdecimal() and period.isdecimal():
                    yield int(quota) / int(period)


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""  # No such limit on this system.
