import itertools
import json

import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.support.tiny import assert_same


def every_rank(options):
    kinds = [kind for kind in ("tp", "pp", "ep", "hidden_tp") if f"{kind}_size" in options]
    for ranks in itertools.product(*(range(options[f"{kind}_size"]) for kind in kinds)):
        yield {f"{kind}_rank": rank for kind, rank in zip(kinds, ranks, strict=True)}


def assert_same_result(found, expected):
    assert_same(found, expected)
    assert found.share == expected.share
    assert found.stats.bytes_kept == expected.stats.bytes_kept
    assert _described(found) == _described(expected)
    for module in {name.removesuffix(".weight") for name in expected if name.endswith("proj.weight")} | {*found.quant}:
        assert torch.equal(found.dequantize(module), expected.dequantize(module)), module


def assert_loads_like(out, source, **options):
    for ranks in every_rank(options):
        assert_same_result(wl.load(out, **options, **ranks), wl.load(source, **options, **ranks))


def _described(weights):
    return {name: (m.format, dict(m.params), m.shape, list(m.segments.items())) for name, m in weights.quant.items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def save_adapter(folder, modules, seed=0):
    """A rank-2 LoRA. `modules` gives each target's [out, in]."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for module, (rows, columns) in modules.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(2, columns, generator=generator)
        tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(rows, 2, generator=generator)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": list(modules)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))
