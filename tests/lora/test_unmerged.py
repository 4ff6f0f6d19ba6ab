"""Factors that are handed over unmerged."""

import pytest
import torch

import weightlib as wl
from tests.lora.adapters import Q, in_memory, pair, product, save
from tests.support.tiny import assert_same, save_llama
from weightlib.splits import Fused, Heads

ATTENTION = "model.layers.0.self_attn"
V, OUT, QKV = (f"{ATTENTION}.{name}_proj" for name in ("v", "o", "qkv"))
FACTORS = pair(Q, (32, 32)) | pair(V, (16, 32), seed=1) | pair(OUT, (32, 32), seed=2)
LAST_OF_4 = {"tp_size": 4, "tp_rank": 3}


def a_and_b(module):
    return FACTORS[f"{module}.lora_A.weight"], FACTORS[f"{module}.lora_B.weight"]


def assert_factors(found, a, b, rows, scale=2):
    assert_same({"a": found.a, "b": found.b}, {"a": a, "b": b})
    assert (found.rows, found.scale) == (rows, scale)
    assert found.a.is_contiguous() and found.b.is_contiguous()


def test_b_follows_the_rows_and_a_the_columns(llama):
    adapters = {"whole": in_memory(FACTORS), "half": in_memory(pair(Q, (32, 32)), 0.5)}
    shares = wl.load_lora(llama.folder, adapters, layout="fused", **LAST_OF_4)
    assert {module: list(found) for module, found in shares["whole"].items()} == {QKV: ["q", "v"], OUT: [""]}
    (q_a, q_b), (v_a, v_b), (o_a, o_b) = map(a_and_b, (Q, V, OUT))
    assert_factors(shares["whole"][QKV]["q"], q_a, q_b[24:], slice(0, 8))
    assert_factors(shares["whole"][QKV]["v"], v_a, v_b[8:], slice(16, 24))
    assert_factors(shares["whole"][OUT][""], o_a[:, 24:], o_b, slice(0, 32))
    assert_factors(shares["half"][QKV]["q"], q_a, q_b[24:], slice(0, 8), scale=1)
    with pytest.raises(KeyError, match="no factors"):
        shares["half"][OUT]


def test_another_stage_gets_nothing(llama):
    assert not wl.load_lora(llama.folder, {"a": in_memory(FACTORS)}, pp_size=2, pp_rank=1)["a"]


def test_no_base_weight_is_read(tmp_path):
    save_llama(tmp_path)
    checkpoint = wl.open_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    share = wl.load_lora(checkpoint, {"a": in_memory(FACTORS)}, dtype="bfloat16")["a"]
    assert_factors(share[V][""], *(factor.bfloat16() for factor in a_and_b(V)), slice(0, 16))


def test_a_declaration_loads_adapters_by_name(llama, tmp_path):
    checkpoint = wl.open_checkpoint(llama.folder)
    checkpoint.add_adapter("first", save(tmp_path / "first", FACTORS))
    checkpoint.add_adapter("second", in_memory(pair(OUT, (32, 32))))
    infos = [wl.CkptWeightInfo(f"model.layers.{{i}}.self_attn.{name}_proj.weight") for name in "qkv"]
    kv = Heads(2, 8, replicate=True)
    weight = wl.AtomicWeight("qkv", infos, split=(Fused(q=Heads(4, 8), k=kv, v=kv), 32))
    config, (a, b) = wl.LoadConfig(**LAST_OF_4), a_and_b(V)
    for name in ("first", str(tmp_path / "first")):
        assert_factors(weight.load_lora(checkpoint, 0, "cpu", config, name)["qkv"]["v"], a, b[8:], slice(16, 24))
    assert not weight.load_lora(checkpoint, 1, "cpu", config, "first")
    assert not weight.load_lora(checkpoint, 0, "cpu", config, "second")
    with pytest.raises(wl.AdapterError, match=r"no adapter named 'frist'.*'first'"):
        weight.load_lora(checkpoint, 0, "cpu", config, "frist")
    assert list(wl.load_lora(checkpoint, ["second", "first"])) == ["second", "first"]


def test_a_declaration_without_a_split_names_segments_after_its_modules(llama):
    weight = wl.AtomicWeight("both", [wl.CkptWeightInfo(f"{module}.weight") for module in (Q, V)])
    found = weight.load_lora(llama.folder, None, "cpu", None, in_memory(FACTORS))["both"]
    assert_factors(found["v_proj"], *a_and_b(V), slice(32, 48))


def test_factors_cannot_follow_a_callable(llama):
    weight = wl.AtomicWeight("q", [wl.CkptWeightInfo(f"{Q}.weight")], lambda tensors: tensors[0].T)
    with pytest.raises(wl.AdapterError, match="process_fun"):
        weight.load_lora(llama.folder, None, "cpu", None, in_memory(FACTORS))


def test_biases_are_cut_like_the_modules_own(llama):
    biases = {f"{module}.lora_B.bias": torch.randn(len(product(FACTORS, module))) for module in (Q, V, OUT)}
    adapters = {"a": in_memory(FACTORS | biases, lora_bias=True)}
    share = wl.load_lora(llama.folder, adapters, layout="fused", **LAST_OF_4)["a"]
    assert torch.equal(share[QKV]["v"].bias, biases[f"{V}.lora_B.bias"][8:])
    assert torch.equal(share[OUT][""].bias, biases[f"{OUT}.lora_B.bias"])
    share = wl.load_lora(llama.folder, adapters, bias_on_rank0=True, **LAST_OF_4)["a"]
    assert share[Q][""].bias.all() and not share[OUT][""].bias.any()


def test_replaced_tensors_are_returned_as_a_merge_gives_them(llama):
    names = ["model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"]
    lora = in_memory(FACTORS | dict(zip(names, map(torch.randn, [(130, 32), (130, 32), (32,)]), strict=True)))
    options = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
    share, merged = wl.load_lora(llama.folder, {"a": lora}, **options)["a"], wl.load(llama.folder, lora=lora, **options)
    assert_same(share.replaced, {name: merged[name] for name in names})
    assert share.vocab == range(96, 130)


def test_what_equals_the_base_is_not_handed_back(tmp_path):
    stored, embedding = save_llama(tmp_path), "model.embed_tokens.weight"
    saved = {name: stored[name].clone() for name in (embedding, "lm_head.weight")}
    saved[embedding][-1, -1] += 1
    checkpoint, adapters = wl.open_checkpoint(tmp_path), {"a": in_memory(FACTORS | saved)}
    found = [list(wl.load_lora(checkpoint, adapters, tp_size=2, tp_rank=rank)["a"].replaced) for rank in (0, 1)]
    assert found == [[], [embedding]]
    (tmp_path / "model.safetensors").unlink()
    assert_same(wl.load_lora(checkpoint, adapters)["a"].replaced, saved)


def test_a_tied_pair_is_handed_back_together(tmp_path):
    embedding = save_llama(tmp_path, tie_word_embeddings=True)["model.embed_tokens.weight"]
    for change, count in [(0, 0), (1, 2)]:
        saved = {"model.embed_tokens.weight": embedding + change, "lm_head.weight": embedding}
        assert len(wl.load_lora(tmp_path, {"a": in_memory(FACTORS | saved)})["a"].replaced) == count


def test_a_replaced_segment_needs_the_checkpoint_layout(llama):
    adapters = {"a": in_memory({f"{V}.base_layer.bias": torch.ones(16)})}
    assert_same(wl.load_lora(llama.folder, adapters, **LAST_OF_4)["a"].replaced, {f"{V}.bias": torch.ones(8)})
    with pytest.raises(wl.AdapterError, match=r"only a part of .*qkv_proj\.bias.*layout='checkpoint'"):
        wl.load_lora(llama.folder, adapters, layout="fused")


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({f"{Q}.lora_magnitude_vector": torch.ones(32)}, {"use_dora": True}, "use_dora"),
        ({"model.embed_tokens.trainable_tokens_delta": torch.ones(1, 32)}, {}, "trainable_token_indices"),
        (pair("model.layers.7.mlp.up_proj", (48, 32)), {}, "has no target"),
    ],
)
def test_nothing_is_dropped(llama, tensors, config, message):
    with pytest.raises(wl.AdapterError, match=message):
        wl.load_lora(llama.folder, {"a": in_memory(pair(Q, (32, 32)) | tensors, **config)})
