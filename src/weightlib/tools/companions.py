"""The files that go beside written weights: the config as it now is, and copies of the tokenizer's files."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from weightlib.errors import ConfigError
from weightlib.planner.planner import Planner
from weightlib.planner.rank_plan import RankPlan
from weightlib.tools.streams import contents
from weightlib.tools.tensorfile import to_json
from weightlib.weights.contents import Plain
from weightlib.weights.names import module_of
from weightlib.weights.quantizer import find_quantizer

_COPIED = re.compile(r"[^.].*\.(json|model|model\.v\d+\w*|txt|jinja|tiktoken|py|md)|(LICENSE|NOTICE).*")
_NOT_COPIED = re.compile(r"weightlib-.*|.*\.index\.json|config\.json|adapter_config\.json|trainer_state\.json")
_QUANT_FILES = ("quantize_config.json", "quantization_config.json", "quant_config.json", "hf_quant_config.json")
_QUANT_KEYS = ("quantization_config", "compression_config")


def companion_files(
    plan: RankPlan, planner: Planner | None, presharded: bool
) -> dict[str, Callable[[], Iterator[bytes]]]:
    options, folder = plan.config, plan.checkpoint.folder
    unpacked = options.dequantize or options.quantize is not None
    files: dict[str, Callable[[], Iterator[bytes]]] = {}
    if folder is not None:
        for name in sorted(folder.filenames()):
            if _COPIED.fullmatch(name) and not (_NOT_COPIED.fullmatch(name) or (unpacked and name in _QUANT_FILES)):
                files[name] = partial(contents, folder.file(name))
    if (raw := result_config(plan, planner, presharded)) is not None:
        files["config.json"] = partial(iter, [to_json(raw)])
    return files


def result_config(plan: RankPlan, planner: Planner | None, presharded: bool) -> dict[str, Any] | None:
    """The keys of the config.json that describes a plan's outputs."""
    options, config = plan.config, planner.family.config if planner and planner.family else plan.checkpoint.config
    if config is None or not config.raw:
        return None
    changes: dict[str, Any] = {}
    if options.dtype is not None:
        changes |= dict.fromkeys(("dtype", "torch_dtype"), str(options.dtype).removeprefix("torch."))
    raw = restated(config.raw, changes, options.dequantize or options.quantize is not None)
    if not presharded and plan.ties.broken:
        raw = restated(raw, {"tie_word_embeddings": False}, False) | {"tie_word_embeddings": False}
    if planner and options.quantize is not None:
        if stated := find_quantizer(options.quantize).config(options.quantize, _plain_matrices(planner)):
            raw["quantization_config"] = dict(stated)
        elif not presharded:
            raise ConfigError(
                f"the scheme {options.quantize!r} has no quantization_config, which a standard checkpoint needs: "
                "give its Quantizer a `config`, or pass layout='fused' or a mesh"
            )
    return raw


def restated(raw: Mapping[str, Any], changes: Mapping[str, Any], unpacked: bool) -> dict[str, Any]:
    """A config with new values for keys wherever it states them, and with no quantization if `unpacked`."""
    return {
        key: restated(value, changes, unpacked)
        if key.endswith("_config") and key not in _QUANT_KEYS and isinstance(value, Mapping)
        else changes.get(key, value)
        for key, value in raw.items()
        if not (unpacked and key in _QUANT_KEYS)
    }


def _plain_matrices(planner: Planner) -> list[str]:
    """Under their stored names, and under those that transformers gives the head and the towers."""
    towers = planner.family.towers if planner.family else ()
    modules = []
    for bound in planner.bound:
        for part in bound.modules:
            if isinstance(part.content, Plain) and len(part.content.shape) - part.stored.is_stack == 2:
                names = [*part.stored.own_names(), *([bound.name] if bound.layer is None else [])]
                modules += [module_of(name) for name in names if name.endswith("weight")]
    used = (tower.removeprefix("model.") for tower in towers if any(name.startswith(tower) for name in modules))
    return list(dict.fromkeys([*modules, *(rf"re:(.*\.)?{re.escape(tower)}.*" for tower in used)]))
