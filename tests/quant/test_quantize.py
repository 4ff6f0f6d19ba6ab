"""Quantizing while loading."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import weightlib as wl
from tests.quant.reference import SCHEMES, checkpoint, compress, compress_all, config_of
from tests.quant.samples import parts_of
from tests.support import tiny
from tests.support.models import save_tiny
from tests.support.samples import sample
from weightlib.quant.quantize import RoundToNearest

CONFIG = tiny.llama_config(hidden_size=128, intermediate_size=512, head_dim=128, num_hidden_layers=1)
DOWN = "model.layers.0.mlp.down_proj"


def compressed(tensors, scheme):
    return compress_all(tensors, lambda module: module.endswith("proj") and SCHEMES[scheme])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_bits_are_those_of_compressed_tensors(scheme, dtype, small_tiles):
    tensors = tiny.llama_tensors(CONFIG, dtype)
    tensors[f"{DOWN}.weight"][3] = 0
    tensors["model.layers.0.self_attn.k_proj.weight"].zero_()
    tiny.assert_same(wl.load(checkpoint(tensors, CONFIG), quantize=scheme), compressed(tensors, scheme)[0])


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_rank_gets_its_share_of_the_whole_result(scheme, layout):
    tensors = tiny.llama_tensors(CONFIG, torch.bfloat16)
    stored = checkpoint(compressed(tensors, scheme)[0], CONFIG, config_of((["Linear"], SCHEMES[scheme])))
    for tp_size, tp_rank in ((2, 0), (2, 1), (4, 1), (4, 3)):
        options = {"layout": layout, "tp_size": tp_size, "tp_rank": tp_rank}
        found = wl.load(checkpoint(tensors, CONFIG), quantize=scheme, **options)
        expected = wl.load(stored, **options)
        tiny.assert_same(found, expected)
        assert found.quant[DOWN].params == expected.quant[DOWN].params


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ("fp8_channel", "ct-fp8-dynamic"),
        ("fp8_tensor", "ct-fp8-static"),
        ("int8_channel", "ct-w8a8-int8"),
        ("int4_group32", "ct-w4a16-sym"),
    ],
)
def test_the_bits_are_those_that_llmcompressor_wrote(scheme, name):
    expected = {key: tensor for key, tensor in parts_of(name)[0].items() if "input_scale" not in key}
    tiny.assert_same(wl.load(sample("base-llama"), quantize=scheme), expected)


def test_partial_last_blocks():
    config = tiny.llama_config(hidden_size=192, intermediate_size=320, num_hidden_layers=1)
    tensors = tiny.llama_tensors(config)
    tiny.assert_same(wl.load(checkpoint(tensors, config), quantize="fp8_block"), compressed(tensors, "fp8_block")[0])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_reads_the_saved_result(scheme, tmp_path):
    weights = wl.load(checkpoint(tiny.llama_tensors(CONFIG), CONFIG), quantize=scheme)
    config = CONFIG | {"quantization_config": RoundToNearest.config(scheme, ["lm_head"])}
    model = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "packed", dict(weights), config))
    plain = tiny.save(tmp_path / "plain", dict(wl.load(tmp_path / "packed", dequantize=True, dtype="float32")), CONFIG)
    tokens = torch.arange(6)[None]
    torch.testing.assert_close(model(tokens).logits, AutoModelForCausalLM.from_pretrained(plain)(tokens).logits)


def test_a_quantized_model_is_requantized():
    source = sample("quant/gptq-int4-qwen3moe-small")
    floats = wl.load(source, dequantize=True)
    weights = wl.load(source, quantize="int8_channel", ep_size=2, ep_rank=1)
    module = "model.layers.0.mlp.experts.3.up_proj"
    expected, _ = compress(floats[f"{module}.weight"], SCHEMES["int8_channel"])
    tiny.assert_same({part: weights[f"{module}.{part}"] for part in expected}, expected)
    assert {"model.layers.0.mlp.gate", "lm_head", "model.embed_tokens"}.isdisjoint(weights.quant)


def test_an_adapter_is_merged_first():
    base, lora = sample("base-llama"), sample("lora-all-linear")
    merged = dict(wl.load(base, lora=lora))
    tiny.assert_same(wl.load(base, lora=lora, quantize="int4_group"), compressed(merged, "int4_group")[0])


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "phi3", "falcon_grouped", "deepseek_v3", "mixtral"])
@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
def test_transposed_interleaved_and_stacked_weights(family, layout, tmp_path):
    save_tiny(tmp_path, family)
    floats = wl.load(tmp_path)
    rounded = dict(floats)
    for module in wl.load(tmp_path, quantize="int8_channel").quant:
        whole = floats.dequantize(module)
        values = compress(whole.flatten(0, -2), SCHEMES["int8_channel"])[1].view(whole.shape)
        name = module if module in floats else f"{module}.weight"
        rounded[name] = (values if torch.equal(floats[name], whole) else values.mT).contiguous()
    options = {"layout": layout, "tp_size": 2, "tp_rank": 1}
    expected = wl.load(wl.open_checkpoint(rounded, config=tmp_path / "config.json"), **options)
    weights = wl.load(tmp_path, quantize="int8_channel", **options)
    assert weights.quant
    for module in weights.quant:
        assert torch.equal(weights.dequantize(module), expected.dequantize(module)), module


@pytest.mark.parametrize("scheme", ["fp8", "int4_group0", "int4_group-1", ""])
def test_an_unknown_scheme_lists_the_known_ones(scheme):
    with pytest.raises(wl.ConfigError, match="fp8_tensor, fp8_channel, fp8_block, int8_channel, int4_group"):
        wl.plan(checkpoint(tiny.llama_tensors(CONFIG), CONFIG), quantize=scheme)


def test_groups_that_do_not_divide_name_a_size_that_does():
    config = tiny.llama_config(hidden_size=192, intermediate_size=256, head_dim=32)
    with pytest.raises(wl.QuantError, match=r"q_proj\.weight has 192 columns.*int4_group64"):
        wl.plan(checkpoint(tiny.llama_tensors(config), config), quantize="int4_group")


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_value_that_is_not_finite_is_refused(scheme, value):
    tensors = tiny.llama_tensors(CONFIG)
    tensors[f"{DOWN}.weight"][5, 7] = value
    with pytest.raises(wl.ReadError, match=r"down_proj\.weight holds NaN or infinity"):
        wl.load(checkpoint(tensors, CONFIG), quantize=scheme)


def test_a_declared_weight_is_quantized_with_or_without_a_callable():
    tensors, options = {"a.weight": torch.randn(4, 8)}, wl.LoadConfig(quantize="fp8_channel")
    stored = [wl.CkptWeightInfo("a.weight")]
    plain = wl.AtomicWeight("b", stored).load(tensors, load_config=options)
    called = wl.AtomicWeight("b", stored, torch.cat).load(tensors, load_config=options)
    assert sorted(plain) == sorted(called) == ["b.weight", "b.weight_scale"]
    assert all(called[name].view(torch.uint8).equal(plain[name].view(torch.uint8)) for name in plain)
