"""Builds and loads real per-rank SGLang models on the CPU."""

import argparse
import json
import os

from tests.support.serving import ENGINE_ENVIRONMENT

os.environ |= ENGINE_ENVIRONMENT

import torch

import tests.sglang.stubs  # noqa: F401

# isort: split
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import dp_attention, moe
from sglang.srt.model_loader import loader
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from tests.support.engine_ranks import poisoned


class Engine:
    """One of `size` tensor-parallel ranks. `store` is a path through which they find each other."""

    def __init__(self, rank, size, store):
        load_plugins()
        # Models are compared before they are repacked, which takes kernels.
        loader.DefaultModelLoader.postprocess_weights = staticmethod(lambda model, device: None)
        self.rank, self._size, self._store = rank, size, store
        self._parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(self._parser)
        self._is_joined = False

    def load(self, folder, *flags, extra=None):
        """The model, its config and its loader: weightlib's if there is an `extra` config, or else the stock one."""
        fixed = ["--model-path", str(folder), "--device", "cpu", "--tp-size", str(self._size), "--skip-tokenizer-init"]
        if extra is not None:
            fixed += ["--load-format", "weightlib", "--model-loader-extra-config", json.dumps(extra, default=str)]
        args = ServerArgs.from_cli_args(self._parser.parse_args([*fixed, *flags]))
        self._join(args)
        config, device = ModelConfig.from_server_args(args), DeviceConfig("cpu")
        how = LoadConfig(args.load_format, model_loader_extra_config=args.model_loader_extra_config, tp_rank=self.rank)
        chosen = loader.get_model_loader(how, config)
        with runtime_context.get_model().override(shared_experts=loader.resolve_model_shared_experts(config, how)):
            with poisoned():
                model = chosen.construct_model(model_config=config, device_config=device)
            return chosen.load_weights(model=model, model_config=config, device_config=device), config, chosen

    def leave(self):
        """End a case. Making the groups only once in each keeps the ranks in step, even if one fails."""
        parallel_state.destroy_model_parallel()
        self._is_joined = False

    def _join(self, args):
        ranks = runtime_context.SpawnRanks(world_rank=self.rank, gpu_id=self.rank)
        runtime_context.publish(args, role="weight_cache_daemon", ranks=ranks)
        moe.initialize_moe_config()
        if not torch.distributed.is_initialized():
            parallel_state.init_distributed_environment(
                self._size, self.rank, f"file://{self._store}", self.rank, "gloo"
            )
        if not self._is_joined:
            runtime_context.get_parallel().override_permanently(world_group=parallel_state._WORLD)
            parallel_state.initialize_model_parallel()
            self._is_joined = True
        dp_attention.initialize_dp_attention(args)
