"""A forward pass over the shares gives transformers' logits, for every family and every kind of mesh."""

from itertools import combinations

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightlib as wl
from tests.support.forward import assert_forward_matches, forward_error
from tests.support.models import MODELS, save_tiny

SPARSE = [name for name, keys in MODELS.items() if any("experts" in key for key in keys)]
MESHES = {
    "whole": {},
    "tp2": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "pp2 tp2 whole vocabulary": {"pp_size": 2, "tp_size": 2, "split_vocab": False, "ffn_tp_size": 1},
    "2d": {"tp_size": 2, "hidden_tp_size": 2, "bias_on_rank0": True},
}
EXPERT_MESHES = {
    "ep4": {"tp_size": 4, "ep_size": 4},
    "ep3": {"ep_size": 3},
    "ep2 cut inside": {"tp_size": 4, "ep_size": 2, "moe_tp_size": 2, "bias_on_rank0": True},
}


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", MODELS)
def test_logits(saved, name, mesh):
    assert_forward_matches(*saved(name), **MESHES[mesh])


@pytest.mark.parametrize("mesh", EXPERT_MESHES)
@pytest.mark.parametrize("name", SPARSE)
def test_logits_with_expert_parallelism(saved, name, mesh):
    assert_forward_matches(*saved(name), **EXPERT_MESHES[mesh])


@pytest.mark.parametrize("name", MODELS)
def test_the_comparison_notices_any_two_segments_of_a_size_being_swapped(saved, name):
    model, folder = saved(name)
    weights = wl.load(folder, layout="fused", tp_size=4)
    swaps = list(_swaps(weights, model.config))
    assert swaps
    for swapped, first, second, size in swaps:

        def matrix(weights, module, swapped=swapped, first=first, second=second, size=size):
            values = weights.dequantize(module)
            if module == swapped:
                order = list(range(values.shape[-2]))
                order[first : first + size] = range(second, second + size)
                order[second : second + size] = range(first, first + size)
                values = values[..., order, :]
            return values

        assert forward_error(model, folder, tp_size=4, matrix=matrix) > 0.01, (swapped, first, second)


def _swaps(weights, config):
    """For one module of each fused kind: two starts of segments, and their size. A rank has one head."""
    modules = {name.split(".", 3)[-1]: name for name in weights if name.endswith(".weight")}
    for kind, name in modules.items():
        module, rows = name.removesuffix(".weight"), weights[name].shape[-2:][0]
        if kind.endswith(("gate_up_proj.weight", "in_proj_ba.weight")):
            yield module, 0, rows // 2, rows // 2
        elif kind.endswith("qkv_proj.weight"):
            width = weights[name.replace("qkv_proj", "o_proj")].shape[1]
            for first, second in combinations(range(0, rows, width), 2):
                yield module, first, second, width
        elif kind.endswith("kv_b_proj.weight"):
            yield module, 0, config.qk_nope_head_dim, config.v_head_dim
        elif kind.endswith("in_proj_qkvz.weight"):
            keys = config.linear_key_head_dim
            yield module, 0, keys, keys
            yield module, 2 * keys, rows // 2 + keys, rows // 2 - keys


@pytest.mark.parametrize("hidden_tp_size", [2, 4])
@pytest.mark.parametrize("tp_size", [1, 2, 4])
def test_bloom_on_a_2d_mesh(saved, tp_size, hidden_tp_size):
    model, folder = saved("bloom")
    assert_forward_matches(model, folder, tp_size=tp_size, hidden_tp_size=hidden_tp_size)
    weights = wl.load(folder, layout="fused", tp_size=tp_size, hidden_tp_size=hidden_tp_size)
    rows, columns = 32 // tp_size, 32 // hidden_tp_size
    assert weights["model.layers.0.self_attn.qkv_proj.weight"].shape == (3 * rows, columns)
    assert weights["model.layers.0.mlp.down_proj.weight"].shape == (columns, 4 * rows)
    assert weights["model.embed_tokens.weight"].shape == (128 // tp_size, columns)
    assert weights["model.norm.bias"].shape == (columns,)


@pytest.mark.parametrize(
    "options",
    [
        {"tp_size": 2, "ffn_tp_size": 4},
        {"tp_size": 4, "ffn_tp_size": 2, "bias_on_rank0": True},
        {"tp_size": 1, "moe_tp_size": 2, "ep_size": 2, "bias_on_rank0": True},
        {"tp_size": 2, "ffn_tp_size": 5, "moe_tp_size": 3, "pad": True},
        {"tp_size": 2, "dp_size": 3, "dp_rank": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2_moe", "gpt_oss"])
def test_cuts_of_their_own_for_the_ffn_and_the_experts(saved, name, options):
    assert_forward_matches(*saved(name), **options)


@pytest.mark.parametrize("stages", [{}, {"pp_boundaries": (1, 4)}, {"pp_boundaries": (3, 4)}], ids=str)
def test_uneven_stages(tmp_path, stages):
    model = save_tiny(tmp_path, "deepseek_v3", num_hidden_layers=5, first_k_dense_replace=2)
    assert_forward_matches(model, tmp_path, pp_size=3, tp_size=2, ep_size=2, **stages)


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss"])
def test_redundant_experts_placed_by_layer(saved, name):
    placement = {0: [[3, 1, 1], [2, 3, 0]]} | ({1: [[2], [0, 3, 1]]} if name == "gpt_oss" else {})
    assert_forward_matches(*saved(name), tp_size=4, ep_size=2, moe_tp_size=2, expert_placement=placement)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"tp_size": 3}),
        ("openai-community/gpt2", {"tp_size": 4, "pp_size": 2}),
    ],
)
def test_real_models(name, options):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode("The capital of France is Paris, and"))
    assert_forward_matches(model, name, tokens=tokens, **options)
