"""Stands in for NCCL with gloo, for the collectives that a cooperative load uses.

A group reports the backend that was asked for, and refuses tensors that NCCL would refuse.
"""

import torch
import torch.distributed as dist

from tests.simcuda.device import state

_CONFIGS = {"nccl": "cuda:nccl", "cpu:gloo,cuda:nccl": "cpu:gloo,cuda:nccl"}


def install():
    init = dist.init_process_group

    def init_process_group(backend=None, *args, **kwargs):
        init("gloo" if backend in _CONFIGS else backend, *args, **kwargs)
        if backend in _CONFIGS:
            _pretend(_CONFIGS[backend])

    dist.init_process_group = init_process_group


def _pretend(config):
    gloo_gather, gloo_exchange = dist.all_gather, dist.all_to_all_single

    def on_host(tensor):
        if tensor.is_cpu and "cpu" not in config:
            raise RuntimeError("No backend type associated with device type cpu")
        with state.uncounted():
            return tensor.cpu()

    def deliver(target, result):
        """As NCCL does, leave the result to arrive in the order of the current stream."""
        with state.uncounted():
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

    dist.get_backend_config = lambda group=None: config
    dist.all_gather, dist.all_to_all_single = all_gather, all_to_all_single
