"""vLLM's `reload_weights`, on two ranks: after each step the model equals the stock loader's, at the same addresses."""

import pytest
import torch

import weightlib as wl
from tests.support.engine_checkpoints import edited, saved_as_loaded, shuffled, without
from tests.support.samples import sample

TP, PP = ("-tp", "2"), ("-pp", "2")
V_PROJ = "model.layers.1.self_attn.v_proj.weight"


@pytest.fixture(params=["layerwise", "direct"])
def mode(request, ranks):
    if request.param == "direct" and not ranks.run("has", "vllm.envs", "VLLM_RELOAD_MODE")[0]:
        pytest.skip("this release only reloads layerwise")
    return request.param


@pytest.mark.parametrize("flags", [TP, PP], ids=["tp", "pp"])
def test_a_refused_reload_changes_nothing_on_any_rank(ranks, tiny, tmp_path, flags, mode):
    old, new = tiny("qwen2"), tiny("qwen2", seed=1)
    refused = {
        "absent": tmp_path / "absent",
        "qkv_proj.weight": without(tmp_path / "short", new, V_PROJ),
        "stray": edited(tmp_path / "long", new, lambda tensors: tensors.update(stray=torch.ones(2))),
        "refused the checkpoint": tiny("qwen2", hidden_size=16),
    }
    steps = [*((path, old) for path in refused.values()), (None, old), (new, new)]
    for *errors, again, report in ranks.run("reloads", old, steps, *flags, mode=mode):
        for text, error in zip(refused, errors, strict=True):
            assert text in str(error) and not isinstance(error, wl.StaleWeightsError)
        assert again.traced and report.traced and not report.fallbacks
        assert report.bytes_read < 0.7 * (new / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("base-qwen3moe", "model.layers.0.mlp.experts.2.up_proj.weight"),
        ("gptq-int4-sym", "model.layers.0.self_attn.k_proj.scales"),
        ("ct-w4a16-asym", "model.layers.1.mlp.up_proj.weight_packed"),
    ],
)
def test_experts_and_packed_weights(ranks, tmp_path, name, missing):
    old = sample(name)
    new = shuffled(tmp_path / "new", old)
    # A tensor that vLLM skips makes the reload differ from the first load, so it is rehearsed.
    spare = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    longer = edited(tmp_path / "longer", old, lambda tensors: tensors.update(spare))
    steps = [(without(tmp_path / "short", new, missing), old), (new, new), (longer, old)]
    for error, *reports in ranks.run("reloads", old, steps, *TP, "--dtype", "bfloat16"):
        assert isinstance(error, wl.CheckpointError) and all(report.traced for report in reports)


def test_a_tied_head_may_come_and_go(ranks, tiny, tmp_path, mode):
    old, new = tiny("qwen2"), tiny("qwen2", seed=1)
    with_head = edited(
        tmp_path / "head", new, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + 0})
    )
    for reports in ranks.run("reloads", old, [(with_head, new), (old, old)], *TP, mode=mode):
        assert all(report.traced for report in reports)


def test_quantizing_while_reloading(ranks, tmp_path):
    old = sample("base-llama")
    new = shuffled(tmp_path / "new", old)
    longer = edited(tmp_path / "longer", new, lambda t: t.update({"model.rotary_emb.inv_freq": torch.ones(4)}))
    steps = [(without(tmp_path / "short", new, V_PROJ), old), (longer, new)]
    for error, report in ranks.run("reloads_quantizing", old, steps, *TP):
        assert "qkv_proj" in str(error) and not report.fallbacks


def test_a_failure_midway_is_named_and_mended_by_the_next_reload(ranks, tiny, tmp_path, mode):
    old, new = tiny("qwen3"), tiny("qwen3", seed=1)
    overflows = edited(tmp_path / "big", new, lambda tensors: tensors[V_PROJ][0].fill_(1e6))
    steps = [(overflows, None), (None, old)]
    for error, _ in ranks.run("reloads", old, steps, *TP, "--dtype", "float16", mode=mode):
        assert isinstance(error, wl.StaleWeightsError) and "overflows" in str(error)


def test_the_adapter_is_merged_again(ranks, tmp_path):
    base, lora = sample("base-llama"), sample("lora-all-linear")
    new = shuffled(tmp_path / "new", base)
    ranks.run("reloads", base, [(new, saved_as_loaded(tmp_path / "merged", new, lora=lora))], *TP, extra={"lora": lora})


def test_a_group_shares_a_direct_reload(ranks, tiny, mode):
    old, new = tiny("qwen3"), tiny("qwen3", seed=1)
    reports = [report for (report,) in ranks.run("reloads", old, [(new, new)], *TP, extra={"group": "tp"}, mode=mode)]
    stored = sum(tensor.nbytes for tensor in wl.open_checkpoint(new).values())
    assert sum(report.bytes_read for report in reports) <= stored * (1 if mode == "direct" else 1.1)
