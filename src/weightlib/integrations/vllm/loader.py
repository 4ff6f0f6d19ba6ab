"""The model loader that vLLM calls. It writes the layout from before `process_weights_after_loading`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from weightlib.integrations.engine_run import TraceReport
from weightlib.integrations.plugin.extra_config import parse_settings
from weightlib.integrations.plugin.serving import CheckedUpdate, load_model, served
from weightlib.integrations.plugin.snapshot import ModelSnapshot
from weightlib.integrations.vllm.vllm_hooks import Vllm

# vLLM shows only the loggers under its own name.
logger = init_logger("vllm.weightlib")


class WeightlibModelLoader(BaseModelLoader):  # type: ignore[misc]
    """`--load-format weightlib`."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        parse_settings(load_config.model_loader_extra_config, Vllm.name)  # Fails before the model is built.
        #: Of the latest load or reload.
        self.report: TraceReport | None = None

    def download_model(self, model_config: Any) -> None:
        for checkpoint in self._engine(model_config).primary_checkpoints(None):
            for file in checkpoint.files:
                file.prepare()

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        self._announce(load_model(self._engine(model_config), model))

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
        """Whole, real tensors, with any adapter merged. Up to 0.34, vLLM reloads through this."""
        # Later releases call it only for some ranks' own needs.
        return self._reload(model_config, model, collective=not hasattr(BaseModelLoader, "reload_model"))

    def reload_model(self, vllm_config: Any, model_config: Any, model: nn.Module, **how: bool) -> None:
        from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

        self.load_config = vllm_config.load_config
        weights = self._reload(model_config, model, collective=True)
        reload_weights_from_iterator(vllm_config, model, weights, how.get("is_checkpoint_format", True))

    def _engine(self, model_config: Any) -> Vllm:
        return Vllm(self.load_config, model_config, self.load_config.model_loader_extra_config)

    def _reload(self, model_config: Any, model: nn.Module, *, collective: bool) -> "TracedReload":
        """vLLM takes the model apart only after this has returned."""
        try:
            update = CheckedUpdate(self._engine(model_config), model, collective=collective)
        except BaseException:
            _point_back(model_config, model)
            raise
        if not isinstance(vars(model).get("_weightlib_load_weights"), _LoadWeights):
            vars(model)["load_weights"] = vars(model)["_weightlib_load_weights"] = _LoadWeights(model.load_weights)
        return TracedReload(update, model_config, model, self._announce)

    def _announce(self, report: TraceReport) -> None:
        self.report = report
        logger.info("weightlib %s", report)


class TracedReload:
    """Real tensors to whoever iterates over it. Handed to the model's `load_weights`, it is traced instead."""

    def __init__(
        self, update: CheckedUpdate, model_config: Any, model: nn.Module, announce: Callable[[TraceReport], None]
    ) -> None:
        self._update, self._model_config, self._model, self._announce = update, model_config, model, announce
        self._snapshot = ModelSnapshot(model)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self._update)

    def write(self, finish: Callable[[], None] | None = None) -> None:
        try:
            self._announce(self._update.write(in_temporaries=True, finish=finish))
        except BaseException:
            # vLLM would leave the remaining layers on the meta device, and die at the next request.
            self._snapshot.restore()
            for layer in self._model.modules():
                get_layerwise_info(layer).reset()
            _point_back(self._model_config, self._model)
            raise


class _LoadWeights:
    """Stands in front of a model's `load_weights`."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, weights: Any, *args: Any, **kwargs: Any) -> Any:
        return weights.write() if isinstance(weights, TracedReload) else self._original(weights, *args, **kwargs)


def _point_back(model_config: Any, model: nn.Module) -> None:
    """vLLM notes a reload's path before the loader has seen it, and reloads from there by default."""
    if (before := served.get(model)) is not None:
        model_config.model, model_config.revision = before.source.model_or_path, before.source.revision
