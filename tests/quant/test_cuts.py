"""Cutting, fusing and padding packed data."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import weightlib as wl
from tests.quant.reference import (
    FP8,
    SCHEMES,
    assert_same_values,
    checkpoint,
    compress,
    compress_all,
    compressed_llama,
    config_of,
)
from tests.quant.samples import parts_of
from tests.support import tiny
from tests.support.forward import assert_forward_matches
from tests.support.models import save_tiny, tiny_config
from tests.support.samples import sample
from weightlib.splits import Even

INT4 = SCHEMES["int4_group32"]
ASYMMETRIC = {"num_bits": 4, "strategy": "group", "group_size": 8, "symmetric": False}
QKV, GATE_UP = "model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp.gate_up_proj"


def float_model(source, folder):
    """transformers' model of the same values."""
    config = {k: v for k, v in source.config.raw.items() if k != "quantization_config"}
    tensors = dict(wl.load(source, dequantize=True, dtype="float32"))
    return AutoModelForCausalLM.from_pretrained(
        tiny.save(folder, tensors, config), dtype=torch.float32, attn_implementation="eager"
    )


@settings(max_examples=80, deadline=None)
@given(
    bits=st.integers(2, 8),
    symmetric=st.booleans(),
    group=st.sampled_from([None, 4, 12, 32]),
    rows=st.sampled_from([6, 24, 64, 96]),
    columns=st.sampled_from([96, 192]),
    tp_size=st.sampled_from([1, 2, 3]),
    axis=st.sampled_from([0, 1]),
)
def test_any_integer_layout_cuts_exactly_or_is_refused(bits, symmetric, group, rows, columns, tp_size, axis):
    args = {"num_bits": bits, "symmetric": symmetric, "strategy": "group" if group else "channel", "group_size": group}
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    parts, values = compress(weight, args, "pack-quantized")
    tensors = {f"a.{name}": tensor for name, tensor in parts.items()}
    split = [Even(size) if n == axis else size for n, size in enumerate(weight.shape)]
    if weight.shape[axis] % tp_size:
        return
    declared = wl.AtomicWeight("a.weight", [wl.CkptWeightInfo("a.weight")], split=split)
    module = wl.WeightModule.create(declared, wl.QuantConfig(config_of((["Linear"], args))))
    options = wl.LoadConfig(tp_size=tp_size, tp_rank=tp_size - 1)
    expected = values.chunk(tp_size, axis)[-1]
    assert torch.equal(
        module.load(tensors, load_config=options.replace(dequantize=True, dtype="float32"))["a.weight"], expected
    )

    size = expected.shape[axis]
    splits_a_word = size * bits % 32 and (axis == 1 or not symmetric)
    if tp_size > 1 and (splits_a_word or (axis == 1 and size % (group or 1))):
        with pytest.raises(wl.SplitError, match="dequantize=True"):
            module.load(tensors, load_config=options)
        return
    share = module.load(tensors, load_config=options)
    assert torch.equal(share["a.weight_packed"], parts["weight_packed"].chunk(tp_size, axis)[-1])
    assert share["a.weight_shape"].tolist() == list(expected.shape)


@pytest.mark.parametrize(
    ("args", "sizes"),
    [
        (INT4, {"intermediate_size": 96, "head_dim": 16}),
        (INT4 | {"symmetric": False}, {"intermediate_size": 96, "head_dim": 16}),
        (SCHEMES["fp8_block"], {"intermediate_size": 384, "head_dim": 128}),
        (SCHEMES["fp8_block"], {"intermediate_size": 320, "head_dim": 128}),
    ],
)
def test_a_width_of_no_whole_groups_needs_pad(args, sizes, tmp_path):
    packed, _ = compressed_llama(args, mlp_bias=True, **sizes)
    with pytest.raises(wl.SplitError, match=r"layers\.0\.mlp\.\w+: FFN width.*Sizes that suit it: 1.*pad=True"):
        wl.plan(packed, tp_size=2)
    assert_forward_matches(float_model(packed, tmp_path), packed, tp_size=2, pad=True)


def test_pad_lets_partial_blocks_fuse_on_one_rank(tmp_path):
    packed, _ = compressed_llama(SCHEMES["fp8_block"], intermediate_size=320, head_dim=64)
    with pytest.raises(wl.QuantError, match=r"gate_up_proj cannot be fused.*dequantize=True"):
        wl.plan(packed, layout="fused")
    assert wl.load(packed, layout="fused", pad=True).quant[GATE_UP].segments == {"gate": 384, "up": 384}
    assert_forward_matches(float_model(packed, tmp_path), packed, pad=True)


@pytest.mark.parametrize(
    "name",
    [
        "awq-gemm-int4-small",
        "bnb-nf4-dq-small",
        "ct-fp8-static-mixtral-small",
        "ct-mxfp4-small",
        "ct-nvfp4-small",
        "ct-w4a16-actorder-small",
        "gptq-int3",
        "gptq-int4-descact-small",
        "gptq-int4-qwen3moe-small",
        "gptq-int8-rows",
        "modelopt-nvfp4",
    ],
)
def test_padding_leaves_the_logits_unchanged(name, tmp_path):
    tensors, config = parts_of(f"quant/{name}")
    if "mixtral" in name:  # transformers does not read llmcompressor's names for these experts.
        for old, new in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
            tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    source = wl.open_checkpoint(tensors, config=config)
    options = {"tp_size": 2, "ffn_tp_size": 7, "moe_tp_size": 7, "pad": True, "dtype": "float32"}
    assert_forward_matches(float_model(source, tmp_path), source, **options)


def test_padding_that_would_not_be_zero_is_refused():
    packed, _ = compressed_llama({"num_bits": 4, "strategy": "tensor"})
    with pytest.raises(wl.QuantError, match="cannot be padded"):
        wl.plan(packed, ffn_tp_size=5, pad=True)


def test_dequantizing_cuts_through_groups(small_tiles):
    packed, plain = compressed_llama(INT4 | {"symmetric": False}, intermediate_size=96, hidden_size=160)
    options = {"tp_size": 4, "tp_rank": 1, "ffn_tp_size": 7, "ffn_tp_rank": 6, "hidden_tp_size": 2, "pad": True}
    tiny.assert_same(wl.load(packed, dequantize=True, dtype="float32", **options), wl.load(plain, **options))


def test_each_segment_keeps_its_own_scale():
    packed, plain = compressed_llama(SCHEMES["fp8_tensor"])
    weights = assert_same_values(packed, plain, layout="fused", tp_size=2, tp_rank=1)
    stored = wl.load(packed)
    scales = torch.cat([stored[f"model.layers.0.mlp.{part}_proj.weight_scale"] for part in ("gate", "up")])
    assert scales[0] != scales[1]
    assert torch.equal(weights[f"{GATE_UP}.weight_scale"], scales)


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize("args", [SCHEMES["fp8_tensor"], SCHEMES["int8_channel"], ASYMMETRIC])
@pytest.mark.parametrize("family", ["phi3", "falcon_grouped", "bloom", "qwen2_moe", "qwen3_5_text"])
def test_weights_that_are_stored_fused_or_interleaved(family, args, layout, tmp_path):
    save_tiny(tmp_path, family)
    floats = wl.open_checkpoint(tmp_path)
    config, linears = floats.config.raw, wl.load(floats, quantize="int8_channel").quant
    wide = {module for module, packed in linears.items() if packed.shape[0] % 16 == packed.shape[1] % 16 == 0}
    wide -= {module for module in wide if "shared" in module or "linear_attn" in module}
    stored, values = compress_all(dict(wl.load(floats)), lambda module: module in wide and args)
    packed = checkpoint(stored, config, config_of((["Linear"], args)))
    weights = assert_same_values(packed, checkpoint(values, config), layout=layout, tp_size=2, tp_rank=1)
    if (family, layout, args["strategy"]) == ("phi3", "fused", "tensor"):
        assert torch.equal(weights[f"{QKV}.weight_scale"], stored[f"{QKV}.weight_scale"].expand(3))


def test_parts_with_different_act_orders_do_not_fuse():
    tensors, config = parts_of("quant/gptq-int4-descact-small")
    name = "model.layers.0.mlp.up_proj.g_idx"
    source = wl.open_checkpoint(tensors | {name: tensors[name].flip(0)}, config=config)
    with pytest.raises(wl.WeightlibError, match=r"gate_up_proj cannot be fused.*g_idx.*dequantize=True"):
        wl.load(source, layout="fused")


def unquantized(name, prefix):
    """A sample whose modules under `prefix` are plain, and the sample as it was."""
    tensors, config = parts_of(name)
    floats = wl.load(sample(name), dequantize=True, dtype="float32")
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}
    tensors |= {key: tensor for key, tensor in floats.items() if key.startswith(prefix)}
    return wl.open_checkpoint(tensors, config=config), checkpoint(dict(floats), config | {"quantization_config": None})


def test_an_unquantized_module_is_told_by_its_tensors():
    weights = assert_same_values(*unquantized("quant/awq-gemm-int4-small", "model.layers.0.mlp."), layout="fused")
    assert sorted(weights.quant) == ["model.layers.0.self_attn.o_proj", QKV]


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("quant/awq-gemm-int4-small", "model.layers.0.self_attn.k_proj"),
        ("quant/gptq-int4-qwen3moe-small", "model.layers.0.mlp.experts.0."),
        ("quant/gptq-int4-qwen3moe-small", "model.layers.0.mlp.experts.2."),
        ("quant/ct-fp8-static-mixtral-small", "model.layers.0.block_sparse_moe.experts.0."),
        ("quant/ct-fp8-static-mixtral-small", "model.layers.0.block_sparse_moe.experts.3."),
    ],
)
def test_plain_and_packed_parts_fuse_only_when_dequantized(name, prefix):
    mixed, plain = unquantized(name, prefix)
    assert_same_values(mixed, plain, tp_size=2, tp_rank=1)
    with pytest.raises(wl.QuantError, match=r"not quantized.*dequantize=True"):
        wl.plan(mixed, layout="fused")
    options = {"layout": "fused", "dtype": "float32"}
    tiny.assert_same(wl.load(mixed, dequantize=True, **options), wl.load(plain, **options))


@pytest.mark.parametrize("name", ["quant/gptq-int4-qwen3moe-small", "quant/ct-fp8-static-mixtral-small"])
def test_redundant_experts_with_a_cut_inside_them(name):
    packed, plain = unquantized(name, "lm_head")
    options = {
        "ep_size": 2,
        "ep_rank": 1,
        "expert_placement": [[0, 1], [2, 3, 0, 2]],
        "moe_tp_size": 2,
        "moe_tp_rank": 1,
    }
    assert_same_values(packed, plain, layout="fused", **options)


@pytest.mark.parametrize("args", [FP8 | {"strategy": "block", "block_structure": [8, 8]}, SCHEMES["fp8_tensor"]])
def test_experts_stacked_on_disk_equal_experts_stored_one_by_one(args, tmp_path):
    save_tiny(tmp_path, "qwen3_moe")
    config, prefix = tiny_config("qwen3_moe"), "model.layers.1.mlp.experts"
    floats = dict(wl.load(tmp_path))
    stacks = wl.load(tmp_path, layout="fused")
    stored = {key: tensor for key, tensor in floats.items() if not key.startswith(prefix)}
    values = dict(stored)
    for name in (f"{prefix}.gate_up_proj", f"{prefix}.down_proj"):
        experts = [compress(matrix, args) for matrix in stacks[f"{name}.weight"]]
        stored[name] = torch.stack([parts["weight"] for parts, _ in experts])
        stored[f"{name}_scale_inv"] = torch.stack([parts["weight_scale"] for parts, _ in experts])
        values[name] = torch.stack([matrix for _, matrix in experts])
    packed = checkpoint(stored, config, {"quant_method": "fp8", "weight_block_size": args.get("block_structure")})
    tiny.assert_same(wl.load(packed), stored)
    for layout in ("checkpoint", "fused"):
        options = {"layout": layout, "ep_size": 2, "ep_rank": 1, "moe_tp_size": 2, "moe_tp_rank": 1}
        assert_same_values(packed, checkpoint(values, config), **options)


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_embedding_and_head(layout, tied):
    config = tiny.llama_config(vocab_size=67, tie_word_embeddings=tied)
    stored, values = compress_all(tiny.llama_tensors(config), lambda module: "layers" not in module and ASYMMETRIC)
    packed = checkpoint(stored, config, config_of((["Embedding", "lm_head"], ASYMMETRIC)))
    tiny.assert_same(wl.load(packed), stored)
    whole = wl.load(checkpoint(values, config)).dequantize("model.embed_tokens" if tied else "lm_head")
    for tp_rank in range(2):
        weights = wl.load(packed, layout=layout, tp_size=2, tp_rank=tp_rank, pp_size=2, pp_rank=1)
        head, vocab = weights.dequantize("lm_head"), weights.share.vocab
        assert torch.equal(head[: len(vocab)], whole[vocab.start : vocab.stop])
        assert not head[len(vocab) :].any()
