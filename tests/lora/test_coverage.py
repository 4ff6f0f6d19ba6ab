"""An adapter that lacks modules which its config targets is merged with a warning, as in PEFT."""

import warnings

import pytest
from safetensors.torch import load_file

import weightlib as wl
from tests.lora.adapters import in_memory, pair, train

QV = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
CONFIGS = {
    "names": ("llama", QV),
    "all": ("llama", {"target_modules": "all-linear"}),
    "one layer": ("llama", QV | {"layers_to_transform": 1}),
    "layer 0": ("llama", QV | {"layers_to_transform": 0}),
    "named layers": ("llama", QV | {"layers_to_transform": [1], "layers_pattern": ["h", "lay.rs"]}),
    "whole names": ("llama", {"target_modules": ["model.layers.1.self_attn.q_proj", "0.mlp.up_proj", "absent"]}),
    "pattern": ("llama", {"target_modules": r".*\.1\.self_attn\.[qk]_proj"}),
    "excluded": ("llama", QV | {"exclude_modules": ["0.self_attn.v_proj"]}),
    "excluded by pattern": ("llama", QV | {"exclude_modules": r".*\.0\..*"}),
    "saved whole": ("llama", QV | {"modules_to_save": ["0.self_attn"]}),
    "fused": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "experts": ("mixtral", EXPERTS),
    "experts by module": ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    "dense and sparse layers": ("deepseek_v3", {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_only_an_incomplete_adapter_is_warned_of(saved, tmp_path, case):
    family, config = CONFIGS[case]
    model, folder = saved(family)
    train(model, tmp_path, **config)
    with warnings.catch_warnings(action="error"):
        wl.plan(folder, lora=tmp_path, pp_size=2, layout="fused")
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    lost = max(name for name in tensors if "lora_A" in name).partition(".lora_A")[0].removesuffix(".base_layer")
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{lost}.")}
    with pytest.warns(UserWarning, match=f"has no factors .*{lost.removeprefix('base_model.model.')}"):
        wl.plan(folder, lora=wl.Adapter(rest, config=tmp_path))


def test_an_unmerged_adapter_is_warned_of_too(saved):
    model, folder = saved("llama")
    name = "model.layers.0.self_attn.q_proj"
    adapter = in_memory(pair(name, model.get_submodule(name).weight.shape), target_modules=["q_proj"])
    with pytest.warns(UserWarning, match="layers.1.self_attn.q_proj"):
        wl.load_lora(folder, {"a": adapter})


@pytest.mark.parametrize("targets", [None, "(", 7, {"a": []}])
def test_targets_that_say_nothing(saved, targets):
    model, folder = saved("llama")
    name = "model.layers.0.self_attn.q_proj"
    with warnings.catch_warnings(action="error"):
        wl.plan(folder, lora=in_memory(pair(name, model.get_submodule(name).weight.shape), target_modules=targets))
