"""Expert placement, and the ways in which experts are stored."""

import re

import pytest
import torch

import weightlib as wl
from tests.models.stored import assert_same_fused, in_memory, read
from tests.support.samples import sample

STORED = "model.layers.0.block_sparse_moe.experts"
FUSED = "model.layers.0.mlp.experts"


def assert_holds(weights, tensors, ids):
    assert weights.share.experts[0] == tuple(ids)
    if weights.config.layout == "fused":
        gate_up = [torch.cat([tensors[f"{STORED}.{e}.{w}.weight"] for w in ("w1", "w3")]) for e in ids]
        assert torch.equal(weights[f"{FUSED}.gate_up_proj.weight"], torch.stack(gate_up))
        down = [tensors[f"{STORED}.{e}.w2.weight"] for e in ids]
        assert torch.equal(weights[f"{FUSED}.down_proj.weight"], torch.stack(down))
    else:
        names = {f"{STORED}.{e}.{w}.weight" for e in ids for w in ("w1", "w2", "w3")}
        assert {name for name in weights if name.startswith(STORED)} == names
        assert all(torch.equal(weights[name], tensors[name]) for name in names)


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize("placement", [None, [[0, 1, 3], [2, 3, 0], [6, 5, 4], [6]]])
def test_each_rank_holds_and_reads_only_its_own_experts(saved, layout, placement):
    folder = saved("mixtral")[1]
    tensors = read(folder)[0]
    common = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." not in name)
    each = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts.0." in name)
    for rank, ids in enumerate(placement or [[0, 1], [2, 3], [4, 5], [6]]):
        weights = wl.load(folder, ep_size=4, ep_rank=rank, expert_placement=placement, layout=layout)
        assert_holds(weights, tensors, ids)
        assert weights.stats.bytes_read == common + len(ids) * each


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mixtral", {"ep_size": 8}, "leaves a rank empty"),
        ("mixtral", {"ep_size": 2, "expert_placement": [[0, 1, 2], [3, 4, 5]]}, r"\[6\] on no rank"),
        ("mixtral", {"ep_size": 2, "expert_placement": {1: [[0, 1, 2], [3, 4, 5]]}}, r"\[6\] on no rank"),
        ("mixtral", {"expert_placement": [list(range(8))]}, "ids run from 0 to 6"),
        ("mixtral", {"ep_size": 2, "expert_placement": [list(range(7))]}, "each of the ep_size=2 ranks"),
        ("mixtral", {"moe_tp_size": 5}, "expert width cannot be cut 5 ways"),
        ("deepseek_v3", {"expert_placement": {0: [list(range(8))]}}, "have no experts"),
        ("llama", {"expert_placement": [[0]]}, "has no experts"),
    ],
)
def test_impossible_placements_are_refused_on_every_stage(saved, name, options, message):
    for pp_rank in (0, 1):
        with pytest.raises(wl.SplitError, match=message):
            wl.plan(saved(name)[1], pp_size=2, pp_rank=pp_rank, **options)


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v3", "qwen3_5_moe_text"])
def test_stacked_experts_equal_those_stored_one_by_one(saved, name):
    model, folder = saved(name)
    tensors, config = read(folder)
    stacked = model.state_dict()
    assert any(".experts.0." in key for key in tensors)
    assert any(key.endswith(".experts.gate_up_proj") for key in stacked)
    assert_same_fused(in_memory(stacked, config), folder, ep_size=3, ep_rank=1, moe_tp_size=2)


def test_stacked_experts_keep_their_name_and_follow_the_placement(saved):
    model, folder = saved("qwen2_moe")
    stacked, name = model.state_dict(), f"{FUSED}.gate_up_proj"
    weights = wl.load(
        in_memory(stacked, read(folder)[1]), ep_size=2, ep_rank=1, expert_placement=[[0, 1, 3], [2, 3, 0]]
    )
    assert torch.equal(weights[name], stacked[name][[2, 3, 0]])


@pytest.mark.parametrize("mixture", ["block_sparse_moe", "mlp"])
def test_mixtral_in_later_spellings(saved, mixture):
    folder = saved("mixtral")[1]
    tensors, config = read(folder)
    words = {"block_sparse_moe": mixture, "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    renamed = {re.sub("|".join(words), lambda m: words[m[0]], name): t for name, t in tensors.items()}
    assert_same_fused(in_memory(renamed, config), folder)


def test_stacks_in_the_other_orientation_are_refused_though_one_is_square(saved):
    model, folder = saved("qwen2_moe")
    tensors = {name: t.mT if ".experts." in name else t for name, t in model.state_dict().items()}
    with pytest.raises(wl.CheckpointError, match=r"down_proj has shape \[4, 16, 32\]"):
        wl.plan(in_memory(tensors, read(folder)[1]), layout="fused")


def test_experts_stored_both_ways_are_refused(saved):
    model, folder = saved("qwen2_moe")
    tensors, config = read(folder)
    with pytest.raises(wl.CheckpointError, match=r"experts\.gate_up_proj .* is unexpected"):
        wl.plan(in_memory(tensors | model.state_dict(), config))


def test_another_ranks_missing_expert_is_reported(saved):
    tensors, config = read(saved("mixtral")[1])
    del tensors[f"{STORED}.6.w3.weight"]
    with pytest.raises(wl.CheckpointError, match=r"experts\.6\.w3\.weight is missing"):
        wl.plan(in_memory(tensors, config), ep_size=2, ep_rank=0)


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("deepseek_v3", "e_score_correction_bias"),
        ("glm4_moe", "e_score_correction_bias"),
        ("qwen3_5_moe_text", "A_log"),
    ],
)
def test_only_the_float32_tensors_escape_a_cast(saved, name, kept):
    weights = wl.load(saved(name)[1], dtype="bfloat16")
    assert {key.rpartition(".")[2] for key in weights if weights[key].dtype != torch.bfloat16} == {kept}


@pytest.mark.parametrize("name", ["base-mixtral", "base-qwen3moe"])
def test_sample_checkpoints(name):
    weights = wl.load(sample(name), layout="fused", ep_size=2, ep_rank=1)
    down = [t for key, t in sorted(read(sample(name))[0].items()) if re.search(r"[23]\.(w2|down_proj)", key)]
    assert torch.equal(weights[f"{FUSED}.down_proj.weight"], torch.stack(down))
