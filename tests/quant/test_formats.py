"""Layouts that no sample shows, checked against their standard consumers."""

import json

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from transformers import FbgemmFp8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import weightlib as wl
from tests.quant.reference import (
    FP8,
    SCHEMES,
    assert_same_values,
    checkpoint,
    compress_all,
    compressed_llama,
    config_of,
)
from tests.quant.samples import parts_of
from tests.support import tiny
from tests.support.forward import assert_forward_matches
from tests.support.models import save_tiny, tiny_config
from tests.support.samples import sample
from weightlib.quant.codes import widen

ATTENTION, DOWN = "model.layers.0.self_attn", "model.layers.0.mlp.down_proj"
LLAMA = tiny.llama_config(hidden_size=64, intermediate_size=128, head_dim=16, num_hidden_layers=1)
SECOND_RANK = {"tp_size": 2, "tp_rank": 1, "layout": "fused"}


def random_bytes(shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(shape)))


def replace_linears(convert):
    """`convert(weight)` gives a module's stored tensors and their values."""
    stored, values = tiny.llama_tensors(LLAMA), tiny.llama_tensors(LLAMA)
    for name in [name for name in values if name.endswith("proj.weight")]:
        parts, values[name] = convert(stored.pop(name))
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    return stored, checkpoint(values, LLAMA)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu])
@pytest.mark.parametrize("window", [slice(None), slice(1, None), slice(1, -1), slice(None, None, 2)])
def test_every_one_byte_float_widens_as_in_torch(dtype, window):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)[window]
    torch.testing.assert_close(widen(values), values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.uint8, torch.float32])
def test_ue8m0_scales_equal_transformers(dtype, tmp_path):
    def convert(weight):
        codes = (weight * 100).to(torch.float8_e4m3fn)
        exponents = random_bytes((len(weight) // 16, weight.shape[1] // 32), 110, 130)
        scales = exponents.view(dtype) if dtype.itemsize == 1 else 2 ** (exponents - 127.0)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, values

    stored, plain = replace_linears(convert)
    quant = {"quant_method": "fp8", "weight_block_size": [16, 32], "scale_fmt": "ue8m0"}
    weights = assert_same_values(
        tiny.save(tmp_path, stored, LLAMA | {"quantization_config": quant}), plain, **SECOND_RANK
    )
    assert weights[f"{DOWN}.weight_scale_inv"].dtype == dtype
    in_floats = checkpoint(stored, LLAMA, quant | {"weight_block_size": [16.0, 32.0]})
    assert_same_values(in_floats, plain, **SECOND_RANK)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("names", [("weight_scale", "input_scale"), ("weight_scale_inv", "activation_scale")])
def test_static_fp8_equals_transformers_and_passes_cache_scales_through(names, per_channel):
    def convert(weight):
        scale = weight.abs().amax(1, keepdim=True) / 448 if per_channel else weight.abs().max() / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        values = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
        return {"weight": codes, names[0]: scale, names[1]: weight[0, 0].abs()}, values

    stored, plain = replace_linears(convert)
    quant = {"quant_method": "fp8", "activation_scheme": "static"}
    assert_same_values(checkpoint(stored, LLAMA, quant), plain, **SECOND_RANK)
    stored |= {f"{ATTENTION}.k_scale": torch.tensor(0.3), f"{ATTENTION}.v_proj.v_scale": torch.tensor(0.7)}
    tiny.assert_same(wl.load(checkpoint(stored, LLAMA, quant)), stored)
    weights = wl.load(checkpoint(stored, LLAMA, quant), dtype="float16", **SECOND_RANK)
    inputs = torch.stack([stored[f"{ATTENTION}.{part}_proj.{names[1]}"] for part in "qkv"])
    assert torch.equal(weights[f"{ATTENTION}.qkv_proj.{names[1]}"], inputs)
    assert torch.equal(weights[f"{ATTENTION}.v_scale"], torch.tensor(0.7))


def test_fbgemm_is_fp8_by_channel():
    stored, values = compress_all(tiny.llama_tensors(LLAMA), lambda module: "mlp" in module and SCHEMES["fp8_channel"])
    quant = FbgemmFp8Config(modules_to_not_convert=["lm_head"]).to_dict()
    weights = assert_same_values(checkpoint(stored, LLAMA, quant), checkpoint(values, LLAMA), **SECOND_RANK)
    assert weights.quant[DOWN].params["activation_scale_ub"] == 1200


@pytest.mark.parametrize("scheme", ["int4_group32", "fp8_channel", "int8_channel"])
@pytest.mark.parametrize("ignore", [[], ["re:.*attn"], ["re:.*mlp"], [DOWN], ["Linear"]], ids=str)
def test_tensors_decide_whatever_the_ignore_list_says(scheme, ignore):
    stored, values = compress_all(tiny.llama_tensors(LLAMA), lambda module: "mlp" in module and SCHEMES[scheme])
    quant = config_of((["Linear"], SCHEMES[scheme]), ignore=ignore, transform_config={"config_groups": {}})
    assert_same_values(checkpoint(stored, LLAMA, quant), checkpoint(values, LLAMA), **SECOND_RANK)
    del stored[f"{DOWN}.weight_scale"]
    with pytest.raises(wl.CheckpointError, match=r"down_proj\.weight_scale is missing"):
        wl.plan(checkpoint(stored, LLAMA, quant))


def test_mxfp8_equals_compressed_tensors():
    scheme = preset_name_to_scheme("MXFP8", ["Linear"])

    def convert(weight):
        scales = random_bytes((len(weight), weight.shape[1] // 32), 110, 130)
        parts = {"weight": (weight * 100).to(torch.float8_e4m3fn), "weight_scale": scales}
        return parts, BaseCompressor.get_value_from_registry("mxfp8-quantized").decompress(parts, scheme)[
            "weight"
        ].float()

    stored, plain = replace_linears(convert)
    quant = {"quant_method": "compressed-tensors", "config_groups": {"a": json.loads(scheme.model_dump_json())}}
    assert_same_values(checkpoint(stored, LLAMA, quant), plain, **SECOND_RANK)


@pytest.mark.parametrize(
    "args",
    [
        {"num_bits": 8, "strategy": "channel", "symmetric": False},
        {"num_bits": 8, "strategy": "tensor", "symmetric": False},
        {"num_bits": 4, "strategy": "channel", "symmetric": False},
        {"num_bits": 4, "strategy": "tensor", "symmetric": False},
        {"num_bits": 8, "strategy": "group", "group_size": 8},
        FP8 | {"strategy": "block", "block_structure": [4, 16]},
    ],
)
def test_other_strategies_equal_compressed_tensors(args):
    assert_same_values(*compressed_llama(args, hidden_size=40, intermediate_size=64), **SECOND_RANK)


def test_config_groups_go_by_name_then_pattern_then_class():
    by_class, by_pattern, by_name = SCHEMES["int4_group32"], SCHEMES["fp8_channel"], SCHEMES["int8_channel"]

    def args_of(module):
        if module.endswith("o_proj") or not module.endswith("proj"):
            return None
        return by_name if module == DOWN else by_pattern if "mlp" in module else by_class

    stored, values = compress_all(tiny.llama_tensors(LLAMA), args_of)
    groups = (["Linear"], by_class), (["re:.*mlp", "re:self_attn"], by_pattern), ([DOWN], by_name)
    packed = checkpoint(stored, LLAMA, config_of(*groups, ignore=["lm_head", "re:.*o_proj$"]))
    weights = assert_same_values(packed, checkpoint(values, LLAMA), **SECOND_RANK)
    formats = [packed.params["format"] for packed in weights.quant.values()]
    assert formats == ["pack-quantized", "float-quantized", "int-quantized"]
    with pytest.raises(wl.QuantError, match=r"q_proj\.weight is stored quantized, but no config group"):
        wl.plan(checkpoint(stored, LLAMA, config_of(*groups[1:])))


def test_experts_in_different_groups_whose_shapes_agree(tmp_path):
    save_tiny(tmp_path, "qwen3_moe")
    first, others = ({"num_bits": 8, "strategy": "block", "block_structure": [size, 8]} for size in (8, 12))
    config = tiny_config("qwen3_moe")
    stored, values = compress_all(
        dict(wl.load(tmp_path)), lambda m: "experts" in m and "up_proj" in m and (first if "experts.0" in m else others)
    )
    packed = checkpoint(stored, config, config_of((["Linear"], others), ([r"re:.*experts\.0"], first)))
    assert_same_values(packed, checkpoint(values, config))


def test_gpt_oss_blocks_equal_transformers(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    model, config = save_tiny(tmp_path, "gpt_oss", **sizes), tiny_config("gpt_oss", **sizes)
    stored, state = dict(wl.load(tmp_path)), model.state_dict()
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, columns, rows = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = random_bytes((experts, rows, columns // 32, 16))
        scales = stored[f"{name}_scales"] = random_bytes(blocks.shape[:-1], 119, 123)
        state[name].copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    packed = checkpoint(stored, config, {"quant_method": "mxfp4"})
    tiny.assert_same(wl.load(packed), stored)
    for layout in ("checkpoint", "fused"):
        options = {"layout": layout, "moe_tp_size": 3, "moe_tp_rank": 1, "ep_size": 2, "ep_rank": 1}
        assert_same_values(packed, checkpoint(state, config), **options)
    with pytest.raises(wl.SplitError, match="pad=True"):
        wl.plan(packed, tp_size=2)
    assert_forward_matches(model, packed, tp_size=2, pad=True)
    assert_forward_matches(model, packed, tp_size=4, pad=True)
    assert_forward_matches(model, packed, tp_size=2, dequantize=True)
    for tp_rank in range(2):
        stored_order = wl.load(packed, tp_size=2, tp_rank=tp_rank, pad=True)
        fused = wl.load(packed, tp_size=2, tp_rank=tp_rank, pad=True, layout="fused")
        rows, expected = (w.dequantize("model.layers.0.mlp.experts.gate_up_proj") for w in (stored_order, fused))
        assert torch.equal(torch.cat([rows[:, ::2], rows[:, 1::2]], 1), expected)


@pytest.mark.parametrize("args", [SCHEMES["fp8_channel"], FP8 | {"strategy": "block", "block_structure": [8, 16]}])
def test_fp8_keeps_the_axis_order_of_a_family_that_stores_in_by_out(args, tmp_path):
    save_tiny(tmp_path, "gpt2")
    config, floats = tiny_config("gpt2"), dict(wl.load(tmp_path))

    def turned(tensors):
        return {k: t.T.contiguous() if ".c_" in k and t.ndim == 2 else t for k, t in tensors.items()}

    stored, values = map(turned, compress_all(turned(floats), lambda module: ".c_" in module and args))
    block = args.get("block_structure")
    packed = checkpoint(stored, config, {"quant_method": "fp8", "weight_block_size": block and block[::-1]})
    tiny.assert_same(wl.load(packed), stored)
    for layout in ("checkpoint", "fused"):
        assert_same_values(packed, checkpoint(values, config), layout=layout, tp_size=2, tp_rank=1)


@pytest.mark.parametrize("names", [("quant/gptq-int3", "quant/gptq-v2-int3"), ("gptq-int4-asym", "gptq-v2-int4-asym")])
def test_both_gptq_versions_give_the_same_values(names):
    tiny.assert_same(*(wl.load(sample(name), dequantize=True) for name in names))


def test_gptq_settings_may_differ_by_module():
    (two, config), (eight, _) = parts_of("quant/gptq-int2"), parts_of("quant/gptq-int8-rows")
    floats = [wl.load(sample(f"quant/{name}"), dequantize=True) for name in ("gptq-int2", "gptq-int8-rows")]
    stored = {key: (eight if "mlp" in key else two)[key] for key in two}
    values = {key: floats["mlp" in key][key] for key in floats[0]}
    dynamic = {r"+:.*\.mlp\.": {"bits": 8, "group_size": -1}, ".*mlp": {"bits": 4}, "-:.*router": {}, "-:lm": False}
    packed = checkpoint(stored, config, config["quantization_config"] | {"dynamic": dynamic})
    tiny.assert_same(wl.load(packed, dequantize=True), values)


def test_old_gptq_files_have_zero_biases_no_index_and_a_side_config(tmp_path):
    tensors, config = parts_of("quant/gptq-int2")
    del config["quantization_config"]
    tensors = {key: tensor for key, tensor in tensors.items() if "g_idx" not in key}
    tiny.save(tmp_path, tensors | {f"{DOWN}.bias": torch.zeros(64)}, config)
    (tmp_path / "quantize_config.json").write_text('{"bits": 2, "group_size": 32}')
    tiny.assert_same(wl.load(tmp_path, dequantize=True), wl.load(sample("quant/gptq-int2"), dequantize=True))
    tiny.save(tmp_path, tensors | {f"{DOWN}.bias": torch.ones(64)}, config)
    with pytest.raises(wl.CheckpointError, match=r"down_proj\.bias"):
        wl.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "stated", "file", "beside"),
    [
        (
            "gptq-v2-int3",
            {"quant_method": "gptq", "bits": 3, "group_size": 32},
            "quantize_config.json",
            {"format": "gptq_v2"},
        ),
        (
            "gptq-v2-int3",
            {"quant_method": "GPTQ", "bits": 3, "group_size": 32},
            "quantize_config.json",
            {"format": "gptq_v2"},
        ),
        (
            "gptq-v2-int3",
            {"quant_method": "gptq", "bits": 3, "group_size": 32, "checkpoint_format": None},
            "quantize_config.json",
            {"checkpoint_format": "gptq_v2"},
        ),
        ("awq-gemm-int4-small", None, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt-nvfp4", None, "hf_quant_config.json", None),
        ("modelopt-fp8", {"quant_method": "modelopt"}, "hf_quant_config.json", None),
        ("modelopt-fp8", {"quant_method": "ModelOpt"}, "hf_quant_config.json", None),
    ],
)
def test_settings_are_found_beside_the_config(name, stated, file, beside, tmp_path):
    folder = sample(f"quant/{name}")
    tensors, config = parts_of(f"quant/{name}")
    tiny.save(tmp_path, tensors, config | {"quantization_config": stated})
    (tmp_path / file).write_text(json.dumps(beside) if beside else (folder / file).read_text())
    tiny.assert_same(wl.load(tmp_path, dequantize=True), wl.load(folder, dequantize=True))


def test_a_stale_side_config_does_not_affect_a_float_model(tmp_path):
    tensors = tiny.save_llama(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"bits": 5}')
    tiny.assert_same(wl.load(tmp_path), tensors)


def test_modelopt_mixed_precision():
    names = ("quant/modelopt-fp8", "quant/modelopt-nvfp4")
    (fp8, config), (fp4, _) = map(parts_of, names)
    stored = {k: t for k, t in fp8.items() if "mlp" not in k} | {k: t for k, t in fp4.items() if "mlp" in k}
    floats = [wl.load(sample(name), dequantize=True) for name in names]
    modules = [key.removesuffix(".weight") for key in stored if key.endswith("proj.weight")]
    layers = {module: {"quant_algo": "NVFP4" if "mlp" in module else "FP8"} for module in modules}
    quant = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    expected = {key: floats["mlp" in key][key] for key in floats[0]}
    tiny.assert_same(wl.load(checkpoint(stored, config, quant), dequantize=True), expected)


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
def test_bitsandbytes_experts_each_have_their_own_state(layout):
    tensors, config = parts_of("quant/bnb-fp4-dq")
    floats = dict(wl.load(sample("quant/bnb-fp4-dq"), dequantize=True, dtype="float32"))

    def as_experts(dense):
        found = {key: tensor for key, tensor in dense.items() if "mlp" not in key}
        for expert, order in enumerate([("gate", "up", "down"), ("up", "gate", "down")]):
            for new, old in zip(("w1", "w3", "w2"), order, strict=True):
                prefix = f"model.layers.0.block_sparse_moe.experts.{expert}.{new}"
                found |= {prefix + k.partition("_proj")[2]: t for k, t in dense.items() if f"{old}_proj" in k}
        return found | {"model.layers.0.block_sparse_moe.gate.weight": torch.ones(2, 64)}

    config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 2}
    packed, plain = (
        checkpoint(as_experts(tensors), config),
        checkpoint(as_experts(floats), config | {"quantization_config": None}),
    )
    assert_same_values(packed, plain, layout=layout, tp_size=2, tp_rank=1)
    assert_same_values(packed, plain, layout=layout, ep_size=2, ep_rank=1)


def test_gptq_patterns_keep_the_order_of_the_side_file(tmp_path):
    tensors, config = parts_of("quant/gptq-int2")
    dynamic = {"model.layers": {"bits": 2}, ".*": {"bits": 4}}
    config["quantization_config"]["dynamic"] = dict(sorted(dynamic.items()))
    tiny.save(tmp_path, tensors, config)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"dynamic": dynamic}))
    assert wl.plan(tmp_path).quant == wl.plan(sample("quant/gptq-int2")).quant


def test_awq_patterns_may_skip_modules():
    tensors, config = parts_of("quant/awq-gemm-int4-small")
    packed = checkpoint(tensors, config, config["quantization_config"] | {"dynamic": {"-:.*visual.*": {}}})
    tiny.assert_same(wl.load(packed), tensors)
