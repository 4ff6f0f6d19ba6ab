"""Released models as sparse files: the real config, every tensor at its real size, and no data.

A config holds no list of tensors, so the names are the families' first spellings, and `test_releases.py` holds them
to what the config does say.
"""

import json
import math
import re
from fnmatch import translate

import torch

import weightlib as wl
from weightlib.tools.declared import declared_tensors, family_of
from weightlib.tools.tensorfile import Spec, header, in_file_order

#: The text model's root, where it is not the one that the family declares with.
ROOTS = dict.fromkeys(("gemma4", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), "model.language_model.")
ROOTS |= dict.fromkeys(("kimi_k25", "kimi_k3", "llama4", "minimax_m3_vl"), "language_model.model.")
ROOTS |= dict.fromkeys(("deepseek_v4", "deepseek_ref"), "")
#: Where speculative layers are, unless they are numbered on from the model's.
DRAFTS = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "nemotron_h"), "mtp.layers.")
DRAFTS |= {"deepseek_v4": "mtp.", "deepseek_ref": "mtp.", "mimo": "model.mtp_layers."}
#: Matrices that no release quantizes unless its config names them.
_PLAIN = re.compile(r"embed|head|\.gate$|router|expert_gate|weights_proj|\.g_proj|compressor|eh_proj|res_proj|mtp\.fc")
_E4M3, _E8M0, _F32, _U8 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float32, torch.uint8


class Release:
    def __init__(self, config, modelopt=None):
        self.config, self.modelopt, self.model_type = config, modelopt, config["model_type"]
        stated = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
        self.quant = (stated or {}) | (modelopt or {}).get("quantization", {})
        keys = ("ignore", "exclude_modules", "modules_to_not_convert")
        self.skipped = sorted({pattern for key in keys for pattern in self.quant.get(key) or ()})
        self.listed = self.quant.get("quantized_layers", {})
        self.family = family_of(wl.ModelConfig.from_dict(config))

    def shapes(self, drafts=True):
        """The unquantized tensors, with experts one by one."""
        family, prefix = family_of(wl.ModelConfig.from_dict(self.config)), DRAFTS.get(self.model_type)
        if drafts:
            if prefix and next(iter(family.drafts())).depth:
                last = max(family.draft_period, 1) - 1
                family.locate(wl.open_checkpoint({f"mtp.layers.{last}.x": torch.ones(1)}))
            stacks = [*family.stacks(), *family.drafts()]
            family.stacks = lambda: stacks
        root, shapes = ROOTS.get(self.model_type, "model."), {}
        for tensor in declared_tensors(family):
            name = tensor.name
            if name.startswith("model."):
                name = root + name.removeprefix("model.")
            elif name.startswith("mtp.layers."):
                name = prefix + name.removeprefix("mtp.layers.")
            elif root.startswith("language_model."):
                name = f"language_model.{name}"
            shapes[name] = tensor.shape
        return shapes

    def write(self, folder):
        """Returns the size of the data."""
        is_skipped = re.compile("|".join(map(as_regex, self.skipped)) or "$^").match
        specs = []
        for name, shape in self._stacked(self.shapes()).items():
            module, _, last = name.rpartition(".")
            is_matrix = last == "weight" and len(shape) == 2 + (".moe." in name and ".gate." not in name)
            scheme = self._scheme(module, is_skipped) if self.quant and is_matrix else None
            if scheme:
                specs += (Spec(f"{module}.{key}", *spec) for key, spec in self._packed(scheme, shape).items())
            else:
                specs.append(Spec(name, torch.int64 if last == "tid2eid" else torch.bfloat16, shape))
        size = sum(spec.nbytes for spec in specs)
        for n, start in enumerate(range(0, len(specs), 20_000)):
            held = in_file_order(specs[start : start + 20_000])
            with open(folder / f"model-{n + 1:05}-of-{math.ceil(len(specs) / 20_000):05}.safetensors", "wb") as file:
                file.truncate(file.write(header(held)) + sum(spec.nbytes for spec in held))
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.modelopt:
            (folder / "hf_quant_config.json").write_text(json.dumps(self.modelopt))
        return size

    def _stacked(self, shapes):
        """Step stacks each projection of its experts. Some others stack them until they are quantized."""
        is_step = self.model_type == "step3p7"
        if not is_step and (self.quant or self.model_type not in ("gemma4", "llama4", "qwen3_5_moe")):
            return shapes
        count, stacked = self.family.experts.extent, {}
        for name, shape in shapes.items():
            found = re.fullmatch(r"(.*)\.experts\.\d+\.(\w+)_proj\.weight", name)
            if not found or name.startswith("mtp."):
                stacked[name] = shape
            elif is_step:
                stacked[f"{found[1].removesuffix('mlp')}moe.{found[2]}_proj.weight"] = (count, *shape)
            else:
                part, shape = ("down", shape) if found[2] == "down" else ("gate_up", (2 * shape[0], shape[1]))
                stacked[f"{found[1]}.experts.{part}_proj"] = (
                    count,
                    *shape[:: -1 if self.model_type == "llama4" else 1],
                )
        return stacked

    def _scheme(self, module, is_skipped):
        if entry := self.listed.get(module) or self.listed.get(module.rsplit(".", 2)[0]):
            return entry["quant_algo"]
        if _PLAIN.search(module):
            return None
        if (self.quant.get("quant_method") == "fp8" and "quant_algo" in self.quant) or self.config.get("expert_dtype"):
            return "MXFP4" if ".experts." in module else "blocks"
        if is_skipped(module) or self.listed:
            return None
        return self.quant.get("quant_algo") or self.quant.get("format") or "blocks"

    def _packed(self, scheme, shape):
        *lead, columns = shape

        def each(count, dtype):
            return dtype, (*lead, columns // count)

        if scheme == "blocks":
            blocks = (*lead[:-1], math.ceil(lead[-1] / 128), math.ceil(columns / 128))
            is_v4 = ROOTS.get(self.model_type) == ""
            return {"weight": each(1, _E4M3)} | (
                {"scale": (_E8M0, blocks)} if is_v4 else {"weight_scale_inv": (_F32, blocks)}
            )
        scalar = (_F32, ())
        nvfp4 = {"weight": each(2, _U8), "weight_scale": each(16, _E4M3), "weight_scale_2": scalar}
        return {
            "FP8": {"weight": each(1, _E4M3), "weight_scale": scalar, "input_scale": scalar},
            "MXFP8": {"weight": each(1, _E4M3), "weight_scale_inv": each(32, _U8)},
            "MXFP4": {"weight": each(2, torch.int8), "scale": each(32, _E8M0)},
            "NVFP4": nvfp4 | {"input_scale": scalar},
            "W4A16_NVFP4": nvfp4,
            "mxfp4-pack-quantized": {"weight_packed": each(2, _U8), "weight_scale": each(32, _U8)},
            "pack-quantized": {
                "weight_packed": each(8, torch.int32),
                "weight_scale": each(32, torch.bfloat16),
                "weight_shape": (torch.int32, (2,)),
            },
        }[scheme]


def as_regex(pattern):
    """An entry of a list of modules that are not quantized."""
    return f"(?:{pattern[3:]})" if pattern.startswith("re:") else translate(pattern)
