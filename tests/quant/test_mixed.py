"""Checkpoints that mix formats, or spell a format's tensors in a maker's own way."""

import pickle

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import weightlib as wl
from tests.quant.reference import assert_same_values, checkpoint
from tests.quant.samples import parts_of
from tests.quant.test_formats import DOWN, LLAMA, SECOND_RANK, random_bytes, replace_linears
from tests.support import tiny
from tests.support.samples import sample
from weightlib.tools import shard

MIXTRAL = tiny.llama_config(
    model_type="mixtral",
    architectures=["MixtralForCausalLM"],
    hidden_size=64,
    intermediate_size=256,
    head_dim=32,
    num_hidden_layers=1,
    num_local_experts=2,
)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
EXPERTS = "model.layers.0.block_sparse_moe.experts"
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def exponents(*shape):
    return random_bytes(shape, 115, 125).view(torch.float8_e8m0fnu)


def fp8_blocks(weight, rows=32, scale="scale"):
    codes, scales = (weight * 100).to(torch.float8_e4m3fn), exponents(len(weight) // rows, weight.shape[1] // 32)
    return {"weight": codes, scale: scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def fp8_with_experts(expert_of):
    """Attention in FP8 blocks, and experts from `expert_of(number, projection, shape)`. Also the same as floats."""
    dense = tiny.llama_tensors(MIXTRAL)
    stored = {name: tensor for name, tensor in dense.items() if "proj" not in name}
    stored["model.layers.0.block_sparse_moe.gate.weight"] = torch.ones(2, 64)
    modules = {n.removesuffix(".weight"): fp8_blocks(t) for n, t in dense.items() if "self_attn" in n}
    for expert in range(2):
        for own, projection in PROJECTIONS.items():
            shape = dense[f"model.layers.0.mlp.{projection}.weight"].shape
            modules[f"{EXPERTS}.{expert}.{own}"] = expert_of(expert, projection, shape)
    values = stored | {f"{module}.weight": floats for module, (_, floats) in modules.items()}
    stored |= {f"{module}.{name}": t for module, (parts, _) in modules.items() for name, t in parts.items()}
    return stored, checkpoint(values, MIXTRAL)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float4_e2m1fn_x2])
@pytest.mark.parametrize("scale", ["scale", "weight_scale_inv"])
def test_fp4_experts_in_an_fp8_checkpoint_equal_transformers(dtype, scale, tmp_path):
    def expert_of(expert, projection, shape):
        codes = random_bytes((shape[0], shape[1] // 2)).roll(expert + len(projection), 0)
        scales = exponents(shape[0], shape[1] // 32)
        values = Fp8Dequantize(None)._dequantize_one(codes.view(torch.int8), scales, torch.float32)
        return {"weight": codes.view(dtype), scale: scales}, values

    stored, plain = fp8_with_experts(expert_of)
    folder = tiny.save(tmp_path / "whole", stored, MIXTRAL | {"quantization_config": BLOCKS})
    for name, tensor in wl.load(folder).items():
        assert torch.equal(tensor.view(torch.uint8), stored[name].view(torch.uint8))
    assert_same_values(folder, plain, tp_size=2, tp_rank=1)
    assert_same_values(folder, plain, layout="fused", ep_size=2, ep_rank=1)
    weights = assert_same_values(folder, plain, **SECOND_RANK)
    experts = "model.layers.0.mlp.experts.gate_up_proj"
    assert (weights.quant[experts].format, weights.quant[experts].params["scale_name"]) == ("mxfp4", scale)
    assert weights.quant["model.layers.0.self_attn.qkv_proj"].params["scale_name"] == "scale"
    shard(folder, tmp_path / "cut", tp_size=2, layout="fused")
    restored = wl.load(tmp_path / "cut", **SECOND_RANK)
    assert restored.quant == weights.quant == pickle.loads(pickle.dumps(dict(weights.quant)))
    assert torch.equal(restored.dequantize(experts), weights.dequantize(experts))
    unknown = checkpoint(stored, {"model_type": "new"}, BLOCKS)
    tiny.assert_same(wl.load(unknown, dequantize=True, dtype="float32"), wl.load(plain))


def test_nvfp4_experts_in_an_fp8_checkpoint():
    tensors, _ = parts_of("quant/modelopt-nvfp4")
    floats = wl.load(sample("quant/modelopt-nvfp4"), dequantize=True, dtype="float32")

    def expert_of(_, projection, shape):
        module = f"model.layers.0.mlp.{projection}."
        return {k.removeprefix(module): t for k, t in tensors.items() if module in k}, floats[f"{module}weight"]

    stored, plain = fp8_with_experts(expert_of)
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {EXPERTS: {"quant_algo": "NVFP4", "group_size": 16}}}
    weights = assert_same_values(checkpoint(stored, MIXTRAL, BLOCKS | mixed), plain, **SECOND_RANK)
    assert {module.format for module in weights.quant.values()} == {"fp8", "modelopt"}
    with pytest.raises(wl.QuantError, match=r"weight_scale is stored as torch\.float8_e4m3fn"):
        wl.plan(checkpoint(stored, MIXTRAL, BLOCKS))


@pytest.mark.parametrize(
    ("quant", "rows", "scale"),
    [
        (BLOCKS, 32, "scale"),
        (BLOCKS, 32, "qscale_weight"),
        ({"quant_method": "mxfp8"}, 1, "weight_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "mxfp8"}, 1, "weight_scale_inv"),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {
                    "weight": {
                        "dtype": "fp8_e4m3",
                        "qscheme": "per_block",
                        "block_size": [32, 32],
                        "scale_format": "e8m0",
                    }
                },
            },
            32,
            "weight_scale",
        ),
    ],
)
def test_other_names_for_block_scales_equal_transformers(quant, rows, scale):
    stored, plain = replace_linears(lambda weight: fp8_blocks(weight, rows, scale))
    weights = assert_same_values(checkpoint(stored, LLAMA, quant), plain, layout="fused")
    assert f"{DOWN}.{scale}" in weights
    assert torch.equal(pickle.loads(pickle.dumps(weights)).dequantize(DOWN), weights.dequantize(DOWN))


def test_the_scale_of_a_plain_module_is_its_own_tensor():
    tensors = {"router.weight": torch.ones(4, 8), "router.scale": torch.full((8,), 2.0)}
    tiny.assert_same(wl.load(checkpoint(tensors, {"model_type": "new"}, BLOCKS), dequantize=True), tensors)


def test_modelopt_layers_may_be_listed_only_in_the_side_file(tmp_path):
    tensors, config = parts_of("quant/modelopt-mixed")
    whole = config["quantization_config"]
    tiny.save(tmp_path, tensors, config | {"quantization_config": whole | {"quantized_layers": None}})
    tiny.save(tmp_path / "side", {"a": torch.ones(1)}, {"quantization": whole})
    (tmp_path / "side/config.json").rename(tmp_path / "hf_quant_config.json")
    assert wl.plan(tmp_path).quant == wl.plan(sample("quant/modelopt-mixed")).quant


def test_torchao_stacks_of_experts_are_bare_parameters():
    dense = tiny.llama_tensors(MIXTRAL)
    stored = {name: tensor for name, tensor in dense.items() if "mlp" not in name}
    stored["model.layers.0.mlp.gate.weight"] = torch.ones(2, 64)
    values = dict(stored)
    for name, shape in (("gate_up_proj", (2, 512, 64)), ("down_proj", (2, 64, 256))):
        codes, scales = random_bytes(shape).view(torch.int8), random_bytes((*shape[:2], 1)) / 1024
        values[f"model.layers.0.mlp.experts.{name}"] = codes * scales
        stored |= {f"model.layers.0.mlp.experts._{name}_{key}": t for key, t in (("qdata", codes), ("scale", scales))}
    packed = checkpoint(stored, MIXTRAL, {"quant_method": "torchao"})
    tiny.assert_same(wl.load(packed), stored)
    assert_same_values(packed, checkpoint(values, MIXTRAL), **SECOND_RANK)
    with pytest.raises(wl.QuantError, match=r"_qdata is stored as torch\.int8"):
        wl.load(checkpoint(stored, {"model_type": "new"}, {"quant_method": "torchao"}), dequantize=True)
