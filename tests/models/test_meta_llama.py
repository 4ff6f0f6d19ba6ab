"""Meta's layout gives the same fused output as Hugging Face's."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.models.stored import assert_same_fused, in_memory
from tests.support.tiny import assert_same, llama_config, llama_tensors

PARAMS = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 16, "ffn_dim_multiplier": 1.3}
CONFIG = llama_config(intermediate_size=112, vocab_size=68)
TENSORS = llama_tensors(CONFIG)
WORDS = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
}


def meta_tensors():
    tensors = {re.sub("|".join(WORDS), lambda m: WORDS[m[0]], name): t for name, t in TENSORS.items()}
    for name, tensor in tensors.items():
        if ".wq." in name or ".wk." in name:
            # Hugging Face rotates row j of a head with row j + 4, and Meta rotates adjacent rows.
            tensors[name] = tensor.view(-1, 8, 32)[:, [0, 4, 1, 5, 2, 6, 3, 7]].flatten(0, 1)
    return tensors


def save_meta(folder, files, llama2=False, **params):
    for n in range(files):
        pieces = {"rope.freqs": torch.ones(4)}
        for name, tensor in meta_tensors().items():
            by_columns = ".wo." in name or ".w2." in name or (llama2 and name.startswith("tok_"))
            pieces[name] = (tensor if tensor.ndim == 1 else tensor.chunk(files, int(by_columns))[n]).clone()
        torch.save(pieces, folder / f"consolidated.{n:02}.pth")
    (folder / "params.json").write_text(json.dumps(PARAMS | {"vocab_size": -1 if llama2 else 68} | params))
    return folder


@pytest.mark.parametrize("llama2", [False, True], ids=["llama 3", "llama 2"])
@pytest.mark.parametrize("files", [1, 2, 4])
def test_fused_output(tmp_path, files, llama2):
    save_meta(tmp_path, files, llama2)
    for size, rank in [(1, 0), (2, 0), (2, 1), (4, 2)]:
        assert_same_fused(tmp_path, in_memory(TENSORS, CONFIG), tp_size=size, tp_rank=rank)
    assert_same_fused(tmp_path, in_memory(TENSORS, CONFIG), pp_size=2, pp_rank=1, hidden_tp_size=2)


def test_the_checkpoint_layout_joins_the_pieces_and_leaves_the_rows_in_order(tmp_path):
    expected = meta_tensors()
    assert_same(wl.load(save_meta(tmp_path, 2)), expected)
    name = "layers.1.attention.wq.weight"
    assert torch.equal(wl.load(tmp_path, tp_size=4, tp_rank=1)[name], expected[name][8:16])


@pytest.mark.parametrize("llama2", [False, True])
@pytest.mark.parametrize("lost", [0, 3])
def test_a_lost_file(tmp_path, lost, llama2):
    (save_meta(tmp_path, 4, llama2) / f"consolidated.{lost:02}.pth").unlink()
    with pytest.raises(wl.CheckpointError):
        wl.plan(tmp_path, layout="fused")


def test_tied_embeddings_in_mistrals_own_layout(tmp_path):
    tensors = {name: t for name, t in meta_tensors().items() if name != "output.weight"}
    save_file(tensors, tmp_path / "consolidated.safetensors")
    params = {"hidden_dim": 112, "head_dim": 8, "vocab_size": 68, "moe": None, "kv_lora_rank": None}
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | params | {"tied_embeddings": True}))
    tied = {name: t for name, t in TENSORS.items() if name != "lm_head.weight"}
    assert_same_fused(tmp_path, in_memory(tied, CONFIG | {"tie_word_embeddings": True}))
    assert_same(wl.load(tmp_path), tensors)


def test_another_architecture_with_a_params_json_is_not_taken_for_llama(tmp_path):
    save_meta(tmp_path, 1, moe_args={"num_experts": 8})
    assert "rope.freqs" in wl.load(tmp_path)
    with pytest.raises(wl.DeclarationError, match="no known family"):
        wl.plan(tmp_path, tp_size=2)
