"""A process group across jobs, which torch's default group knows nothing of."""

import socket
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from weightlib.errors import ConfigError, ReadError

#: The classes below the public functions have no type stubs.
_c10d: Any = dist


def connect(
    address: str, *, rank: int, world_size: int, backend: str = "gloo", timeout: float | timedelta = 1800
) -> "dist.ProcessGroup":
    """Join `world_size` processes, of any number of jobs, in a new group. All of them call this.

    Rank 0 listens on `address`, "tcp://host:port", and on no other interface. There is no authentication, so keep it on
    a private network. `timeout`, in seconds, bounds the joining and every later wait for another rank.
    """
    host, port = _host_and_port(address)
    if type(rank) is not int or type(world_size) is not int or not 0 <= rank < world_size:
        raise ConfigError(f"rank={rank!r} is outside world_size={world_size!r}: ranks run from 0 to world_size - 1")
    available = {"gloo": dist.is_gloo_available, "nccl": dist.is_nccl_available} if dist.is_available() else {}
    if not (backend in available and available[backend]()):
        raise ConfigError(f"backend={backend!r} is not available: pass 'gloo', or 'nccl' with a CUDA build of torch")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not (isinstance(seconds, int | float) and 0 < seconds < 1e9):
        raise ConfigError(f"timeout={timeout!r} is not a positive number of seconds")
    patience = timedelta(seconds=seconds)
    try:
        family, _, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server(target[:2], family=family, backlog=world_size).detach() if rank == 0 else None
        store = _c10d.TCPStore(str(target[0]), port, world_size, rank == 0, patience, master_listen_fd=listener)
        _check_place(store, rank, world_size)
        own = str(target[0]) if rank == 0 else _address_towards(family, target)
        return _group(store, rank, world_size, backend, own, patience)
    except (OSError, RuntimeError) as cause:
        raise ReadError(
            f"rank {rank} cannot join the group at {address}: {str(cause).partition(chr(10))[0]}. Check that this is a "
            "free port on rank 0's machine, and that every rank calls connect within the timeout"
        ) from cause


def check_port_is_free(address: str) -> None:
    """For a rank 0 that has to tell others to join before it can listen. Ranks that have come early do not notice."""
    try:
        family, _, _, _, target = socket.getaddrinfo(*_host_and_port(address), type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
    except OSError as cause:
        raise ReadError(f"rank 0 cannot listen on {address}: {cause}. Pass a free port on its machine") from cause


def _host_and_port(address: object) -> tuple[str, int]:
    try:
        url = urlsplit(str(address))
        if url.scheme == "tcp" and url.hostname and url.port:
            return url.hostname, url.port
    except ValueError:
        pass
    raise ConfigError(f"the address {address!r} is not of the form 'tcp://host:port'")


def _check_place(store: Any, rank: int, world_size: int) -> None:
    if store.add(f"weightlib/rank {rank}", 1) > 1:
        raise ConfigError(f"two processes joined as rank {rank}: number them across all the jobs, not within each")
    if (first := store.compare_set("weightlib/world size", "", str(world_size))) != str(world_size).encode():
        raise ConfigError(f"world_size is {world_size} here, and {first[:20]!r} on another rank: count all the jobs")


def _address_towards(family: socket.AddressFamily, target: tuple[Any, ...]) -> str:
    """This machine's address on the route to rank 0. No packet is sent."""
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def _group(store: Any, rank: int, size: int, backend: str, own: str, patience: timedelta) -> "dist.ProcessGroup":
    group, kinds = _c10d.ProcessGroup(store, rank, size), _c10d.ProcessGroup.BackendType
    # Small messages go through gloo in either case, so that they wait for no GPU.
    gloo = _c10d.ProcessGroupGloo._Options()
    gloo._devices, gloo._timeout = [_c10d.ProcessGroupGloo.create_device(hostname=own)], patience
    on_cpu = _c10d.ProcessGroupGloo(_c10d.PrefixStore("gloo", store), rank, size, gloo)
    group._register_backend(torch.device("cpu"), kinds.GLOO, on_cpu)
    group._set_default_backend(kinds.GLOO)
    if backend == "nccl":
        nccl = _c10d.ProcessGroupNCCL.Options()
        nccl._timeout = patience
        on_gpu = _c10d.ProcessGroupNCCL(_c10d.PrefixStore("nccl", store), rank, size, nccl)
        group._register_backend(torch.device("cuda"), kinds.NCCL, on_gpu)
    return group  # type: ignore[no-any-return]
