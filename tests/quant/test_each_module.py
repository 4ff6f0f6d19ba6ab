"""A module is judged by its own cut and its own tensors, not by the whole load's options or settings."""

import json

import pytest
import torch

import weightlib as wl
from tests.quant.reference import checkpoint, compress, compressed_llama, config_of
from tests.quant.samples import parts_of
from tests.quant.test_formats import random_bytes
from tests.quant.test_refusals import AWQ, BLOCKS, BNB, CT, GPTQ, QUARK, changed
from tests.support import tiny
from tests.support.samples import sample

TOWER = "vision_tower.blocks.0.fc2"


def with_tower(tensors, config, tower):
    wrapper = config | {"model_type": "llava", "architectures": None, "text_config": config, "vision_config": {}}
    tower = {f"{TOWER}.{name}": tensor for name, tensor in tower.items()}
    return checkpoint(tensors | tower, wrapper), tower


def bnb_tower(rows, columns):
    """Its tensors, and its values."""
    table, count = torch.linspace(-1, 1, 16), rows * columns
    codes, absmax = random_bytes(((count + 1) // 2, 1)), random_bytes((-(-count // 64),)) / 256
    state = json.dumps({"quant_type": "fp4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, columns]})
    tensors = {
        "weight": codes,
        "weight.absmax": absmax,
        "weight.quant_map": table,
        "weight.quant_state.bitsandbytes__fp4": torch.tensor(list(state.encode()), dtype=torch.uint8),
    }
    values = table[torch.cat([codes >> 4, codes & 15], 1).long()].view(-1)[:count]
    return tensors, (values * absmax.repeat_interleave(64)[:count]).view(rows, columns)


@pytest.mark.parametrize("columns", [108, 107, 128])
@pytest.mark.parametrize("options", [{"layout": "fused"}, {"tp_size": 2}, {"tp_size": 2, "pad": True}])
def test_a_bitsandbytes_tower_loads_as_stored_on_any_mesh(columns, options, small_tiles):
    tensors, values = bnb_tower(63, columns)
    source, tower = with_tower(*parts_of(BNB), tensors)
    weights = wl.load(source, **options)
    tiny.assert_same({name: weights[name] for name in tower}, tower)
    assert torch.equal(weights.dequantize(TOWER), values)
    assert torch.equal(wl.load(source, dequantize=True, dtype="float32", **options)[f"{TOWER}.weight"], values)
    assert not tower.keys() & wl.load(source, vision=False, **options).keys()


def test_a_tower_that_is_left_out_is_not_looked_at():
    source, _ = with_tower(*parts_of(CT), {"bitmask": torch.zeros(8, 1, dtype=torch.uint8)})
    with pytest.raises(wl.QuantError, match="sparse storage"):
        wl.plan(source)
    for left_out in ({"vision": False}, {"ignore": ["vision_tower"]}):
        tiny.assert_same(wl.load(source, **left_out), wl.load(sample(CT)))


def test_a_tower_keeps_its_double_quantization():
    tensors, config = parts_of(BNB)
    down = "model.layers.0.mlp.down_proj."
    source, tower = with_tower(tensors, config, {k.removeprefix(down): t for k, t in tensors.items() if down in k})
    weights = wl.load(source, tp_size=2, layout="fused")
    tiny.assert_same({name: weights[name] for name in tower}, tower)


def test_a_declared_module_whose_blocks_span_rows_is_refused_only_if_it_is_cut():
    name = "quant/bnb-nf4-dq-ragged"
    down = "model.layers.0.mlp.down_proj"
    whole = wl.load(sample(name)).dequantize(down)
    for options in ({"layout": "fused"}, {"tp_size": 2, "ffn_tp_size": 1}):
        assert torch.equal(wl.load(sample(name), **options).dequantize(down), whole)
    with pytest.raises(wl.QuantError, match=r"down_proj\.weight cannot be cut"):
        wl.plan(sample(name), tp_size=2)


def test_pad_refuses_only_what_it_would_pad():
    args = {"num_bits": 4, "strategy": "tensor"}
    config = tiny.llama_config(num_hidden_layers=1, quantization_config=config_of((["Linear"], args)))
    tensors = tiny.llama_tensors(config)
    parts, values = compress(tensors.pop("model.layers.0.self_attn.o_proj.weight"), args)
    tensors |= {f"model.layers.0.self_attn.o_proj.{name}": tensor for name, tensor in parts.items()}
    assert torch.equal(
        wl.load(checkpoint(tensors, config), pad=True).dequantize("model.layers.0.self_attn.o_proj"), values
    )
    with pytest.raises(wl.QuantError, match=r"gate_proj\.weight cannot be padded"):
        wl.plan(compressed_llama(args)[0], pad=True)


def with_entry(name, key, entry):
    return {key: (parts_of(name)[1]["quantization_config"].get(key) or {}) | entry}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (BNB, {"load_in_8bit": True, "bnb_4bit_quant_storage": "bfloat16"}),
        ("quant/bnb-int8", {"bnb_4bit_quant_type": "af4", "bnb_4bit_quant_storage": "float32"}),
        (BLOCKS, {"expert_dtype": "fp4"}),
        (AWQ, {"dynamic": {"+:visual.*": {"group_size": 64}}}),
        (GPTQ, {"dynamic": {"+:visual.*": {"bits": 5}}}),
        (CT, {"sparsity_config": {"format": "sparse-24-bitmask", "targets": ["re:mtp.*"]}}),
        (CT, with_entry(CT, "config_groups", {"b": {"targets": ["re:mtp.*"], "weights": {"type": "codebook"}}})),
        ("quant/modelopt-mixed", with_entry("quant/modelopt-mixed", "quantized_layers", {"mtp": {"quant_algo": "X"}})),
        (QUARK, {"algo_config": {"name": "smooth", "alpha": 1}}),
        (QUARK, with_entry(QUARK, "layer_quant_config", {"mtp.*": {"weight": {"dtype": "mx9"}}})),
    ],
)
def test_settings_that_no_stored_tensor_uses_change_nothing(name, settings):
    tiny.assert_same(wl.load(changed(name, **settings), dequantize=True), wl.load(sample(name), dequantize=True))


@pytest.mark.parametrize(
    "quant",
    [
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "marlin"},
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv"},
        {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
        {"quant_method": "fp8", "weight_block_size": [128]},
    ],
)
def test_settings_left_on_a_float_model_matter_only_if_it_is_not_one(quant):
    config = tiny.llama_config(num_hidden_layers=1)
    tensors = tiny.llama_tensors(config)
    expected = wl.load(checkpoint(tensors, config), tp_size=2)
    tiny.assert_same(wl.load(checkpoint(tensors, config, quant), tp_size=2), expected)
    with pytest.raises(wl.QuantError, match="rotation"):
        wl.plan(checkpoint(tensors, config, {"quant_method": "gptq", "bits": 4, "group_size": 128, "rotation": "h"}))
    tensors["model.layers.0.mlp.down_proj.B"] = tensors.pop("model.layers.0.mlp.down_proj.weight").int()
    for model in (config, {"model_type": "new"}):
        with pytest.raises(wl.QuantError, match=f"the {quant['quant_method']} quantization_config"):
            wl.plan(checkpoint(tensors, model, quant), dequantize=True)
