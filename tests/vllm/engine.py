"""Builds and loads real per-rank vLLM models on the CPU, with a wheel that has no CPU kernels."""

import contextlib
import importlib.util
import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry, utils
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.support.engine_ranks import poisoned
from tests.vllm.cpu import kernels

CPU_OPS = "vllm._cpu_ops" if importlib.util.find_spec("vllm._cpu_ops") else "vllm._custom_ops"
_COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"


class Engine:
    """One rank. `store` is a path through which the ranks find each other."""

    def __init__(self, rank, size, store):
        CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
        CpuPlatform.get_device_communicator_cls = classmethod(lambda cls: _COMMUNICATOR)
        importlib.import_module(CPU_OPS).cpu_prepack_moe_weight = kernels.cpu_prepack_moe_weight
        torch.accelerator.empty_cache = lambda: None
        torch.cpu._is_amx_tile_supported = lambda: False  # Otherwise vLLM repacks with kernels that the wheel lacks.
        # Only for speed: vLLM would start a process to inspect each architecture.
        registry._run_in_subprocess = lambda inspect: inspect()
        self.rank, self._size, self._store = rank, size, store
        self._parser = EngineArgs.add_cli_args(FlexibleArgumentParser())

    @contextlib.contextmanager
    def configured(self, model, *flags):
        """vLLM's config for the flags of `vllm serve`, with the process groups that it asks for."""
        fixed = ["--enforce-eager", "--skip-tokenizer-init", "--distributed-executor-backend", "mp"]
        parsed = self._parser.parse_args(["--model", str(model), *fixed, "--no-use-tqdm-on-load", *flags])
        config = EngineArgs.from_cli_args(parsed).create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            self._join(config.parallel_config)
            # vLLM keys this by id(model), which a new model may inherit from a freed one.
            utils._model_to_pp_missing_layer_names.clear()
            yield config

    def load(self, model, *flags):
        """The model before post-processing, and its loader."""
        with self.configured(model, *flags) as config:
            loader = get_model_loader(config.load_config)
            with poisoned():
                built = loader.create_model(config, config.model_config)
            loader.load_weights(built, config.model_config)
        return built, loader

    def leave(self):
        """End a case. Making the groups only once in each keeps the ranks in step, even if one fails."""
        distributed.destroy_model_parallel()

    def _join(self, parallel):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(self._size, self.rank, f"file://{self._store}", self.rank, "gloo")
        if not distributed.model_parallel_is_initialized():
            distributed.initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
