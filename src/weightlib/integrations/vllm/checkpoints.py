"""Finds the files that vLLM's own loader would read."""

import copy
import os
from fnmatch import fnmatch
from typing import Any

from vllm import envs
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from weightlib.checkpoint import Checkpoint, open_checkpoint
from weightlib.errors import ConfigError
from weightlib.integrations.engine_plan import changes_tensors
from weightlib.options import LoadConfig

_MISTRAL_FILES = "consolidated*.safetensors"


def open_primary(load_config: Any, model_config: Any, model: object, options: LoadConfig) -> list[Checkpoint]:
    """The model's checkpoint, or each of its files if the model picks them itself."""
    patterns = getattr(model, "allow_patterns_overrides", None)
    source = DefaultModelLoader.Source(model_config.model, model_config.revision)
    if patterns is None:
        checkpoint = _open_whole(load_config, source)
        if changes_tensors(options) or not _wants_other_files(checkpoint, model_config):
            return [checkpoint]
        patterns = [_MISTRAL_FILES]
    elif changes_tensors(options):
        raise ConfigError(
            f"{type(model).__name__} picks its own files ({', '.join(patterns)}), which can only be loaded as "
            "stored. Leave lora and dequantize out of model_loader_extra_config"
        )
    source.allow_patterns_overrides = patterns
    return open_source(load_config, source)


def open_source(load_config: Any, source: Any) -> list[Checkpoint]:
    if source.allow_patterns_overrides is None and source.subfolder is None:
        return [_open_whole(load_config, source)]
    return [open_checkpoint(file) for file in sorted(_fetch_with_vllm(load_config, source, "auto")[1])]


def _open_whole(load_config: Any, source: Any) -> Checkpoint:
    if os.path.exists(source.model_or_path):
        return open_checkpoint(source.model_or_path)
    if load_config.download_dir or envs.VLLM_USE_MODELSCOPE:
        return open_checkpoint(_fetch_with_vllm(load_config, source, "hf")[0])
    return open_checkpoint(source.model_or_path, revision=source.revision)


def _wants_other_files(checkpoint: Checkpoint, model_config: Any) -> bool:
    """Where a folder has Mistral's layout too, vLLM builds the model for that one."""
    if checkpoint.folder is None or model_config.config_format not in ("auto", "mistral"):
        return False
    others = set(checkpoint.folder.filenames()) - set(checkpoint.filenames)
    return "params.json" in others and any(fnmatch(name, _MISTRAL_FILES) for name in others)


def _fetch_with_vllm(load_config: Any, source: Any, load_format: str) -> tuple[str, list[str]]:
    """The local folder and the files in it."""
    stock = copy.copy(load_config)
    stock.load_format, stock.model_loader_extra_config = load_format, {}
    folder, files, *_ = DefaultModelLoader(stock)._prepare_weights(
        source.model_or_path,
        source.subfolder,
        source.revision,
        source.fall_back_to_pt,
        source.allow_patterns_overrides,
    )
    return folder, files
