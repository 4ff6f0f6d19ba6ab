import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchPlatform(CpuPlatform):
    """vLLM's own CPU platform, with the model runner that needs no Triton."""

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86 vLLM insists on Triton.

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        parallel = config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "tests.vllm.cpu.worker.TorchWorker"
        executor = parallel.distributed_executor_backend
        super().check_and_update_config(config)
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        # These are as on a GPU: one process fewer for one rank, and no count of local ranks.
        parallel.distributed_executor_backend = executor
        del os.environ["LOCAL_WORLD_SIZE"]
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # Saves each worker the imports.
