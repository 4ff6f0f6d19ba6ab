"""Quantized input that must be an error, never wrong weights."""

import re

import pytest
import torch

import weightlib as wl
from tests.quant.reference import checkpoint
from tests.quant.samples import SMALL, parts_of
from tests.support.samples import sample

#: Samples and components that some valid checkpoints do without.
OPTIONAL = "gptq(?!.*descact).*g_idx|modelopt.*input_scale|weight_format|quark.*input_zero_point|ao-int8.*zero"
O_PROJ = "model.layers.0.self_attn.o_proj"
GPTQ, AWQ, CT, BNB = (f"quant/{n}" for n in ("gptq-int2", "awq-gemm-int4-small", "ct-w4a16-asym-small", "bnb-fp4-dq"))
BLOCKS = "quant/fp8-block-qwen3moe-autoround-small"
QUARK = "quant/quark-fp8"


def changed(name, tensors=None, **settings):
    stored, config = parts_of(name)
    return checkpoint(stored | (tensors or {}), config, config["quantization_config"] | settings)


def quark(**weight):
    return {"global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"} | weight}}


def group(**weights):
    return {"config_groups": {"a": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize("name", SMALL)
def test_any_missing_or_misshapen_component_is_found_from_headers(name):
    tensors, config = parts_of(name)
    for key in [key for key in tensors if key.startswith(O_PROJ) and "bias" not in key]:
        if not re.search(OPTIONAL, f"{name} {key}"):
            with pytest.raises(wl.WeightlibError, match=f"{key} is missing"):
                wl.plan(checkpoint({k: t for k, t in tensors.items() if k != key}, config))
        doubled = torch.cat([torch.atleast_1d(tensors[key])] * 2)
        for wrong in (doubled, torch.zeros(tensors[key].shape, dtype=torch.int16)):
            with pytest.raises(wl.WeightlibError, match=key):
                wl.plan(checkpoint(tensors | {key: wrong}, config))


@pytest.mark.parametrize("name", [name for name in SMALL if "modelopt" not in name])
@pytest.mark.parametrize("options", [{}, {"dequantize": True}, {"dtype": "float16"}])
def test_packed_data_with_no_config_is_never_cast(name, options):
    tensors, config = parts_of(name)
    with pytest.raises(wl.WeightlibError, match="quantization_config"):
        wl.plan(checkpoint(tensors, config | {"quantization_config": None}), **options)


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(wl.QuantError, match=r"'hqq'.*awq, bitsandbytes, compressed-tensors.*gptq.*mxfp4"):
        wl.plan(changed(GPTQ, quant_method="hqq"))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (GPTQ, {"bits": 5}, "bits=5"),
        (GPTQ, {"bits": [4]}, "bits="),
        (GPTQ, {"group_size": 0}, "group_size=0"),
        (GPTQ, {"group_size": True}, "group_size=True"),
        (GPTQ, {"desc_act": "no"}, "desc_act"),
        (GPTQ, {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ, {"format": "gptq_v2"}, "but checkpoint_format is gptq"),
        (GPTQ, {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ, {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ, {"rotation": "hadamard"}, "rotation"),
        (GPTQ, {"dynamic": {".*mlp": {"bits": 6}}}, "dynamic.*bits=6"),
        (GPTQ, {"dynamic": {"(": {}}}, "regular expression"),
        (GPTQ, {"bits": 4}, "has shape"),
        (GPTQ, {"group_size": 64}, "has shape"),
        (GPTQ, {"quant_method": "awq", "bits": 4, "checkpoint_format": None}, "has shape"),
        (AWQ, {"version": "GEMV"}, "version='gemv'"),
        (AWQ, {"bits": 8}, "bits=8"),
        (CT, {"format": "marlin-24"}, "marlin-24"),
        (CT, {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (CT, {"config_groups": None}, "no config group"),
        (CT, {"config_groups": {"a": ["Linear"]}}, "config_groups.a"),
        (CT, group(strategy="group"), "needs a positive group_size"),
        (CT, group(strategy="block", block_structure="ax2"), "block_structure"),
        (CT, group(type="float", num_bits=6), "4 or 8 bits"),
        (CT, group(type="codebook"), "codebook"),
        (BLOCKS, {"weight_block_size": [128]}, "weight_block_size"),
        (BLOCKS, {"weight_block_size": [64, 64]}, "has shape"),
        (BLOCKS, {"weight_block_size": None}, "has shape"),
        (BLOCKS, {"activation_scheme": "static"}, "input_scale is missing"),
        (BLOCKS, {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (BLOCKS, {"weight_scale_method": "block"}, "weight_scale_method"),
        ("quant/awq-gemm-int4-small", {"dynamic": {"+:.*mlp": {"group_size": 64}}}, "only patterns that skip"),
        ("quant/autoround-awq", {"packing_format": None}, "packing_format"),
        ("quant/autoround-awq", {"bits": 8}, "8 bits in AWQ's layout"),
        ("quant/autoround-int2", {"act_bits": 8}, "act_bits"),
        (
            "quant/autoround-int2",
            {"extra_config": {"o_proj": {"data_type": "mx_fp"}}},
            "o_proj: data_type",
        ),
        (
            "quant/autoround-int2",
            {"model_free": True, "extra_config": {"o_proj": {"sym": True}}},
            "o_proj.* has sym=True, unlike the rest",
        ),
        ("quant/autoround-gptq-mixed", {"extra_config": None}, "down_proj.qweight has shape"),
        (QUARK, quark(dtype="fp6_e3m2"), "global_quant_config: weight.0.dtype='fp6_e3m2'"),
        (QUARK, quark(dtype="fp4", qscheme="per_group", group_size=32), "stored as torch.float8_e4m3fn"),
        (QUARK, quark(qscheme="per_channel", ch_axis=1), "must follow the rows"),
        (QUARK, quark(qscheme="per_channel"), "weight_scale has shape"),
        (QUARK, quark(qscheme="per_block"), "needs a block_size"),
        (QUARK, {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
        (QUARK, {"algo_config": [{"name": "rotation", "r4": True}]}, "rotations"),
        ("quant/modelopt-mixed", {"quantized_layers": {"model.layers.0": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ("quant/modelopt-mixed", {"quantized_layers": {"lm_head": {"quant_algo": "FP8"}}}, "gives it no quant_algo"),
        ("quant/modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("quant/modelopt-nvfp4", {"quant_algo": "FP8"}, "stored as torch.uint8"),
    ],
)
def test_settings_that_are_unsupported_or_do_not_fit(name, settings, message):
    with pytest.raises(wl.WeightlibError, match=message):
        wl.plan(changed(name, **settings))


@pytest.mark.parametrize(
    ("name", "component", "tensor", "message"),
    [
        (CT, "bitmask", torch.zeros(256, 32, dtype=torch.uint8), "sparse storage"),
        (BNB, "weight", torch.zeros(2048, 1, dtype=torch.bfloat16), "bnb_4bit_quant_storage=uint8"),
        ("quant/bnb-int8", "weight_format", torch.tensor(2, dtype=torch.uint8), "tiles for one GPU's kernel"),
        (QUARK, "input_rotation", torch.eye(128), "without online rotations"),
        ("quant/torchao-int4", "_weight_qdata", torch.zeros(8, 8, 32, 4, dtype=torch.int32), "tiles for one device"),
        ("quant/torchao-int8", "_weight_act_pre_scale", torch.ones(128), "scales its input first"),
        ("quant/torchao-fp8", "_weight_scale", torch.ones(64, 4).to(torch.float8_e8m0fnu), "may be swizzled"),
    ],
)
def test_layouts_that_are_not_implemented(name, component, tensor, message):
    with pytest.raises(wl.QuantError, match=f"o_proj.*{message}"):
        wl.load(changed(name, {f"{O_PROJ}.{component}": tensor}))


def test_nvfp4_scales_as_bytes_are_not_taken_for_exponents():
    name, key = "quant/ct-nvfp4-small", f"{O_PROJ}.weight_scale"
    with pytest.raises(wl.QuantError, match=f"{key} is stored as torch.uint8"):
        wl.plan(changed(name, {key: parts_of(name)[0][key].view(torch.uint8)}))


def test_float_weights_beside_their_scales():
    name, key = "quant/ct-fp8-static-mixtral-small", f"{O_PROJ}.weight"
    with pytest.raises(wl.QuantError, match=f"{key} .*save_compressed=True"):
        wl.plan(changed(name, {key: parts_of(name)[0][key].bfloat16()}))


@pytest.mark.parametrize("dequantize", [False, True])
def test_faults_that_only_the_data_shows(dequantize):
    name, index = "quant/gptq-int4-descact-small", f"{O_PROJ}.g_idx"
    for source, message in (
        (changed(name, desc_act=False), "g_idx does not hold what the config implies"),
        (changed(name, {index: torch.full((256,), 8, dtype=torch.int32)}), f"{index} names a group outside"),
        (changed(name, {index: torch.full((256,), -1, dtype=torch.int32)}), f"{index} names a group outside"),
        (changed(CT, {f"{O_PROJ}.weight_shape": torch.tensor([256, 250])}), "weight_shape does not hold"),
    ):
        with pytest.raises(wl.WeightlibError, match=message):
            wl.load(source, dequantize=dequantize)


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"[1]",
        b'{"quant_type": "fp4"}',
        b'{"quant_type": "fp4", "blocksize": 0, "dtype": "bfloat16", "shape": [64, 128]}',
        b'{"quant_type": "fp4", "blocksize": 64, "dtype": "bfloat16", "shape": [64, 128], "nested_blocksize": 256}',
        b'{"quant_type": "fp4", "blocksize": 64, "dtype": "bfloat16", "shape": [128, 64], "nested_blocksize": 256, '
        b'"nested_offset": 0.1}',
    ],
)
def test_a_bad_bitsandbytes_state(text):
    state = {f"{O_PROJ}.weight.quant_state.bitsandbytes__fp4": torch.tensor(list(text), dtype=torch.uint8)}
    with pytest.raises(wl.WeightlibError, match="o_proj"):
        wl.plan(changed(BNB, state))


def test_a_caller_may_build_the_config():
    tensors, _ = parts_of(GPTQ)
    declared = wl.AtomicWeight("o", [wl.CkptWeightInfo(f"{O_PROJ}.weight")])
    module = wl.WeightModule.create(declared, wl.QuantConfig(quant_method="gptq", bits=2, group_size=32))
    assert wl.WeightModule.create(module, wl.QuantConfig(quant_method="gptq", bits=4, group_size=32)) is module
    assert sorted(module.load(tensors)) == ["o.g_idx", "o.qweight", "o.qzeros", "o.scales"]
    values = module.load(tensors, load_config=wl.LoadConfig(dequantize=True, dtype="float32"))["o"]
    assert torch.equal(values, wl.load(sample(GPTQ)).dequantize(O_PROJ))
    with pytest.raises(wl.QuantError, match="group_size is missing"):
        wl.WeightModule.create(declared, wl.QuantConfig(quant_method="gptq", bits=2))


def test_an_unknown_familys_integer_stack_is_not_passed_off_as_dequantized():
    tensors = {"e.up_proj": torch.ones(2, 8, 8, dtype=torch.int8), "e.up_proj_scale": torch.ones(2, 8, 1)}
    config = {"model_type": "new", "quantization_config": {"quant_method": "compressed-tensors"}}
    source = wl.open_checkpoint(tensors, config=config)
    assert wl.load(source)["e.up_proj"].dtype == torch.int8
    with pytest.raises(wl.QuantError, match=r"e\.up_proj is stored as torch\.int8"):
        wl.load(source, dequantize=True)
