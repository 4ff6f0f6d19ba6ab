"""The model loader that SGLang calls, at the start and for `update_weights_from_disk`."""

import copy
import json
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader.loader import BaseModelLoader, DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_model
from torch import nn

from weightlib.errors import ConfigError, WeightlibError
from weightlib.integrations.engine_run import TraceReport
from weightlib.integrations.plugin.extra_config import FORMAT, parse_settings
from weightlib.integrations.plugin.serving import CheckedUpdate, load_model, real_tensors, served
from weightlib.integrations.sglang.sglang_hooks import Sglang

logger = logging.getLogger("sglang.weightlib")

#: The model of the `update_weights_from_disk` under way, which SGLang does not tell its loader.
_updating: ContextVar[nn.Module | None] = ContextVar("updating", default=None)
#: Holds that update, if it has been checked, until the loader takes it.
_checked: ContextVar[CheckedUpdate | None] = ContextVar("checked", default=None)


class WeightlibLoader(DefaultModelLoader):  # type: ignore[misc]
    """`--load-format weightlib`. SGLang updates only through subclasses of its default loader."""

    def __init__(self, load_config: Any) -> None:
        BaseModelLoader.__init__(self, load_config)  # The default loader refuses extra keys that it does not know.
        parse_settings(load_config.model_loader_extra_config or {}, Sglang.name)  # Fails before the model is built.
        #: Of the latest load or update.
        self.report: TraceReport | None = None

    def download_model(self, model_config: Any) -> None:
        for checkpoint in self.engine(model_config, None).primary_checkpoints(None):
            for file in checkpoint.files:
                file.prepare()

    def load_model(self, *, model_config: Any, device_config: Any) -> nn.Module:
        if getattr(model_config, "modelopt_quant", None):
            raise ConfigError("weightlib cannot calibrate a model for --modelopt-quant. Use --load-format auto")
        model: nn.Module = super().load_model(model_config=model_config, device_config=device_config)
        return model

    def load_weights(self, *, model: nn.Module, model_config: Any, device_config: Any) -> nn.Module:
        engine = Sglang(self.load_config, model_config, self.load_config.model_loader_extra_config or {})
        with set_default_torch_dtype(model_config.dtype):
            self._announce(load_model(engine, model))
            self.postprocess_weights(model, torch.device(device_config.device))
        return model.eval()

    def _get_weights_iterator(self, source: Any) -> "_FromDisk":
        return _FromDisk(self, source.model_config)

    def load_weights_and_postprocess(self, model: nn.Module, weights: Any, target_device: torch.device) -> None:
        if not isinstance(weights, _FromDisk):
            super().load_weights_and_postprocess(model, weights, target_device)
            return
        update = _checked.get() or CheckedUpdate(self.engine(weights.model_config, model), model)
        _checked.set(None)  # If this fails, SGLang comes back with the earlier checkpoint.
        self._announce(update.write())
        self.postprocess_weights(model, target_device)

    def engine(self, model_config: Any, model: nn.Module | None) -> Sglang:
        """SGLang gives the loader of an update no extra config, so it goes on with the model's last one."""
        if model is not None and model in served:
            extra = served[model].extra
        else:
            extra = self.load_config.model_loader_extra_config or _json(get_model().model_loader_extra_config or {})
        return Sglang(self.load_config, model_config, extra)

    def _announce(self, report: TraceReport) -> None:
        self.report = report
        logger.info("weightlib %s", report)


class _FromDisk:
    """Real tensors to whoever iterates over it. Handed back to the loader, it is traced instead."""

    def __init__(self, loader: WeightlibLoader, model_config: Any) -> None:
        self._loader, self.model_config = loader, model_config

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        model = _updating.get()
        return real_tensors(self._loader.engine(self.model_config, model).plans(model or nn.Module()))


def update_weights_from_disk(
    original: Callable[..., tuple[bool, str]],
    updater: Any,
    model_path: str,
    load_format: str,
    weight_name_filter: Callable[[str], bool] | None = None,
    **kwargs: Any,
) -> tuple[bool, str]:
    """Checks the update before SGLang touches the model. `weightlib:{"lora": null}` also changes the extra config."""
    model, update = updater.get_model(), None
    if weight_name_filter is None:  # A filter is for one rank's lost experts.
        model_config = copy.copy(updater.model_config)
        model_config.model_path = model_path
        try:
            engine = WeightlibLoader(LoadConfig(load_format=FORMAT)).engine(model_config, model)
            extra = {**engine.extra, **_json(load_format.partition(":")[2] or {})}
            with updater.weight_scope(), set_default_torch_dtype(model_config.dtype):
                update = CheckedUpdate(Sglang(engine.load_config, model_config, extra), model)
        except WeightlibError as error:
            return False, f"weightlib refused the update, and the weights are unchanged: {error}"
    tokens = _updating.set(model), _checked.set(update)
    try:
        return original(updater, model_path, FORMAT, weight_name_filter, **kwargs)
    finally:
        _updating.reset(tokens[0])
        _checked.reset(tokens[1])


def _json(value: str | dict[str, Any]) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise ConfigError(f"""{value!r} is not a JSON object of options. Write, say, {FORMAT}:{{"lora": null}}""")
    return parsed
