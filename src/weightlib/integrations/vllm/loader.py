"""The model loader that vLLM calls. It writes the layout from before `process_weights_after_loading`."""

from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from weightlib.errors import AdapterError, ConfigError
from weightlib.integrations.engine_plan import plan_for_engine, with_prefix
from weightlib.integrations.iterator import checked_outputs, stream
from weightlib.integrations.traced import Gap, TraceReport, check_gaps, run_engine
from weightlib.integrations.vllm.checkpoints import open_primary, open_source
from weightlib.integrations.vllm.extra_config import parse_settings
from weightlib.loading.group import lone_executor
from weightlib.loading.live_module import updating_module
from weightlib.options import LoadConfig
from weightlib.planner.rank_plan import RankPlan

# vLLM shows only the loggers under its own name.
logger = init_logger("vllm.weightlib")

#: A quantization method may make these for every checkpoint of its format, though only some store them.
_OPTIONAL_COMPONENTS = ("g_idx", "sort_indices", "zeros", "zero_point", "weight_shape")


class WeightlibModelLoader(BaseModelLoader):  # type: ignore[misc]
    """`--load-format weightlib`."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._settings = parse_settings(load_config.model_loader_extra_config)
        #: Of the latest `load_weights`.
        self.report: TraceReport | None = None

    def download_model(self, model_config: Any) -> None:
        for checkpoint in open_primary(self.load_config, model_config, None, self._options(model_config)):
            for file in checkpoint.files:
                file.prepare()

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        plans, load_weights = self._plans(model_config, model), model.load_weights
        _, trace, allow_unfilled = self._settings
        with updating_module(model) as live:
            self.report, gaps = run_engine(live, load_weights, plans, trace)  # type: ignore[arg-type]
            check_gaps(list(_unintended(model, gaps)), plans[0].checkpoint, allow_unfilled)
        logger.info("weightlib %s", self.report)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Generator[tuple[str, torch.Tensor], None, None]:
        """Whole, real tensors, with any adapter merged. vLLM's `reload_weights` takes these."""
        executor = lone_executor(self._settings.options)
        outputs = [checked_outputs(plan, executor) for plan in self._plans(model_config, model)]
        return stream(chain.from_iterable(outputs), executor, torch.device("cpu"))

    def _options(self, model_config: Any) -> LoadConfig:
        options = self._settings.options
        if model_config.runner_type == "draft":
            # vLLM hands a speculative model the main one's settings, but the adapter is not for it.
            return LoadConfig(reader=options.reader, compute=options.compute)
        if options.dequantize and _expects_packed(model_config):
            raise ConfigError(
                f"dequantize gives ordinary weights, but vLLM builds {model_config.model} for packed ones. "
                """Also pass --hf-overrides '{"quantization_config": null}'"""
            )
        return options

    def _plans(self, model_config: Any, model: nn.Module) -> list[RankPlan]:
        options = self._options(model_config)
        primary = open_primary(self.load_config, model_config, model, options)
        plans = [plan_for_engine(checkpoint, options) for checkpoint in primary]
        _check_tie(plans[0], model_config)
        for source in getattr(model, "secondary_weights", ()):
            for checkpoint in open_source(self.load_config, source):
                plans.append(with_prefix(plan_for_engine(checkpoint, LoadConfig()), source.prefix))
        return plans


def _expects_packed(model_config: Any) -> bool:
    configs = (model_config.hf_config, model_config.hf_text_config)
    return any(getattr(config, "quantization_config", None) for config in configs)


def _check_tie(plan: RankPlan, model_config: Any) -> None:
    """vLLM skips a tied head without a word, so an adapter that unties it would be half lost."""
    if not getattr(model_config.hf_text_config, "tie_word_embeddings", False):
        return
    for name in plan.ties.broken if plan.adapters else ():
        if name not in plan.checkpoint:
            raise AdapterError(
                f"the adapter makes {name} differ from the weight it is tied to, but vLLM keeps them as one. "
                """Also pass --hf-overrides '{"tie_word_embeddings": false}'"""
            )


def _unintended(model: nn.Module, gaps: Iterable[Gap]) -> Iterator[Gap]:
    """The gaps, less those that vLLM means to leave whatever the checkpoint holds."""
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
        if getattr(method, "uses_meta_device", False):
            # Quantized while loading: vLLM holds a layer's tensors back until it has them all.
            held = get_layerwise_info(module)
            if not held.can_load():
                continue
            gap = Gap(gap.name, held.load_numel / held.load_numel_total, held.load_numel > 0)
        elif method is not None and name.endswith(_OPTIONAL_COMPONENTS):
            gap = gap._replace(may_be_spare=True)
        if gap.written < _unpadded_fraction(moe) - 1e-9:
            yield gap


def _unpadded_fraction(moe: Any) -> float:
    """Some kernels round the experts' sizes up."""
    if moe is None:
        return 1
    real = moe.hidden_dim_unpadded * moe.intermediate_size_per_partition_unpadded
    return float(real / (moe.hidden_dim * moe.intermediate_size_per_partition))
