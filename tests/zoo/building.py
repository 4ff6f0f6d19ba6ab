"""Tiny random models of transformers' types, kept on disk between runs."""

import copy
import hashlib
import json
import os
import re
import tempfile
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoConfig

from tests.lora.adapters import train
from tests.zoo.catalog import CAUSAL, MULTIMODAL, auto_class
from tests.zoo.overrides import OVERRIDES
from tests.zoo.shrinking import WAYS, shrink

CACHE = Path(os.environ.get("WEIGHTLIB_ZOO", Path(__file__).parents[2] / ".zoo_cache"))
_MOST_PARAMETERS = 5_500_000
#: These make another kind of model.
_NOT_SWITCHED = ("add_cross_attention", "is_decoder", "is_encoder_decoder")


class NoReference(Exception):
    """transformers or PEFT cannot do what weightlib was to be compared with."""


class TinyModel:
    """`name` is a model type, or a type and a task such as "bert:MaskedLM". `changes` go into the text config."""

    def __init__(self, name, **changes):
        self.name, self.changes, self.auto_class = name, changes, auto_class(name)
        self.model_type = name.partition(":")[0]

    @cached_property
    def folder(self):
        recipe = repr((self._settings(WAYS[0]), version("transformers"), version("peft")))
        return _cached(CACHE / f"{self.name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}", self._build)

    @cached_property
    def stored(self):
        return load_file(self.folder / "model.safetensors")

    @cached_property
    def config(self):
        return json.loads((self.folder / "config.json").read_text())

    @cached_property
    def adapted(self):
        """The folder of an all-linear LoRA, and the tensors that PEFT's merge of it is saved as."""
        folder = _cached(self.folder.with_name(f"{self.folder.name}-lora"), self._train)
        return folder / "adapter", load_file(folder / "merged" / "model.safetensors")

    def untrained(self):
        return self.auto_class.from_config(AutoConfig.from_pretrained(self.folder)).float().eval()

    def pretrained(self, tensors=None):
        """What transformers loads from the folder, or from other values for its tensors."""
        torch.manual_seed(0)  # For any weight that a type does not save.
        if tensors is None:
            return self.auto_class.from_pretrained(self.folder, dtype=torch.float32)
        config = AutoConfig.from_pretrained(self.folder)
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        return self._model_class.from_pretrained(None, config=config, state_dict=copies, dtype=torch.float32)

    def switched(self):
        """This model with each switch of its text config flipped, where that changes what weights it has."""
        for key, value in (self.config.get("text_config") or self.config).items():
            if isinstance(value, bool) and key not in _NOT_SWITCHED:
                other = TinyModel(self.name, **{key: not value})
                if other._shapes not in (None, self._shapes):
                    yield other

    @cached_property
    def _shapes(self):
        for way in WAYS:
            with suppress(Exception), torch.device("meta"):
                model = self.auto_class.from_config(CONFIG_MAPPING[self.model_type](**self._settings(way)))
                return {name: parameter.shape for name, parameter in model.named_parameters()}
        return None

    @cached_property
    def _model_class(self):
        with torch.device("meta"):
            return type(self.untrained())

    def _settings(self, way):
        settings = shrink(CONFIG_MAPPING[self.model_type]().to_dict(), way)
        for path, value in OVERRIDES.get(self.model_type, {}).items():
            *parents, key = path.split(".")
            section = settings
            for parent in parents:
                section[parent] = section = section.get(parent) or {}
            section[key] = copy.deepcopy(value)
        if "is_decoder" in settings and self.name in CAUSAL and self.name not in MULTIMODAL:
            settings["is_decoder"] = True
        (settings.get("text_config") or settings).update(self.changes)
        return {key: value for key, value in settings.items() if key not in ("model_type", "transformers_version")}

    def _build(self, folder):
        errors = []
        for way in WAYS:
            try:
                return self._random(CONFIG_MAPPING[self.model_type](**self._settings(way))).save_pretrained(folder)
            except Exception as error:
                errors.append(error)
        raise ExceptionGroup(f"no tiny {self.name} can be built: add to its OVERRIDES", errors)

    def _random(self, config):
        with torch.device("meta"):
            empty = self.auto_class.from_config(copy.deepcopy(config))
        assert sum(tensor.numel() for tensor in empty.parameters()) <= _MOST_PARAMETERS, "too many parameters"
        assert sum(tensor.numel() for tensor in empty.buffers()) <= 4 * _MOST_PARAMETERS, "too large buffers"
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            model = self.auto_class.from_config(config).float().eval()
            _randomize(model)
        return model

    def _train(self, folder):
        try:
            adapted = train(self.pretrained(), folder / "adapter", target_modules="all-linear")
            adapted.merge_and_unload().save_pretrained(folder / "merged")
        except Exception as error:
            raise NoReference(f"PEFT: {error}") from error


def _randomize(model):
    """transformers starts biases at 0 and norms at 1, which would hide a wrong cut of them."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            noise = torch.randn(parameter.shape)
            is_norm = parameter.ndim == 1 and re.search("norm|ln", name.lower()) and "bias" not in name
            parameter.copy_(1 + 0.2 * noise if is_norm else 0.08 * noise)
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and re.search("correction|expert_bias|scalar", name):
            buffer += 0.05 * torch.randn(buffer.shape)


def _cached(folder, write):
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as temporary:
            write(partial := Path(temporary) / "partial")
            try:
                partial.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another process was first.
                    raise
    return folder
