"""Every sample equals its producer's values, at every cut that its sizes allow."""

import json
import pickle
import re
from dataclasses import replace
from functools import lru_cache

import pytest
import torch

import weightlib as wl
from tests.quant.samples import FULL, SMALL, parts_of, producer_values
from tests.support import tiny
from tests.support.samples import sample
from weightlib.tools import shard
from weightlib.weights.quant import restore_format

#: For packed data: the TP sizes out of 1, 2 and 4 that work in the checkpoint layout, and in the fused one.
LIMITS = {
    "fp8-block-autoround": ({1}, set()),  # K and V are half a block tall.
    "fp8-block-edge-autoround": ({1}, set()),
    "fp8-block-qwen3moe-autoround": ({1}, set()),
    "fp8-block-transformers": ({1, 2}, {1, 2}),
    "bnb-fp4": ({1, 2}, {1, 2}),  # One head is half a block.
    "bnb-fp4-dq": ({1, 2}, {1, 2}),
    "modelopt-mixed": ({1, 2}, {1, 2}),  # The FFN is two blocks wide.
    "bnb-nf4-dq-ragged": ({1}, {1}),  # Blocks span rows.
}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@pytest.fixture(scope="module", params=SMALL + FULL)
def name(request):
    return request.param


@lru_cache(maxsize=1)
def opened(name):
    """The sample without its later layers, which the producer's values do not cover; and those values."""
    config = json.loads((sample(name) / "config.json").read_text()) | {"num_hidden_layers": 1}
    whole = wl.open_checkpoint(sample(name), config=config)
    checkpoint = replace(whole, tensors={k: t for k, t in whole.tensors.items() if not re.search(r"layers\.[1-9]", k)})
    return checkpoint, producer_values(name, wl.load(checkpoint))


def expected_share(name, layout, tp_size=1, tp_rank=0, experts=None):
    """The producer's values, cut and fused with no help from weightlib."""
    checkpoint, values = opened(name)
    kv_heads, shares = checkpoint.config.num_key_value_heads, {}
    for module, whole in values.items():
        expert = re.search(r"experts\.(\d+)", module)
        if expert and experts is not None:
            if int(expert[1]) in experts:
                shares[module] = whole
        elif module.endswith(("k_proj", "v_proj")) and tp_size > kv_heads:
            shares[module] = whole.chunk(kv_heads)[tp_rank * kv_heads // tp_size]
        else:
            shares[module] = whole.chunk(tp_size, int(module.endswith(("o_proj", "down_proj"))))[tp_rank]
    if layout == "checkpoint":
        return shares
    for fused, parts in FUSED.items():
        for parent in [m.removesuffix(parts[0]) for m in shares if m.endswith(parts[0])]:
            shares[parent + fused] = torch.cat([shares.pop(parent + part) for part in parts])
    for kind in ("gate_up_proj", "down_proj"):
        if stack := [shares.pop(m) for m in sorted(shares) if ".experts." in m and m.endswith(kind)]:
            shares[f"model.layers.0.mlp.experts.{kind}"] = torch.stack(stack)
    return shares


def assert_equals_producer(name, found, expected):
    if name == "fp8-block-edge-autoround":  # Its producer rounds the scales to bfloat16 first.
        torch.testing.assert_close(found.to(expected.dtype), expected, rtol=2**-7, atol=0)
    else:
        assert torch.equal(found.to(expected.dtype), expected)


def test_an_uncut_load_returns_the_stored_bits(name):
    tiny.assert_same(wl.load(sample(name)), parts_of(name)[0])


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize("tp_size", [1, 2, 4])
def test_shares_equal_the_producers_values_or_are_refused(name, layout, tp_size):
    checkpoint, _ = opened(name)
    limits = LIMITS.get(name.removeprefix("quant/").removesuffix("-small"), ({1, 2, 4},) * 2)
    for tp_rank in range(tp_size):
        options = {"layout": layout, "tp_size": tp_size, "tp_rank": tp_rank}
        if checkpoint.config.num_attention_heads % tp_size:
            with pytest.raises(wl.SplitError, match="heads"):
                wl.plan(checkpoint, dequantize=True, **options)
            continue
        expected = expected_share(name, **options)
        plain = wl.load(checkpoint, dequantize=True, dtype="float32", **options)
        assert not plain.quant
        for module, values in expected.items():
            assert_equals_producer(name, plain[f"{module}.weight"], values)

        if tp_size not in limits[layout == "fused"]:
            with pytest.raises((wl.SplitError, wl.QuantError), match=r"model\.layers\.0\..*dequantize=True"):
                wl.plan(checkpoint, **options)
            continue
        packed = wl.load(checkpoint, **options)
        for module, values in expected.items():
            assert packed.quant[module].shape == values.shape
            assert_equals_producer(name, packed.dequantize(module), values)


@pytest.mark.parametrize("name", [n for n in SMALL + FULL if "moe" in n or "mixtral" in n])
@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize("dequantize", [False, True])
def test_experts_are_placed(name, layout, dequantize):
    options = {"layout": layout, "dequantize": dequantize, "dtype": "float32", "ep_size": 3}
    if name.removeprefix("quant/").startswith("fp8-block") and layout == "fused" and not dequantize:
        with pytest.raises(wl.QuantError, match="qkv_proj cannot be fused"):
            wl.plan(sample(name), **options)
        return
    for ep_rank, experts in enumerate([(0, 1), (2,), (3,)]):
        weights = wl.load(sample(name), ep_rank=ep_rank, **options)
        assert {int(e) for key in weights for e in re.findall(r"experts\.(\d+)", key)} <= set(experts)
        for module, values in expected_share(name, layout, experts=experts).items():
            assert_equals_producer(name, weights.dequantize(module), values)


@pytest.mark.parametrize("name", SMALL)
def test_small_tiles_change_nothing(name, small_tiles):
    options = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
    weights = wl.load(sample(name), dequantize=True, dtype="float32", **options)
    for module, values in expected_share(name, **options).items():
        assert_equals_producer(name, weights[f"{module}.weight"], values)


@pytest.mark.parametrize("name", [n for n in SMALL if not re.search("edge|ragged|block|moe|mixtral", n)])
def test_a_share_is_itself_a_valid_checkpoint(name):
    """So `weight_shape`, an in-order `g_idx` and bitsandbytes' state describe the share."""
    _, config = parts_of(name)
    share = wl.load(sample(name), tp_size=2, tp_rank=1)
    for key in ("intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"):
        config[key] //= 2
    smaller = wl.open_checkpoint(dict(share), config=config)
    if "descact" in name or "actorder" in name:  # These keep the scales of all groups.
        with pytest.raises(wl.CheckpointError, match=r"o_proj\.(scales|weight_scale) has shape"):
            wl.plan(smaller)
    else:
        tiny.assert_same(wl.load(smaller), share)


@pytest.mark.parametrize("name", [n for n in SMALL if re.search("quark|torchao|mixed|w4a[8f]|bnb-int8", n)])
def test_a_presharded_and_pickled_share_decodes_and_reloads(name, tmp_path):
    options = {"layout": "fused", "tp_size": 2}
    shard(sample(name), tmp_path / "cut", **options)
    weights = pickle.loads(pickle.dumps(wl.load(tmp_path / "cut", tp_rank=1, **options)))
    plan = pickle.loads(pickle.dumps(wl.plan(sample(name), tp_rank=1, dequantize=True, dtype="float32", **options)))
    plain = plan.run()
    for module, values in expected_share(name, tp_rank=1, **options).items():
        assert_equals_producer(name, weights.dequantize(module), values)
        assert_equals_producer(name, plain[f"{module}.weight"], values)
    weights.reload(sample(name)).reload(iter(parts_of(name)[0].items()))
    tiny.assert_same(weights, wl.load(sample(name), tp_rank=1, **options))


@pytest.mark.parametrize("name", ["ct-w4a16-asym", "gptq-int4-descact", "bnb-nf4-dq"])
def test_pipeline_stages_share_out_the_stored_bits(name):
    stages = [wl.load(sample(name), pp_size=2, pp_rank=rank) for rank in range(2)]
    assert not stages[0].keys() & stages[1].keys()
    tiny.assert_same({**stages[0], **stages[1]}, parts_of(name)[0])


@pytest.mark.parametrize("name", SMALL)
def test_a_model_of_no_known_family_is_dequantized(name):
    tensors, config = parts_of(name)
    unknown = wl.open_checkpoint(tensors, config=config | {"model_type": "new", "architectures": ["New"]})
    tiny.assert_same(wl.load(unknown), tensors)
    tiny.assert_same(wl.load(unknown, dequantize=True), wl.load(sample(name), dequantize=True))


@pytest.mark.parametrize("name", SMALL)
def test_a_format_is_rebuilt_from_json_and_decodes_on_another_device(name):
    weights = wl.load(sample(name))
    module, packed = next(iter(weights.quant.items()))
    restored = restore_format(packed.format, json.loads(json.dumps(dict(packed.params))))
    parts = {
        c.name: tensor.reshape(packed._cells[c.name] or (1, 1))
        for c in restored.components
        if c.derive is None and (tensor := weights[f"{module}.{c.name}"]) is not None
    }
    assert torch.equal(restored.decode(parts, packed.shape), weights.dequantize(module))
    elsewhere = restored.decode({key: tensor.to("meta") for key, tensor in parts.items()}, packed.shape)
    assert (elsewhere.device.type, elsewhere.shape, elsewhere.dtype) == ("meta", packed.shape, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL)
def test_dequantizing_on_a_gpu(name):
    weights = wl.load(sample(name), device="cuda:0")
    for module, values in opened(name)[1].items():
        assert_equals_producer(name, weights.dequantize(module).cpu(), values)


@pytest.mark.parametrize("name", SMALL)
def test_dequantizing_leaves_the_packed_tensors_alone(name):
    weights = wl.load(sample(name))
    for module in weights.quant:
        weights.dequantize(module).zero_()
    tiny.assert_same(weights, parts_of(name)[0])
