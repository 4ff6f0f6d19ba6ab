"""Stands in for NCCL with gloo, for the calls that a cooperative load and a weight sync make.

A group reports the backend that was asked for, and refuses tensors that NCCL would refuse.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.simcuda.device import state

_DEVICE_TYPES = {"nccl": ["cuda"], "cpu:gloo,cuda:nccl": ["cpu", "cuda"]}


def install():
    init = dist.init_process_group

    def init_process_group(backend=None, *args, **kwargs):
        init("gloo" if backend in _DEVICE_TYPES else backend, *args, **kwargs)
        if backend in _DEVICE_TYPES:
            _pretend(_DEVICE_TYPES[backend])

    dist.init_process_group = init_process_group


def _pretend(device_types):
    gloo_gather, gloo_exchange = dist.all_gather, dist.all_to_all_single
    groups = dist.ProcessGroup
    gloo_send, gloo_receive, gloo_backend = groups.send, groups.recv, groups._get_backend

    def on_host(tensor):
        if tensor.is_cpu and "cpu" not in device_types:
            raise RuntimeError("No backend type associated with device type cpu")
        with state.uncounted():
            return tensor.cpu()

    def deliver(target, result):
        """As NCCL does, leave the result to arrive in the order of the current stream, and write any kind of tensor."""
        with state.uncounted(), torch.inference_mode():
            target.copy_(result.to(target.device))

    def all_gather(targets, tensor, group=None):
        results = [torch.empty_like(target, device="cpu") for target in targets]
        gloo_gather(results, on_host(tensor), group=group)
        for target, result in zip(targets, results, strict=True):
            deliver(target, result)

    def all_to_all_single(target, tensor, received=None, sent=None, group=None):
        result = torch.empty_like(target, device="cpu")
        gloo_exchange(result, on_host(tensor), received, sent, group=group)
        deliver(target, result)

    def send(group, tensors, rank, tag):
        return gloo_send(group, [on_host(tensor) for tensor in tensors], rank, tag)

    def recv(group, tensors, rank, tag):
        (target,) = tensors
        if target.is_cpu:
            return gloo_receive(group, [on_host(target)], rank, tag)
        result = torch.empty_like(target, device="cpu")
        work = gloo_receive(group, [result], rank, tag)
        return SimpleNamespace(wait=lambda *timeout: (work.wait(*timeout), deliver(target, result)))

    def backend(group, device):
        return SimpleNamespace(name=lambda: "nccl") if device.type == "cuda" else gloo_backend(group, device)

    groups.send, groups.recv, groups._get_backend = send, recv, backend
    groups._device_types = [torch.device(kind) for kind in device_types]
    dist.all_gather, dist.all_to_all_single = all_gather, all_to_all_single
