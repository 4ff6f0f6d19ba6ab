"""On both of two ranks, every tensor equals the stock loader's, bit for bit."""

import operator
from functools import partial

import pytest

import weightlib as wl
from tests.support.engine_checkpoints import edited, saved_as_loaded, shuffled, without
from tests.support.samples import sample
from tests.support.tiny import save

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt2"]
SPARSE = ["mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v2", "deepseek_v3", "gpt_oss"]
#: The operators for which a family's loader needs real tensors.
FALLBACKS = {"deepseek_v3": {"cat"}, "gpt_oss": {"zero_"}}
V_PROJ = "model.layers.1.self_attn.v_proj.weight"


@pytest.mark.parametrize("family", DENSE + SPARSE)
def test_families(ranks, tiny, family):
    for report in ranks.run("compare", tiny(family)):
        assert set(report.fallbacks.values()) <= FALLBACKS.get(family, set())
        assert report.bytes_read < (tiny(family) / "model.safetensors").stat().st_size


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_expert_parallelism(ranks, tiny, family):
    assert all(report.unread for report in ranks.run("compare", tiny(family), "--ep-size", "2"))


def test_deepseek_without_tracing_loads_in_sglang_s_threads(ranks, tiny):
    assert not any(report.traced for report in ranks.run("compare", tiny("deepseek_v3"), extra={"trace": False}))


@pytest.mark.parametrize("name", ["ct-fp8-dynamic", "gptq-int4-sym", "awq-gemm-int4"])
def test_quantized_samples(ranks, name):
    assert not any(report.fallbacks for report in ranks.run("compare", sample(name)))


def test_block_fp8(ranks, tiny, tmp_path):
    """The samples are too narrow for two ranks to hold whole blocks."""
    plain = tiny("qwen3", hidden_size=128, head_dim=128, intermediate_size=256)
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = wl.open_checkpoint(plain).config.raw | {"quantization_config": blocks}
    tensors = {n.replace("_scale", "_scale_inv"): t for n, t in wl.load(plain, quantize="fp8_block").items()}
    folder = save(tmp_path, tensors, config)
    assert not any(report.fallbacks for report in ranks.run("compare", folder))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_adapter_is_merged_in_the_served_dtype(ranks, tmp_path, dtype):
    base, lora = sample("base-llama"), sample("lora-all-linear")
    merged = saved_as_loaded(tmp_path, base, lora=lora, dtype=dtype)
    reports = ranks.run("compare", base, "--dtype", dtype, extra={"lora": lora}, reference=merged)
    assert not any(report.fallbacks for report in reports)


def test_dequantizing_needs_the_override(ranks, tmp_path):
    packed = sample("gptq-int4-sym")
    with pytest.raises(wl.ConfigError, match="--json-model-override-args"):
        ranks.run("load", packed, extra={"dequantize": True})
    plain = saved_as_loaded(tmp_path, packed, dequantize=True, dtype="float32")
    flags = ("--dtype", "float32", "--json-model-override-args", '{"quantization_config": null}')
    ranks.run("compare", packed, *flags, extra={"dequantize": True}, reference=plain)


@pytest.mark.parametrize("group", ["tp", "world"])
def test_a_group_reads_each_byte_once(ranks, group):
    stored = sum(tensor.nbytes for tensor in wl.open_checkpoint(sample("base-llama")).values())
    assert sum(r.bytes_read for r in ranks.run("compare", sample("base-llama"), extra={"group": group})) == stored


def test_a_missing_tensor_is_an_error(ranks, tiny, tmp_path):
    with pytest.raises(wl.CheckpointError, match=r"only 75% of .*layers\.1\..*qkv_proj\.weight"):
        ranks.run("load", without(tmp_path / "short", tiny("qwen3"), V_PROJ))


def test_scales_that_sglang_s_llama_drops_are_missed(ranks):
    """It renames block scales to a parameter that it does not have, and the stock loader serves without them."""
    with pytest.raises(wl.CheckpointError, match="weight_scale_inv was not filled"):
        ranks.run("load", sample("fp8-block-transformers"))


def test_bad_keys_are_refused(ranks, tiny):
    with pytest.raises(wl.ConfigError, match="SGLang decides"):
        ranks.run("load", tiny("qwen3"), extra={"tp_size": 2})


@pytest.mark.parametrize(
    ("family", "missing"),
    [("qwen3", V_PROJ), ("deepseek_v3", "model.layers.1.self_attn.kv_a_proj_with_mqa.weight")],
)
def test_a_refused_update_changes_nothing(ranks, tiny, tmp_path, family, missing):
    old, new = tiny(family), tiny(family, seed=1)
    spare = {"model.layers.0.self_attn.rotary_emb.inv_freq": wl.load(old)["model.norm.weight"].clone()}
    longer = edited(tmp_path / "longer", old, lambda tensors: tensors.update(spare))
    steps = [(tmp_path / "absent", old), (without(tmp_path / "short", new, missing), old), (new, new), (longer, old)]
    for answers in ranks.run("updates", old, steps):
        assert [succeeded for succeeded, _ in answers] == [False, False, True, True]
        assert "absent" in answers[0][1] and "filled from" in answers[1][1]


def test_an_update_that_fails_midway_is_rolled_back_by_sglang(ranks, tiny, tmp_path):
    old = tiny("qwen3")
    overflows = edited(tmp_path / "big", tiny("qwen3", seed=1), lambda tensors: tensors[V_PROJ][0].fill_(1e6))
    for ((succeeded, message),) in ranks.run("updates", old, [(overflows, old)], "--dtype", "float16"):
        assert not succeeded and "overflows" in message and "Rolled back" in message


def test_updates_keep_the_options_until_they_are_changed(ranks, tmp_path):
    base, lora = sample("base-llama"), sample("lora-all-linear")
    new = shuffled(tmp_path / "new", base)
    merged = [saved_as_loaded(tmp_path / str(n), folder, lora=lora) for n, folder in enumerate((base, new))]
    only_one = partial(operator.eq, "model.layers.0.self_attn.q_proj.weight")
    steps = [
        (base, "weightlib", only_one, merged[0]),
        (new, merged[1]),
        (base, 'weightlib:{"lora": "./absent"}', merged[1]),
        (base, merged[0]),
        (new, 'weightlib:{"lora": null}', new),
        (base, base),
    ]
    for answers in ranks.run("updates", base, steps, extra={"lora": lora, "group": "tp"}):
        assert [succeeded for succeeded, _ in answers] == [True, True, False, True, True, True]
