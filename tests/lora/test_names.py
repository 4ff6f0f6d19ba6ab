"""An adapter finds its targets under whatever names and layout it was trained with."""

import pytest
import torch

import weightlib as wl
from tests.lora.adapters import Q, assert_close, assert_factors_add_up, in_memory, pair, product, train
from tests.support.forward import assert_forward_matches
from tests.support.models import build, tiny_config
from tests.support.tiny import assert_same, llama_config, llama_tensors

EXPERTS = "model.layers.0.mlp.experts"
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    "key",
    [
        "base_model.model.model.{module}.{factor}.weight",
        "base_model.model.model.{module}.{factor}.default.weight",
        "model.{module}.{factor}.french.weight",
        "{module}.{factor}.weight",
        "base_model.model.{module}.{factor}.weight",
        "module._orig_mod.base_model.model.model.{module}._checkpoint_wrapped_module.{factor}.weight",
        "base_model.model.base_model.model.model.{module}.{factor}.weight",
        "base_model.model.model.language_model.{module}.{factor}.weight",
        "base_model.model.language_model.model.{module}.{factor}.weight",
    ],
)
def test_spellings_of_keys(llama, key):
    factors = pair(Q, (32, 32))
    module = Q.removeprefix("model.")
    renamed = {key.format(module=module, factor=name.split(".")[-2]): tensor for name, tensor in factors.items()}
    assert_same(wl.load(llama.folder, lora=in_memory(renamed)), wl.load(llama.folder, lora=in_memory(factors)))


def test_a_name_that_differs_only_in_its_root_is_not_guessed():
    base = {"model.m.weight": torch.zeros(2, 2), "m.weight": torch.zeros(2, 2)}
    factors = pair("m", (2, 2))
    assert_close(wl.load(base, lora=in_memory(factors)), base | {"m.weight": 2 * product(factors, "m")})
    with pytest.raises(wl.AdapterError, match="could belong to"):
        wl.plan(base, lora=in_memory(pair("transformer.m", (2, 2))))


def test_an_unknown_family_under_its_own_prefix():
    base = wl.open_checkpoint({"bert.pooler.weight": torch.zeros(3, 2)}, config={"model_type": "bert"})
    factors = pair("pooler", (3, 2))
    assert_close(wl.load(base, lora=in_memory(factors)), {"bert.pooler.weight": 2 * product(factors, "pooler")})


def test_a_vision_tower_that_transformers_renames():
    base = {"vision_tower.vision_model.encoder.fc1.weight": torch.zeros(3, 2)}
    factors = pair("model.vision_tower.encoder.fc1", (3, 2))
    (found,) = wl.load(base, lora=in_memory(factors)).values()
    torch.testing.assert_close(found, 2 * product(factors, "model.vision_tower.encoder.fc1"))


def test_a_multimodal_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    model = build({"model_type": "llava", "text_config": tiny_config("llama"), "vision_config": vision})
    model.save_pretrained(tmp_path / "model")
    targets = ["q_proj", "down_proj", "fc1", "linear_1", "lm_head"]
    train(model, tmp_path / "all", target_modules=targets).merge_and_unload().save_pretrained(tmp_path / "merged")
    options = {"tp_size": 2, "tp_rank": 1}
    assert_close(wl.load(tmp_path / "model", lora=tmp_path / "all", **options), wl.load(tmp_path / "merged", **options))

    factors = pair(Q, (64, 32))
    base, found = wl.load(tmp_path / "model"), wl.load(tmp_path / "model", lora=in_memory(factors))
    (changed,) = (name for name in base if not torch.equal(base[name], found[name]))
    assert "language_model" in changed
    torch.testing.assert_close(found[changed], base[changed] + 2 * product(factors, Q))


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_metas_layout_takes_an_adapter_trained_with_transformers(tmp_path, use_dora):
    config = llama_config()
    tensors = llama_tensors(config)
    renames = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "input_layernorm": "attention_norm"}
    renames |= {"post_attention_layernorm": "ffn_norm", "mlp": "feed_forward", "self_attn": "attention"}
    renames |= {f"{old}_proj": f"w{new}" for old, new in zip(("gate", "down", "up", *"qkvo"), "123qkvo", strict=True)}
    meta, factors = {}, {}
    for name, tensor in tensors.items():
        if "proj" in name:
            factors |= pair(name.removesuffix(".weight"), tensor.shape, seed=len(factors))
            if use_dora:
                factors[name.replace("weight", "lora_magnitude_vector")] = torch.linspace(1, 2, len(tensor))
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.view(-1, 2, 4, 32).transpose(1, 2).reshape(tensor.shape)
        for old, new in renames.items():
            name = name.replace(old, new)
        meta[name] = tensor
    meta = wl.open_checkpoint(meta, config=config | {"model_type": "meta_llama"})
    lora, options = in_memory(factors, use_dora=use_dora), {"tp_size": 2, "tp_rank": 1}
    expected = wl.load(wl.open_checkpoint(tensors, config=config), lora=lora, layout="fused", **options)
    assert_close(wl.load(meta, lora=lora, layout="fused", **options), expected)
    for layout in () if use_dora else ("checkpoint", "fused"):
        assert_factors_add_up(meta, lora, layout=layout, **options)


def stacked(model):
    """A model's tensors as transformers holds them, with its experts stacked."""
    return wl.open_checkpoint(model.state_dict(), config=model.config)


@pytest.mark.parametrize("parameters", [STACKS, STACKS[:1], STACKS[1:], STACKS[::-1]], ids=str)
def test_a_stacked_adapter_on_both_layouts_of_the_base(saved, tmp_path, parameters):
    model, folder = saved("qwen2_moe")
    merged = train(model, tmp_path, target_modules=[], target_parameters=parameters).merge_and_unload()
    for base in (folder, stacked(model)):
        assert_forward_matches(merged, base, lora=tmp_path, ep_size=2, expert_placement=[[3, 0, 1], [2, 3, 0]])
        assert_factors_add_up(base, tmp_path, ep_size=2, ep_rank=1, moe_tp_size=2, moe_tp_rank=1)


def test_an_adapter_that_peft_moved_from_modules_to_stacks(saved, tmp_path):
    model, folder = saved("mixtral")
    merged = train(model, tmp_path, target_modules=["w1", "w2", "w3", "gate", "q_proj"]).merge_and_unload()
    assert_forward_matches(merged, folder, lora=tmp_path, tp_size=2)


def test_saved_experts_on_both_layouts_of_the_base(saved, tmp_path):
    model, folder = saved("mixtral")
    merged = train(model, tmp_path, target_modules=["q_proj"], modules_to_save=["mlp"]).merge_and_unload()
    for base in (folder, stacked(model)):
        assert_forward_matches(merged, base, lora=tmp_path, tp_size=2, ep_size=2)


@pytest.mark.parametrize(
    ("mixture", "gate", "up", "down"),
    [("block_sparse_moe", "w1", "w3", "w2"), ("mlp", "gate_proj", "up_proj", "down_proj")],
)
def test_some_experts_with_their_own_ranks_and_scales(saved, mixture, gate, up, down):
    model, folder = saved("mixtral")
    expected, factors = {name: tensor.clone() for name, tensor in model.state_dict().items()}, {}
    places = {gate: ("gate_up_proj", slice(48)), up: ("gate_up_proj", slice(48, 96)), down: ("down_proj", slice(32))}
    for expert, name in [(0, gate), (1, gate), (2, gate), (5, gate), (2, up), (6, up), (1, down), (2, down), (4, down)]:
        module, (stack, rows) = f"model.layers.0.{mixture}.experts.{expert}.{name}", places[name]
        block, rank = expected[f"{EXPERTS}.{stack}"][expert, rows], 5 if expert == 2 else 2
        factors |= pair(module, block.shape, rank, seed=len(factors))
        block += 4 / rank * product(factors, module)
    lora = in_memory(factors, rank_pattern={r"experts\.2\..*": 5})
    merged = wl.open_checkpoint(expected, config=model.config)
    for base in (folder, stacked(model)):
        for rank in range(2):
            options = {"ep_size": 2, "ep_rank": rank, "moe_tp_size": 2, "moe_tp_rank": 1}
            found = wl.load(base, lora=lora, layout="fused", **options)
            assert_close(found, wl.load(merged, layout="fused", **options))
            for layout in ("checkpoint", "fused"):
                assert_factors_add_up(base, lora, layout=layout, **options)


def test_experts_of_several_dtypes_take_a_stacked_adapter(saved, tmp_path):
    model, folder = saved("qwen2_moe")
    train(model, tmp_path, target_modules=[], target_parameters=STACKS)
    tensors, name = dict(wl.load(folder)), f"{EXPERTS}.2.up_proj.weight"
    uneven = wl.open_checkpoint(tensors | {name: tensors[name].double()}, config=model.config)
    options = {"layout": "fused", "dtype": "float32", "ep_size": 2, "ep_rank": 1}
    assert_close(wl.load(uneven, lora=tmp_path, **options), wl.load(folder, lora=tmp_path, **options))
    assert_factors_add_up(uneven, tmp_path, **options)


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"], ids=["square", "oblong"])
def test_stacks_from_before_peft_oriented_them(saved, name):
    model, _ = saved("qwen2_moe")
    base = model.state_dict()[f"{EXPERTS}.{name}"]
    factors = pair(EXPERTS, base.shape[:0:-1], rank=8)
    a, b = factors.values()
    expected = base + 2 * torch.einsum("ore,eri->eio", b.view(-1, 2, 4), a.view(4, 2, -1))
    config = {"target_parameters": [f"mlp.experts.{name}"]}
    found = wl.load(stacked(model), lora=in_memory(factors, peft_version="0.18.1", **config))
    torch.testing.assert_close(found[f"{EXPERTS}.{name}"], expected)
    if name == "gate_up_proj":
        with pytest.raises(wl.AdapterError, match=r"both orientations.*peft_version"):
            wl.plan(stacked(model), lora=in_memory(factors, **config))
