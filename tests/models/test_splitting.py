"""Cuts that other loaders have got wrong, with the right answers written out."""

import pytest
import torch

import weightlib as wl
from tests.models.stored import in_memory, read
from tests.support.forward_mesh import Stage
from tests.support.models import save_tiny
from tests.support.tiny import assert_same, llama_config, llama_tensors, save
from weightlib.models import norm
from weightlib.splits import Heads

ATTENTION = "model.layers.0.self_attn"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
layouts = pytest.mark.parametrize("layout", ["checkpoint", "fused"])


def llama(**changes):
    config = llama_config(**changes)
    return llama_tensors(config), config


@layouts
@pytest.mark.parametrize("kind", ["weight", "bias"])
def test_more_ranks_than_kv_heads(layout, kind):
    tensors, config = llama(attention_bias=True)
    for rank, kv_head in enumerate([0, 0, 1, 1]):
        weights = wl.load(in_memory(tensors, config), tp_size=4, tp_rank=rank, layout=layout)
        assert (weights.share.heads, weights.share.kv_heads) == (range(rank, rank + 1), range(kv_head, kv_head + 1))
        names = [f"{ATTENTION}.{part}_proj.{kind}" for part in "qkv"]
        heads = (rank, kv_head, kv_head)
        expected = torch.cat([tensors[name].split(8)[head] for name, head in zip(names, heads, strict=True)])
        names = [f"{ATTENTION}.qkv_proj.{kind}"] if layout == "fused" else names
        assert torch.equal(torch.cat([weights[name] for name in names]), expected)


def test_a_full_width_k_norm_follows_the_kv_heads():
    declared = norm("k_norm", Heads(2, 3, replicate=True))
    for rank, start in enumerate([0, 0, 3, 3]):
        options = wl.LoadConfig(tp_size=4, tp_rank=rank)
        loaded = declared.load({"k_norm.weight": torch.arange(6.0)}, None, "cpu", options)
        assert loaded["k_norm.weight"].tolist() == [start, start + 1, start + 2]


@layouts
def test_heads_that_do_not_divide(layout):
    source = in_memory(*llama(num_attention_heads=9, num_key_value_heads=3))
    with pytest.raises(wl.SplitError, match=r"(?s)9 heads.*work for all of these weights: 1, 3$"):
        wl.plan(source, tp_size=2, layout=layout)


@layouts
def test_kv_heads_that_neither_divide_nor_are_divided(layout):
    source = in_memory(*llama(num_attention_heads=12, num_key_value_heads=3))
    with pytest.raises(wl.SplitError, match="KV heads cannot be cut 4 ways"):
        wl.plan(source, tp_size=4, layout=layout)


@layouts
def test_a_stored_fused_qkv(tmp_path, layout):
    save_tiny(tmp_path, "phi3", hidden_size=8)
    name = f"{ATTENTION}.qkv_proj.weight"
    whole = read(tmp_path)[0][name]
    for rank, rows in enumerate([[0, 1, 2, 3, 8, 9, 12, 13], [4, 5, 6, 7, 10, 11, 14, 15]]):
        assert torch.equal(wl.load(tmp_path, tp_size=2, tp_rank=rank, layout=layout)[name], whole[rows])


@layouts
@pytest.mark.parametrize("bias_on_rank0", [False, True])
def test_a_row_parallel_bias_counts_once(layout, bias_on_rank0):
    tensors, config = llama(hidden_size=2, attention_bias=True)
    module = f"{ATTENTION}.o_proj"
    tensors[f"{module}.weight"].zero_()
    tensors[f"{module}.bias"] = torch.tensor([1.0, 2.0])
    options = {"tp_size": 2, "layout": layout, "bias_on_rank0": bias_on_rank0}
    stage = Stage(lambda **own: wl.load(in_memory(tensors, config), **own), wl.Weights.dequantize, options)
    terms = [rank.to_hidden(module, torch.ones(16), n == 0) for n, rank in enumerate(stage.ranks)]
    assert sum(terms).tolist() == [1, 2]
    assert stage.ranks[1].tensor(f"{module}.bias").tolist() == ([0, 0] if bias_on_rank0 else [1, 2])


@pytest.mark.parametrize(
    ("layout", "tp_size", "rows", "ranges"),
    [
        ("fused", 2, 64, [(0, 64), (64, 66)]),
        ("fused", 4, 32, [(0, 32), (32, 64), (64, 66), (66, 66)]),
        ("checkpoint", 2, 33, [(0, 33), (33, 66)]),
        ("checkpoint", 4, 17, [(0, 17), (17, 34), (34, 51), (51, 66)]),
    ],
)
def test_a_padded_vocabulary(layout, tp_size, rows, ranges):
    tensors, config = llama()
    for rank, (start, stop) in enumerate(ranges):
        weights = wl.load(in_memory(tensors, config), tp_size=tp_size, tp_rank=rank, layout=layout)
        assert (weights.share.vocab.start, weights.share.vocab.stop) == (start, stop)
        for name in (EMBEDDING, HEAD):
            padding = torch.zeros(rows - (stop - start), 32)
            assert torch.equal(weights[name], torch.cat([tensors[name][start:stop], padding]))


@layouts
def test_a_vocabulary_left_whole(layout):
    tensors, config = llama()
    weights = wl.load(in_memory(tensors, config), tp_size=2, tp_rank=1, split_vocab=False, layout=layout)
    assert weights.share.vocab == range(66)
    assert all(torch.equal(weights[name][:66], tensors[name]) for name in (EMBEDDING, HEAD))


@layouts
@pytest.mark.parametrize("stored_as", [EMBEDDING, HEAD])
def test_each_end_of_a_pipeline_reads_the_tied_tensor(layout, stored_as):
    tensors, config = llama(tie_word_embeddings=True)
    tensors[stored_as] = tensors.pop(EMBEDDING)
    first, last = (wl.load(in_memory(tensors, config), pp_size=2, pp_rank=n, layout=layout) for n in (0, 1))
    assert HEAD not in first and EMBEDDING not in last
    assert torch.equal(first[EMBEDDING][:66], tensors[stored_as])
    assert torch.equal(last[HEAD][:66], tensors[stored_as])


@layouts
def test_a_tie_flag_with_a_different_head_stored(layout):
    tensors, config = llama()
    with pytest.warns(UserWarning, match="both are kept"):
        weights = wl.load(in_memory(tensors, config | {"tie_word_embeddings": True}), layout=layout)
    assert all(torch.equal(weights[name][:66], tensors[name]) for name in (EMBEDDING, HEAD))


@layouts
def test_no_tie_flag_and_no_head(layout):
    tensors, config = llama()
    del tensors[HEAD]
    with pytest.raises(wl.CheckpointError, match=r"lm_head\.weight is missing"):
        wl.plan(in_memory(tensors, config), layout=layout)


@layouts
@pytest.mark.parametrize(
    ("options", "stages"),
    [({}, [[0, 1], [2, 3], [4]]), ({"pp_boundaries": [1, 2]}, [[0], [1], [2, 3, 4]])],
)
def test_stages_share_out_every_tensor_once(layout, options, stages):
    source = in_memory(*llama(num_hidden_layers=5))
    loads = [wl.load(source, pp_size=3, pp_rank=rank, layout=layout, **options) for rank in range(3)]
    assert [list(weights.share.layers) for weights in loads] == stages
    whole = wl.load(source, layout=layout)
    assert sum(map(len, loads)) == len(whole)
    assert_same({name: tensor for weights in loads for name, tensor in weights.items()}, whole)


@pytest.mark.parametrize("options", [{"pp_size": 3}, {"pp_size": 2, "pp_boundaries": [2]}])
def test_an_empty_stage(options):
    with pytest.raises(wl.SplitError, match="2 layers"):
        wl.plan(in_memory(*llama()), **options)


def test_replicas_are_equal():
    source = in_memory(*llama())
    assert_same(wl.load(source, tp_size=2, dp_size=4, dp_rank=3), wl.load(source, tp_size=2))


@layouts
@pytest.mark.parametrize("files", [1, 4])
def test_files_already_cut_for_other_ranks(tmp_path, layout, files):
    tensors, config = llama(num_key_value_heads=4, vocab_size=64)
    for rank in range(files):
        save(tmp_path, dict(wl.load(in_memory(tensors, config), tp_size=4, tp_rank=rank)), config)
        (tmp_path / "model.safetensors").rename(tmp_path / f"model-rank-{rank}-part-0.safetensors")
    with pytest.raises(wl.CheckpointError, match=r"already sharded|duplicate"):
        wl.plan(tmp_path, tp_size=2, layout=layout)
