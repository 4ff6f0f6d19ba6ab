"""Options, errors and the rest of vLLM's loader interface."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightlib as wl
from tests.support.samples import sample
from tests.support.tiny import save

TP = ("-tp", "2")


def saved_as_loaded(folder, source, changes=None, **options):
    """What `wl.load` gives, as a checkpoint for the stock loader."""
    config = json.loads((source / "config.json").read_text()) | (changes or {})
    config.pop("quantization_config", None)
    return save(folder, {name: t.clone() for name, t in wl.load(source, **options).items()}, config)


def edited(folder, source, edit):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("adapter", ["lora-all-linear", "lora-dora", "lora-embed-head"])
def test_an_adapter_is_merged(ranks, tmp_path, adapter):
    base, lora = sample("base-llama"), sample(adapter)
    merged = saved_as_loaded(tmp_path, base, lora=lora)
    assert not any(r.fallbacks for r in ranks.run("compare", base, *TP, extra={"lora": lora}, reference=merged))


def test_an_adapter_on_experts_is_merged(ranks, tmp_path):
    base, lora = sample("base-qwen3moe"), [[str(sample("lora-moe-experts")), 0.5]]
    merged = saved_as_loaded(tmp_path, base, lora=lora)
    reports = ranks.run("compare", base, *TP, "-ep", extra={"lora": lora}, reference=merged)
    assert not any(report.fallbacks for report in reports)


@pytest.mark.parametrize(
    "factors",
    [
        {"lm_head.lora_A.weight": (2, 32), "lm_head.lora_B.weight": (66, 2)},
        {"model.embed_tokens.lora_embedding_A": (2, 66), "model.embed_tokens.lora_embedding_B": (32, 2)},
    ],
    ids=["head", "embedding"],
)
def test_an_adapter_that_unties_the_head_needs_the_override(ranks, tiny, tmp_path, factors):
    base, lora = tiny("qwen2"), tmp_path / "adapter"
    lora.mkdir()
    tensors = {f"base_model.model.{name}": torch.randn(shape) for name, shape in factors.items()}
    save_file(tensors, lora / "adapter_model.safetensors")
    (lora / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    with pytest.raises(wl.AdapterError, match="--hf-overrides"):
        ranks.run("load", base, *TP, extra={"lora": lora})
    merged = saved_as_loaded(tmp_path / "merged", base, lora=lora)
    untie = ("--hf-overrides", '{"tie_word_embeddings": false}')
    ranks.run("compare", base, *TP, *untie, extra={"lora": lora}, reference=merged)


def test_dequantizing_needs_the_override(ranks, tmp_path):
    with pytest.raises(wl.ConfigError, match="--hf-overrides"):
        ranks.run("load", sample("gptq-int4-sym"), *TP, extra={"dequantize": True})
    packed = sample("gptq-int4-descact")
    plain = saved_as_loaded(tmp_path, packed, dequantize=True)
    override = ("--hf-overrides", '{"quantization_config": null}')
    ranks.run("compare", packed, *TP, *override, extra={"dequantize": True}, reference=plain)


@pytest.mark.parametrize(
    ("family", "missing", "message"),
    [
        ("qwen2", "model.layers.1.self_attn.v_proj.weight", r"only 75% of .*layers\.1\..*qkv_proj\.weight"),
        ("qwen3", "model.layers.0.mlp.down_proj.weight", r"layers\.0\.mlp\.down_proj\.weight was not filled"),
        ("qwen3_moe", "model.layers.1.mlp.experts.2.up_proj.weight", r"only 88% of .*w13_weight"),
    ],
)
def test_a_missing_tensor_is_an_error(ranks, tiny, tmp_path, family, missing, message):
    folder = edited(tmp_path / "short", tiny(family), lambda tensors: tensors.pop(missing))
    with pytest.raises(wl.CheckpointError, match=message):
        ranks.run("load", folder, *TP)
    assert all(report.traced for report in ranks.run("load", folder, *TP, extra={"allow_unfilled": [".*"]}))


def test_a_missing_scale_is_an_error(ranks, tmp_path):
    missing = "model.layers.0.self_attn.k_proj.weight_scale"
    folder = edited(tmp_path / "short", sample("ct-fp8-static"), lambda tensors: tensors.pop(missing))
    with pytest.raises(wl.CheckpointError, match=r"qkv_proj\.weight_scale"):
        ranks.run("load", folder, *TP)


def test_an_unexpected_tensor_is_an_error(ranks, tiny, tmp_path):
    folder = edited(tmp_path / "long", tiny("qwen3"), lambda tensors: tensors.update(stray=torch.ones(2)))
    with pytest.raises(wl.CheckpointError, match="refused the checkpoint at stray"):
        ranks.run("load", folder, *TP)


def test_bad_keys_are_refused_together(ranks, tiny):
    with pytest.raises(wl.ConfigError) as error:
        ranks.run("load", tiny("qwen3"), *TP, extra={"loras": "x", "tp_size": 2, "trace": "no"})
    typo, decided, mistyped = error.value.problems
    assert "did you mean 'lora'" in typo and "vLLM decides" in decided and "true or false" in mistyped


def test_a_worker_s_whole_load(ranks, tiny):
    ranks.run("compare_served", tiny("qwen2"), *TP)


def test_reloading_merges_the_adapter_again(ranks, tmp_path):
    lora = sample("lora-all-linear")
    newer = edited(tmp_path / "newer", sample("base-llama"), lambda found: [t.neg_() for t in found.values()])
    merged = saved_as_loaded(tmp_path / "merged", newer, lora=lora)
    ranks.run("compare_served", sample("base-llama"), *TP, extra={"lora": lora}, reload_from=newer, reference=merged)


def test_vllm_quantizes_while_loading(ranks):
    assert not any(report.fallbacks for report in ranks.run("compare_quantizing", sample("base-llama"), *TP))


@pytest.mark.hub
def test_a_hub_model(ranks):
    ranks.run("download", "HuggingFaceTB/SmolLM2-135M-Instruct", "-pp", "2")
    assert not any(r.fallbacks for r in ranks.run("compare", "HuggingFaceTB/SmolLM2-135M-Instruct", "-pp", "2"))
