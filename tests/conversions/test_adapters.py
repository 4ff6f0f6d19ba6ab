"""An adapter with the names of transformers' tensors fits the stored ones."""

import pickle
import sys

import pytest
import torch
from safetensors.torch import load_file

import weightlib as wl
from tests.lora.adapters import assert_close, assert_factors_add_up, train
from tests.zoo.building import TinyModel

pytestmark = pytest.mark.filterwarnings("error:.*has no factors")
KINDS = {
    "exaone": "renaming",
    "kimi_linear": "stacks over separate experts",
    "nemotron_h_omni": "chunks, and infinity in the config",
    "lara_mini": "splitting",
    "ergo": "transposing",
    "step3p7": "chunks in rotary order, and joined stacks",
    "inkling2_text": "interleaving",
    "ernie4_5_vl_moe": "many tensors to many",
}


def assert_merges_as_peft(model, folder, **config):
    train(model.pretrained(), folder / "adapter", **config).merge_and_unload().save_pretrained(folder / "merged")
    assert_close(wl.load(model.folder, lora=folder / "adapter"), load_file(folder / "merged" / "model.safetensors"))


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_conversion(name):
    model = TinyModel(name)
    adapter, merged = model.adapted
    assert_close(pickle.loads(pickle.dumps(wl.plan(model.folder, lora=adapter))).run(), merged)


def test_a_convolution_does_not_take_the_factors_of_its_projections():
    model = TinyModel("kimi_linear")
    adapter, merged = model.adapted
    expected = wl.load(wl.open_checkpoint(merged, config=model.config), layout="fused")
    assert_close(wl.load(model.folder, lora=adapter, layout="fused"), expected)


def test_unmerged_factors_and_swapping():
    model = TinyModel("step3p7")
    adapter, merged = model.adapted
    assert_factors_add_up(model.folder, adapter)
    weights = wl.load(model.folder)
    weights.reload(lora=adapter)
    assert_close(weights, merged)
    weights.reload(lora=None)
    assert_close(weights, model.stored, 0)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 11}},
        {"target_modules": ["q_proj", "k_proj", "v_proj"], "use_dora": True},
        {"target_modules": r".*vision.*\.k_proj", "lora_bias": True},
        {"target_modules": ["o_proj"], "modules_to_save": ["q_proj", "k_proj", "v_proj", "experts"]},
    ],
    ids=["two of three", "dora", "bias", "saved"],
)
def test_parts_of_one_stored_tensor(tmp_path, config):
    assert_merges_as_peft(TinyModel("step3p7"), tmp_path, **config)


@pytest.mark.parametrize("name", ["ergo", "inkling2_text", "step3p7"])
def test_stacks_that_are_stored_in_another_order(tmp_path, name):
    model = TinyModel(name)
    stacks = [n for n, p in model.untrained().named_parameters() if ".experts." in n and p.ndim == 3]
    assert_merges_as_peft(model, tmp_path, target_modules=[], target_parameters=stacks)


def test_a_quantized_base():
    model = TinyModel("ernie4_5_vl_moe")
    adapter, _ = model.adapted
    packed, plain = dict(model.stored), dict(model.stored)
    for name in (name for name in model.stored if ".experts." in name):
        packed[name], packed[f"{name}_scale"] = (plain[name] * 8).to(torch.float8_e4m3fn), torch.tensor(1 / 8)
        plain[name] = packed[name].float() / 8
    config = model.config | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    found = wl.load(wl.open_checkpoint(packed, config=config), lora=adapter, dequantize=True, dtype="float32")
    assert_close(found, wl.load(wl.open_checkpoint(plain, config=model.config), lora=adapter))


def test_dora_on_a_part_of_a_stored_tensor_is_refused(tmp_path):
    model = TinyModel("step3p7")
    train(model.pretrained(), tmp_path, target_modules=r".*vision.*\.q_proj", use_dora=True)
    with pytest.raises(wl.AdapterError, match=r"lora_magnitude_vector.* cannot be restated"):
        wl.plan(model.folder, lora=tmp_path)


def test_without_transformers_the_error_says_so(monkeypatch):
    model = TinyModel("step3p7")
    folder, (adapter, _) = model.folder, model.adapted
    monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)
    with pytest.raises(wl.AdapterError, match="transformers 5 is not installed"):
        wl.plan(folder, lora=adapter)
