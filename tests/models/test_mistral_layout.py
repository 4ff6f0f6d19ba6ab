"""Mistral's own layout gives the same fused output as Hugging Face's. The names are those of vLLM's loaders."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.models.pieces import build
from tests.models.stored import assert_same_fused, read
from tests.models.test_meta_llama import WORDS
from tests.support.tiny import assert_same

NAMES = WORDS | {
    "block_sparse_moe": "feed_forward",
    "mlp.gate.": "gate.",
    "mlp.experts": "experts",
    "mlp.shared_experts": "shared_experts",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in ("q_a", "q_b", "kv_b")},
    **{f"self_attn.{part}_layernorm": f"attention.{part}_norm" for part in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": "attention.wkv_a_with_mqa",
}
VISION = {
    name: torch.randn(8, 8)
    for name in (
        "vision_encoder.transformer.layers.0.attention.wq.weight",
        "vision_language_adapter.w_in.weight",
        "patch_merger.merging_layer.weight",
    )
}


def save_mistral(folder, source, extra=None, **params):
    tensors, config = read(source)
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        experts = name.removesuffix("gate_up_proj")
        stacks = (*tensors.pop(name).chunk(2, 1), tensors.pop(f"{experts}down_proj"))
        for part, stack in zip(("w1", "w3", "w2"), stacks, strict=True):
            tensors |= {f"{experts}{n}.{part}.weight": matrix.clone() for n, matrix in enumerate(stack)}
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    stored = {re.sub("|".join(map(re.escape, NAMES)), lambda m: NAMES[m[0]], name): t for name, t in tensors.items()}
    for name, tensor in stored.items():
        if ".wq." in name or ".wk." in name:
            stored[name] = tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
    keys = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"}
    keys |= {"n_kv_heads": "num_key_value_heads", "hidden_dim": "intermediate_size", "vocab_size": "vocab_size"}
    folder.mkdir(exist_ok=True)
    save_file(stored | (extra or {}), folder / "consolidated.safetensors")
    params = {own: config[key] for own, key in keys.items()} | {"head_dim": width} | params
    (folder / "params.json").write_text(json.dumps(params))
    assert_same(wl.load(folder), stored | (extra or {}))
    return folder


def test_mixtral(saved, tmp_path):
    model, source = saved("mixtral")
    save_mistral(tmp_path, source, moe={"num_experts": model.config.num_local_experts, "num_experts_per_tok": 2})
    assert_same_fused(tmp_path, source)
    assert_same_fused(tmp_path, source, ep_size=2, ep_rank=1, pp_size=2, pp_rank=1)


@pytest.mark.parametrize(
    "params", [{"vision_encoder": {"hidden_size": 8}}, {"multimodal": {"vision_encoder_args": {"hidden_size": 8}}}]
)
def test_pixtral(saved, tmp_path, params):
    source = saved("mistral")[1]
    save_mistral(tmp_path, source, VISION, **params)
    assert_same_fused(tmp_path, source, vision=False)
    weights = wl.load(tmp_path, tp_size=2, layout="fused")
    assert_same({name: weights[name] for name in VISION}, VISION)


def save_latent_mistral(folder, extra=None, **params):
    """Returns the folders of Mistral's layout and of Hugging Face's."""
    model = build("mistral4", first_k_dense_replace=1)
    model.save_pretrained(source := folder / "source")
    config = model.config.to_dict()
    keys = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    moe = {"num_experts": config["n_routed_experts"], "expert_hidden_dim": config["moe_intermediate_size"]}
    moe |= {"num_shared_experts": 1, "first_k_dense_replace": 1, "route_every_n": 1, "num_experts_per_tok": 2}
    return save_mistral(folder / "own", source, extra, moe=moe, **{key: config[key] for key in keys}, **params), source


def test_latent_attention_with_shared_experts_and_vision(tmp_path):
    folder, source = save_latent_mistral(tmp_path, VISION, vision_encoder={"hidden_size": 8})
    assert_same_fused(folder, source, vision=False)
    assert_same_fused(folder, source, vision=False, ep_size=2, ep_rank=1)
