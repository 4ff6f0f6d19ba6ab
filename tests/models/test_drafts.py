"""Speculative layers and EAGLE drafts are cut like the model's own layers, whose cut the logits have proved.

transformers has neither, so each is made from a model's last layer, under the names that vLLM's loaders read.
"""

import copy
import re

import pytest
import torch

import weightlib as wl
from tests.lora import adapters
from tests.models.pieces import build
from tests.models.stored import in_memory, read
from tests.support.tiny import assert_same, llama_config, llama_tensors

RANK = {"tp_size": 2, "tp_rank": 1}
H = 64


def under(prefix, tensors):
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def prefixed(prefix, tensors):
    return {prefix + name: t for name, t in tensors.items()}


def joins(e="enorm", h="hnorm", projection="eh_proj", norm="shared_head.norm"):
    return {e: ("enorm", [H]), h: ("hnorm", [H]), projection: ("eh_proj", [H, 2 * H]), norm: ("shared_head.norm", [H])}


FINAL = joins(norm="final_layernorm")
V4 = {
    **{name: (name, [H]) for name in ("enorm", "hnorm")},
    **{name: (name, [H, H]) for name in ("e_proj", "h_proj")},
    "norm": ("shared_head.norm", [H]),
    "hc_head_fn": ("hc_head.fn", [4, 4 * H]),
    "hc_head_base": ("hc_head.base", [4]),
    "hc_head_scale": ("hc_head.scale", [1]),
}
QWEN = joins("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
M3 = "language_model.model.mtp.layers.0."
#: By type: which layer the draft is like, where it is stored, where its own tensors are, and by name what they become.
MTP = {
    "deepseek_v32": (3, "model.layers.4.", "model.layers.4.", joins()),
    "qwen3_next": (3, "mtp.layers.0.", "mtp.", QWEN),
    "deepseek_v4": (3, "mtp.0.", "mtp.0.", V4),
    "glm4_moe_lite": (3, "model.layers.4.", "model.layers.4.", joins()),
    "glm_moe_dsa": (3, "model.layers.4.", "model.layers.4.", joins()),
    "hy_v3": (3, "model.layers.4.", "model.layers.4.", FINAL),
    "mimo_v2_flash": (1, "model.mtp.layers.0.", "model.mtp.layers.0.", FINAL),
    "step3p7": (1, "model.layers.4.", "model.layers.4.", joins(norm="transformer.shared_head.norm")),
    "minimax_m3_vl": (3, f"{M3}transformer_layer.", M3, FINAL),
    "hy_v4": (3, "model.layers.4.", "model.layers.4.", FINAL),
}
CHANGES = {
    "mimo_v2_flash": {"mlp_layer_types": ["dense", "dense", "sparse", "sparse"]},
    "step3p7": {"mlp_layer_types": ["dense", "dense", "sparse", "sparse"]},
    "hy_v4": {"indexer_types": ["full"] * 4},
    "deepseek_v4": {"layer_types": ["sliding_attention"] * 4, "mlp_layer_types": ["hash_moe"] + ["moe"] * 3},
    "glm_moe_dsa": {"indexer_types": ["full"] * 4},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"] * 2},
}


def saved_as_released(folder, name, **changes):
    build(name, **changes).save_pretrained(folder)
    return read(folder)


def stored_layer(tensors, index):
    return {
        found[1]: t
        for name, t in tensors.items()
        if (found := re.search(rf"^(?!.*vision).*layers\.{index}\.(.*)", name))
    }


def own_tensors(table):
    """As stored and as fused."""
    stored, fused = {}, {}
    for name, (declared, shape) in table.items():
        suffix = "" if name.startswith("hc_") else ".weight"
        stored[name + suffix] = fused[declared + suffix] = torch.randn(shape)
    return stored, fused


def assert_drafts(tensors, config, draft, expected, **options):
    """`draft` holds the further stored tensors, and `expected` gives their fused shares from the model's."""
    announcing = copy.deepcopy(config)
    announcing.get("text_config", announcing)["num_nextn_predict_layers"] = 1
    source = in_memory(tensors | draft, announcing)
    options |= RANK | {"layout": "fused"}
    model = wl.load(in_memory(tensors, config), **options)
    assert_same(wl.load(source, **options), model)
    weights = wl.load(source, draft=True, **options)
    assert_same(weights, dict(model) | expected(model))
    stages = [wl.plan(source, draft=True, pp_size=2, pp_rank=rank).names for rank in range(2)]
    assert not draft.keys() & set(stages[0])
    assert draft.keys() <= set(stages[1])
    assert_same(wl.load(source), tensors | draft)
    with pytest.raises(wl.CheckpointError, match="missing"):
        wl.plan(in_memory(tensors | dict(list(draft.items())[:-1]), source.config), draft=True, **options)
    return weights


@pytest.mark.parametrize("name", [n if i < 3 else pytest.param(n, marks=pytest.mark.slow) for i, n in enumerate(MTP)])
def test_a_speculative_layer(tmp_path, name):
    like, place, own_place, table = MTP[name]
    tensors, config = saved_as_released(tmp_path, name, **CHANGES.get(name, {}))
    stored, fused = own_tensors(table)
    layer = stored_layer(tensors, like)
    if name == "mimo_v2_flash":
        layer["pre_mlp_layernorm.weight"] = layer.pop("post_attention_layernorm.weight")
    # HY 4's has no hyper-connections.
    is_kept = re.compile("(?!.*(hc_|_hc))" if name == "hy_v4" else "").match
    draft = prefixed(place, {k: t for k, t in layer.items() if is_kept(k)}) | prefixed(own_place, stored)

    def expected(model):
        return prefixed("model.layers.4.", {k: t for k, t in stored_layer(model, like).items() if is_kept(k)} | fused)

    experts = assert_drafts(tensors, config, draft, expected, ep_size=2, ep_rank=1).share.experts
    assert experts.get(4) == experts.get(like)


def test_unmerged_factors_follow_the_placement_of_a_speculative_layers_experts(tmp_path):
    tensors, config = saved_as_released(tmp_path, "glm4_moe_lite")
    tensors |= prefixed("model.layers.4.", stored_layer(tensors, 3) | own_tensors(joins())[0])
    module = "model.layers.4.mlp.experts.0.down_proj"
    adapter = adapters.in_memory(adapters.pair(module, tensors[f"{module}.weight"].shape))
    experts = list(range(config["n_routed_experts"]))
    placement = {4: [experts[len(experts) // 2 :], experts[: len(experts) // 2]]}
    options = {"draft": True, "layout": "fused", "ep_size": 2, "ep_rank": 1, "expert_placement": placement}
    adapters.assert_factors_add_up(in_memory(tensors, config | {"num_nextn_predict_layers": 1}), adapter, **options)


def test_nemotrons_speculative_module_is_two_layers(tmp_path):
    tensors, config = saved_as_released(tmp_path, "nemotron_h", layers_block_type=["mamba", "mlp", "attention", "moe"])
    stored, fused = own_tensors(FINAL)
    draft = {f"mtp.layers.{n}.{k}": t for n in (0, 1) for k, t in stored_layer(tensors, 2 + n).items()}
    draft |= {f"mtp.layers.{int('final' in k)}.{k}": t for k, t in stored.items()}

    def expected(model):
        layers = {f"model.layers.{4 + n}.{k}": t for n in (0, 1) for k, t in stored_layer(model, 2 + n).items()}
        return layers | {f"model.layers.{4 + ('head' in k)}.{k}": t for k, t in fused.items()}

    assert_drafts(tensors, config, draft, expected)


def test_mimos_speculative_layer():
    config = llama_config(model_type="mimo", hidden_size=H, attention_bias=True)
    tensors = {name: t for name, t in llama_tensors(config).items() if "o_proj.bias" not in name}
    stored, fused = own_tensors(joins("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"))
    draft = prefixed("model.mtp_layers.0.", stored_layer(tensors, 1) | stored)
    assert_drafts(tensors, config, draft, lambda model: prefixed("model.layers.2.", stored_layer(model, 1) | fused))


@pytest.mark.parametrize("root", ["", "model."])
@pytest.mark.parametrize("name", ["llama", "qwen2", "deepseek_v3"])
def test_eagle_has_the_layers_of_the_family_that_its_config_names(saved, name, root):
    tensors, config = read(saved(name)[1])
    own = {"fc.weight": torch.randn(config["hidden_size"], 2 * config["hidden_size"])}

    def without_the_targets(tensors):
        return {k: t for k, t in under("model.", tensors).items() if not k.startswith(("norm.", "layers.0.input_"))}

    stored = prefixed(root, without_the_targets(tensors) | own)
    expected = prefixed("model.", without_the_targets(wl.load(saved(name)[1], layout="fused", **RANK)) | own)
    for stated in (
        config,
        config | {"architectures": ["LlamaForCausalLMEagle"]},
        {"model_type": "eagle", "model": config},
    ):
        assert_same(wl.load(in_memory(stored, stated), layout="fused", **RANK), expected)
        assert_same(wl.load(in_memory(stored, stated)), stored)


@pytest.mark.parametrize("layer", ["midlayer.", "layers.0.", "model.layers.0."])
@pytest.mark.parametrize("is_nested", [False, True])
def test_eagle_3(layer, is_nested):
    config = llama_config(num_hidden_layers=1, architectures=["LlamaForCausalLMEagle3"])
    block = stored_layer(llama_tensors(config), 0) | {"hidden_norm.weight": torch.randn(32)}
    q, k, v = (torch.randn(rows, 64) for rows in (32, 16, 16))
    block |= {"self_attn.q_proj.weight": q, "self_attn.k_proj.weight": k, "self_attn.v_proj.weight": v}
    maps = {"d2t": torch.arange(20), "t2d": torch.rand(66) > 0.5}
    stored = prefixed(layer, block) | maps | {"lm_head.weight": torch.randn(20, 32)}
    root = "model." if layer.startswith("model.") else ""
    stored |= prefixed(root, {"fc.weight": torch.randn(32, 96), "norm.weight": torch.randn(32)})
    if is_nested:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
    source = in_memory(stored, config | {"draft_vocab_size": 20})
    assert_same(wl.load(source), stored)
    assert torch.equal(wl.load(source, **RANK)["lm_head.weight"], stored["lm_head.weight"][10:])
    weights = wl.load(source, layout="fused", **RANK)
    assert torch.equal(weights["model.layers.0.self_attn.qkv_proj.weight"], torch.cat([q[16:], k[8:], v[8:]]))
    assert torch.equal(weights["model.layers.0.mlp.down_proj.weight"], block["mlp.down_proj.weight"][:, 24:])
    assert torch.equal(weights["model.fc.weight"], stored[f"{root}fc.weight"])
    assert_same({name: weights[name] for name in maps}, maps)
