import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.vllm.cpu import kernels

torch.cpu._is_amx_tile_supported = lambda: False
torch.ops._C.init_cpu_memory_env = lambda nodes: None
for kernel in kernels.KERNELS:
    setattr(_cpu_ops, kernel.__name__, kernel)


class TorchWorker(CPUWorker):
    def discard_weights(self):
        """What a level-2 sleep does on a GPU. The CPU worker's sleep does nothing."""
        for parameter in self.get_model().parameters():
            parameter.data.zero_()
