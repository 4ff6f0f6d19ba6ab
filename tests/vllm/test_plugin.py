"""Options, errors and the rest of vLLM's loader interface."""

import json

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.support.engine_checkpoints import edited, saved_as_loaded, without
from tests.support.samples import sample

TP = ("-tp", "2")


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
    plain = saved_as_loaded(tmp_path, packed, dequantize=True, dtype=wl.open_checkpoint(packed).config.dtype)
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
    folder = without(tmp_path / "short", tiny(family), missing)
    with pytest.raises(wl.CheckpointError, match=message):
        ranks.run("load", folder, *TP)
    assert all(report.traced for report in ranks.run("load", folder, *TP, extra={"allow_unfilled": [".*"]}))


def test_a_missing_scale_is_an_error(ranks, tmp_path):
    missing = "model.layers.0.self_attn.k_proj.weight_scale"
    folder = without(tmp_path / "short", sample("ct-fp8-static"), missing)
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


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_what_is_computed_is_rounded_once_to_the_served_dtype(ranks, tmp_path, dtype):
    base, lora, packed = sample("base-llama"), sample("lora-all-linear"), sample("gptq-int4-descact")
    merged = saved_as_loaded(tmp_path / "merged", base, lora=lora, dtype=dtype)
    reports = ranks.run("compare", base, *TP, "--dtype", dtype, extra={"lora": lora}, reference=merged)
    plain = saved_as_loaded(tmp_path / "plain", packed, dequantize=True, dtype=dtype)
    flags = ("--dtype", dtype, "--hf-overrides", '{"quantization_config": null}')
    reports += ranks.run("compare", packed, *TP, *flags, extra={"dequantize": True}, reference=plain)
    assert not any(report.fallbacks for report in reports)


@pytest.mark.parametrize(("group", "flags"), [("tp", TP), ("world", TP), ("world", ("-pp", "2"))])
@pytest.mark.parametrize("name", ["base-llama", "gptq-int4-sym"])
def test_a_group_reads_each_byte_once(ranks, name, group, flags):
    stored = sum(tensor.nbytes for tensor in wl.open_checkpoint(sample(name)).values())
    reports = ranks.run("compare", sample(name), *flags, extra={"group": group})
    assert 0.9 * stored < sum(report.bytes_read for report in reports) <= stored


def test_ignored_tensors_are_not_offered(ranks, tiny, tmp_path):
    folder = edited(tmp_path / "long", tiny("qwen3"), lambda tensors: tensors.update(stray=torch.ones(2)))
    ranks.run("compare", folder, *TP, extra={"ignore": ["^stray"]}, reference=tiny("qwen3"))


def test_the_engine_s_ranks_share_the_page_cache(ranks, tiny):
    assert ranks.run("local_ranks_seen", tiny("qwen3"), *TP) == [{2}, {2}]


def test_touching_pages_for_an_integrated_gpu_reads_nothing_more(ranks, tiny):
    if not ranks.run("has", "vllm.model_executor.utils", "_is_integrated_gpu")[0]:
        pytest.skip("this release does not touch pages")
    usual, integrated = (ranks.run(how, tiny("qwen3_moe"), *TP) for how in ("compare", "compare_as_integrated"))
    assert [(r.bytes_read, r.fallbacks) for r in integrated] == [(r.bytes_read, {}) for r in usual]


def test_torchao_s_tensors_are_put_together(ranks, tiny, tmp_path):
    from torchao.quantization import Float8WeightOnlyConfig
    from transformers import AutoModelForCausalLM, TorchAoConfig

    config = TorchAoConfig(Float8WeightOnlyConfig())
    model = AutoModelForCausalLM.from_pretrained(tiny("qwen3"), quantization_config=config)
    model.save_pretrained(tmp_path / "whole", max_shard_size="8KB")
    assert not any(report.fallbacks for report in ranks.run("compare", tmp_path / "whole", *TP))


def test_vllm_quantizes_while_loading(ranks):
    assert not any(report.fallbacks for report in ranks.run("compare_quantizing", sample("base-llama"), *TP))


@pytest.mark.hub
def test_a_hub_model(ranks):
    ranks.run("download", "HuggingFaceTB/SmolLM2-135M-Instruct", "-pp", "2")
    assert not any(r.fallbacks for r in ranks.run("compare", "HuggingFaceTB/SmolLM2-135M-Instruct", "-pp", "2"))
