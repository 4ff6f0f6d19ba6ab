"""What `Weights` tells a server about the model, beside its tensors."""

import copy

import pytest
import torch
from transformers import AutoConfig

import weightlib as wl
from tests.support.samples import sample
from tests.support.tiny import llama_config, llama_tensors, save, save_llama

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LONGROPE = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
OLD_SPELLINGS = [
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": None},
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
    {"model_type": "llama", "rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 2.0}},
    {"model_type": "gpt_neox", "rotary_emb_base": 20000, "rotary_pct": 0.25},
    {"model_type": "glm4_moe", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    {"model_type": "qwen2_vl_text", "rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
    {
        "model_type": "phi3",
        "rope_theta": 1e4,
        "partial_rotary_factor": 1.0,
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 4096,
        "rope_scaling": LONGROPE | {"type": "longrope"},
    },
    {
        "model_type": "gemma3_text",
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
]


@pytest.mark.parametrize("old", OLD_SPELLINGS, ids=lambda config: config["model_type"])
def test_rope_settings_are_spelt_as_transformers_spells_them(old):
    theirs = AutoConfig.for_model(**copy.deepcopy(old))
    expected = {key: value for key, value in theirs.rope_parameters.items() if key != "type"}
    for config in (old, theirs.to_dict(), {"text_config": old}):
        assert wl.ModelConfig.from_dict(config).rope_parameters == expected


def test_a_model_without_rope_has_no_settings():
    assert wl.ModelConfig.from_dict({"model_type": "gpt2", "n_embd": 8}).rope_parameters is None


def test_gemma_3_s_released_configs_leave_their_thetas_to_the_family(tmp_path):
    stated = {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    wl.tools.synth(tmp_path / "model", like=llama_config(**stated))
    found = wl.load(tmp_path / "model").model_config.rope_parameters
    assert found == AutoConfig.for_model(**stated).rope_parameters


def test_the_config_follows_a_reload(tmp_path):
    save_llama(tmp_path / "old", rope_theta=1e4)
    weights = wl.load(tmp_path / "old")
    assert (weights.model_config.head_dim, weights.model_config.rope_parameters["rope_theta"]) == (8, 1e4)
    config = llama_config(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    weights.reload(save(tmp_path / "new", llama_tensors(config), config))
    assert weights.model_config.rope_parameters == config["rope_parameters"]
    assert wl.load({"a": torch.ones(1)}).model_config is None


@pytest.mark.parametrize(
    ("name", "dequantize"), [("base-llama", False), ("gptq-int4-sym", False), ("gptq-int4-sym", True)]
)
def test_each_segment_s_rows_hold_its_stored_module(name, dequantize):
    options = {"tp_size": 2, "tp_rank": 1, "dequantize": dequantize}
    fused, apart = wl.load(sample(name), layout="fused", **options), wl.load(sample(name), **options)
    assert {tuple(segments) for segments in fused.segments.values()} == {("q", "k", "v"), ("gate", "up")}
    for module, segments in fused.segments.items():
        for segment, rows in segments.items():
            stored = f"{module.rpartition('.')[0]}.{segment}_proj"
            assert torch.equal(fused.dequantize(module)[rows], apart.dequantize(stored))
    assert not apart.segments


@pytest.mark.parametrize(("family", "is_in_blocks"), [("phi3", True), ("gpt2", True), ("gpt_neox", False)])
def test_a_stored_fusion_has_segments_unless_it_is_interleaved(tmp_path, family, is_in_blocks):
    wl.tools.synth(tmp_path / "model", like=llama_config(model_type=family, architectures=None, n_positions=8))
    stored, fused = (wl.load(tmp_path / "model", tp_size=2, layout=layout) for layout in ("checkpoint", "fused"))
    assert list(stored.segments.values()) == (list(fused.segments.values()) if is_in_blocks else [])


def test_a_pre_sharded_folder_keeps_both(tmp_path):
    save_llama(tmp_path / "model", rope_theta=1e4)
    wl.tools.shard(tmp_path / "model", tmp_path / "shards", tp_size=2, layout="fused")
    direct, sharded = wl.load(tmp_path / "model", tp_size=2, layout="fused"), wl.load(tmp_path / "shards", tp_size=2)
    assert sharded.segments == direct.segments != {}
    assert sharded.model_config.rope_parameters == direct.model_config.rope_parameters


def test_a_folder_from_the_first_release_does_not_claim_to_have_no_segments():
    weights = wl.load(sample("presharded-v1"), tp_size=2, ep_size=2)
    with pytest.raises(wl.CheckpointError, match="shard it again"):
        dict(weights.segments)
