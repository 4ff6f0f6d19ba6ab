"""vLLM's answers to what weightlib asks of an engine."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from functools import partial
from typing import Any

from torch import nn
from typing_extensions import override
from vllm import distributed, envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.layerwise import _get_original_loader, get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import restore_layer_on_meta

from weightlib.checkpoint import Checkpoint
from weightlib.integrations.engine_plan import changes_tensors
from weightlib.integrations.engine_run import EngineRun, Pairs
from weightlib.integrations.gaps import Gap
from weightlib.integrations.plugin.engine import OPTIONAL_COMPONENTS, Engine
from weightlib.integrations.plugin.extra_config import GroupName
from weightlib.integrations.vllm.torchao_tensors import unflattened
from weightlib.planner.rank_plan import RankPlan

_MISTRAL_FILES = "consolidated*.safetensors"


class Vllm(Engine):
    name = "vLLM"
    override_flag = "--hf-overrides"

    @override
    def is_draft(self) -> bool:
        return bool(self.model_config.runner_type == "draft")

    @override
    def primary_source(self, model: nn.Module | None) -> Any:
        patterns = getattr(model, "allow_patterns_overrides", None)
        config = self.model_config
        return DefaultModelLoader.Source(config.model, config.revision, allow_patterns_overrides=patterns)

    @override
    def primary_checkpoints(self, model: nn.Module | None) -> list[Checkpoint]:
        checkpoints, source = super().primary_checkpoints(model), self.primary_source(model)
        if source.allow_patterns_overrides or changes_tensors(self.options()) or not self._is_mistral(checkpoints[0]):
            return checkpoints
        source.allow_patterns_overrides = [_MISTRAL_FILES]
        return self.open(source)

    @override
    def fetches_itself(self, source: Any) -> bool:
        is_local = os.path.exists(source.model_or_path)
        return not is_local and bool(self.load_config.download_dir or envs.VLLM_USE_MODELSCOPE)

    @override
    def fetch(self, source: Any) -> tuple[str, Sequence[str]]:
        stock = copy.copy(self.load_config)
        is_whole = source.allow_patterns_overrides is None and source.subfolder is None
        stock.load_format, stock.model_loader_extra_config = "hf" if is_whole else "auto", {}
        folder, files, *_ = DefaultModelLoader(stock)._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        return folder, files

    @override
    def load_weights(self, model: nn.Module, pairs: Pairs, run: EngineRun, plan: RankPlan) -> object:
        if self.model_config.quantization == "torchao":
            pairs = unflattened(pairs, plan.checkpoint)
        with _writing_before_processing(model, run):
            return model.load_weights(pairs)  # type: ignore[operator]

    @override
    def unintended(self, model: nn.Module, gaps: Iterable[Gap]) -> Iterator[Gap]:
        for gap in gaps:
            path, _, name = gap.name.rpartition(".")
            module = model.get_submodule(path)
            method, moe = getattr(module, "quant_method", None), getattr(module, "moe_config", None)
            # Attention scales have defaults, and fbgemm's bound comes from the config.
            if isinstance(method, BaseKVCacheMethod) or name == "input_scale_ub":
                continue
            # GPTQ experts get biases in case the checkpoint has some.
            if moe is not None and not moe.has_bias and name.endswith("_bias") and not gap.written:
                continue
            if getattr(method, "uses_meta_device", False) and (held := get_layerwise_info(module)).can_load():
                # Quantized while loading: vLLM holds a layer's tensors back until it has them all.
                gap = Gap(gap.name, held.load_numel / held.load_numel_total, may_be_spare=held.load_numel > 0)
            elif getattr(method, "uses_meta_device", False) and not module.get_parameter(name).is_meta:
                continue
            elif method is not None and name.endswith(OPTIONAL_COMPONENTS):
                gap = gap._replace(may_be_spare=True)
            if gap.written < _unpadded_fraction(moe) - 1e-9:
                yield gap

    @override
    def undo_post_processing(self, model: nn.Module) -> None:
        """vLLM keeps a copy of each layer's first parameters on the meta device, for its own reloads."""
        twins: dict[int, nn.Parameter] = {}
        for layer in list(model.modules()):
            live = dict(layer._parameters)
            restore_layer_on_meta(layer, get_layerwise_info(layer))
            for name, parameter in layer._parameters.items():
                if parameter is not None and parameter.is_meta:
                    parameter.weight_loader = _get_original_loader(parameter)  # type: ignore[attr-defined]
                    if live.get(name) is not None:  # Tied parameters stay tied.
                        layer._parameters[name] = twins.setdefault(id(live[name]), parameter)

    @override
    def process_group(self, name: GroupName) -> Any:
        return (distributed.get_tp_group() if name == "tp" else distributed.get_world_group()).device_group

    @override
    def updating_groups(self) -> tuple[list[Any], bool]:
        groups = (distributed.get_tp_group(), distributed.get_pcp_group(), distributed.get_pp_group())
        # Data-parallel replicas of a MoE hold different experts, but each has its own engine.
        return [group.cpu_group for group in groups], distributed.get_dp_group().world_size == 1

    @override
    def local_ranks(self) -> int:
        if (config := get_current_vllm_config_or_none()) is None:
            return 1
        parallel = config.parallel_config
        # Replicas of a dense model are each told that they are alone, but by default have an API server each.
        replicas = (
            parallel.data_parallel_size_local,
            (parallel.data_parallel_rank_local or 0) + 1,
            parallel._api_process_count,
        )
        return int(parallel.local_world_size * max(replicas))

    def _is_mistral(self, checkpoint: Checkpoint) -> bool:
        """Where a folder has Mistral's layout too, vLLM builds the model for that one."""
        if checkpoint.folder is None or self.model_config.config_format not in ("auto", "mistral"):
            return False
        others = set(checkpoint.folder.filenames()) - set(checkpoint.filenames)
        return "params.json" in others and any(fnmatch(name, _MISTRAL_FILES) for name in others)


@contextmanager
def _writing_before_processing(model: nn.Module, run: EngineRun) -> Iterator[None]:
    """vLLM may process a layer as soon as it is loaded, in kernels that no mode sees, so its writes cannot wait."""

    def write_first(process: Any, layer: nn.Module) -> Any:
        run.write_waiting_alone()
        return process(layer)

    layers = (layer for layer in model.modules() if get_layerwise_info(layer).can_load())
    methods = {id(method): method for layer in layers if (method := getattr(layer, "quant_method", None))}
    with ExitStack() as stack:
        for method in methods.values():
            if process := getattr(method, "process_weights_after_loading", None):
                method.process_weights_after_loading = partial(write_first, process)
                stack.callback(delattr, method, "process_weights_after_loading")
        yield


def _unpadded_fraction(moe: Any) -> float:
    """Some kernels round the experts' sizes up."""
    if moe is None:
        return 1
    real = moe.hidden_dim_unpadded * moe.intermediate_size_per_partition_unpadded
    return float(real / (moe.hidden_dim * moe.intermediate_size_per_partition))
