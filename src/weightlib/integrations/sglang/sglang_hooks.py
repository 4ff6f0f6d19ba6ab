"""SGLang's answers to what weightlib asks of an engine."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_model, get_parallel
from sglang.srt.utils import get_bool_env_var
from torch import nn
from typing_extensions import override

from weightlib.integrations.engine_run import EngineRun, Pairs, device_of
from weightlib.integrations.gaps import Gap
from weightlib.integrations.plugin.engine import OPTIONAL_COMPONENTS, Engine
from weightlib.integrations.plugin.extra_config import GroupName
from weightlib.planner.rank_plan import RankPlan


class Sglang(Engine):
    name = "SGLang"
    override_flag = "--json-model-override-args"

    @override
    def is_draft(self) -> bool:
        return bool(self.model_config.is_draft_model)

    @override
    def primary_source(self, model: nn.Module | None) -> Any:
        return DefaultModelLoader.Source.init_new(self.model_config, model)

    @override
    def fetches_itself(self, source: Any) -> bool:
        downloads = self.load_config.download_dir or get_bool_env_var("SGLANG_USE_MODELSCOPE")
        return get_model().model_checksum is not None or (bool(downloads) and not os.path.exists(source.model_or_path))

    @override
    def fetch(self, source: Any) -> tuple[str, Sequence[str]]:
        stock = copy.copy(self.load_config)
        stock.load_format, stock.model_loader_extra_config = LoadFormat.AUTO, {}
        folder, files, _ = DefaultModelLoader(stock)._prepare_weights(
            source.model_or_path,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
            source.safetensors_index_file,
        )
        return folder, files

    @override
    def load_weights(self, model: nn.Module, pairs: Pairs, run: EngineRun, plan: RankPlan) -> object:
        if (layer := self.load_config.draft_model_idx) is not None:
            pairs = DefaultModelLoader._filter_mtp_weights(pairs, "", layer)
        return DefaultModelLoader.load_weights_only(model, pairs, device_of(model.parameters()))

    @override
    def unintended(self, model: nn.Module, gaps: Iterable[Gap]) -> Iterator[Gap]:
        for gap in gaps:
            path, _, name = gap.name.rpartition(".")
            method = getattr(model.get_submodule(path), "quant_method", None)
            # Attention scales have defaults.
            if isinstance(method, BaseKVCacheMethod):
                continue
            # A speculative model is given the main one's embedding and head afterwards.
            if self.is_draft() and not gap.written and path.endswith(("embed_tokens", "lm_head", "shared_head.head")):
                continue
            is_optional = method is not None and name.endswith(OPTIONAL_COMPONENTS)
            yield gap._replace(may_be_spare=True) if is_optional else gap

    @override
    def undo_post_processing(self, model: nn.Module) -> None:
        DefaultModelLoader.restore_weights_before_loading(model, device_of(model.parameters()))

    @override
    def process_group(self, name: GroupName) -> Any:
        return (get_parallel().tp_group if name == "tp" else get_parallel().world_group).device_group

    @override
    def updating_groups(self) -> tuple[list[Any], bool]:
        # Pipeline stages update one after another.
        return [get_parallel().tp_group.cpu_group], get_parallel().pp_size == 1

    @override
    def local_ranks(self) -> int:
        parallel = get_parallel()
        return max(int(parallel.tp_size * parallel.pp_size * parallel.dp_size // parallel.nnodes), 1)
