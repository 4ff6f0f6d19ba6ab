"""`vllm serve` generates what transformers and PEFT do. A start is costly, so each test asks much of one server."""

import pytest
from huggingface_hub import snapshot_download

from tests.support.engine_checkpoints import adapted, reference, saved_as_loaded, shuffled, without
from tests.support.samples import sample
from tests.vllm.server import VllmServer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: "The capital of France is"
SMOL_PROMPT = [504, 3575, 282, 4649, 314]


def reload(server, **kwargs):
    status, text = server.call("reload_weights", **kwargs)
    assert status == 200, text


def assert_refused(server, cause, **kwargs):
    before = len(server.log)
    assert server.call("reload_weights", **kwargs)[0] == 500
    assert cause in server.log[before:]


@pytest.mark.hub
def test_a_hub_model_with_adapters_that_come_and_go(tmp_path):
    snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    first, second = (adapted(tmp_path / str(seed), SMOL, seed) for seed in (1, 2))
    with VllmServer(tmp_path, SMOL, extra={"lora": tmp_path / "1"}) as server:
        server.assert_serves(first, SMOL_PROMPT)
        assert "272 tensors traced, 0 not needed, 0 read as real tensors" in server.log
        assert_refused(server, "absent", lora=tmp_path / "absent")
        server.call("discard_weights")
        reload(server)
        server.assert_serves(first, SMOL_PROMPT)
        reload(server, lora=tmp_path / "2")
        server.assert_serves(second, SMOL_PROMPT)
        reload(server, lora=None)
        server.assert_serves(reference(SMOL), SMOL_PROMPT)


@pytest.mark.parametrize(
    ("family", "flags", "missing"),
    [
        ("qwen3", ("-tp", "2"), "model.layers.1.self_attn.v_proj.weight"),
        # Only the first stage can miss this, and vLLM's executor hears the last.
        ("qwen2", ("-pp", "2"), "model.layers.0.self_attn.v_proj.weight"),
        ("qwen3_moe", ("-tp", "2"), "model.layers.1.mlp.experts.2.up_proj.weight"),
    ],
    ids=["tensor_parallel", "pipeline_parallel", "experts"],
)
def test_two_ranks_through_refused_and_accepted_reloads(tiny, tmp_path, family, flags, missing):
    sizes = {"head_dim": 32} | ({"moe_intermediate_size": 64} if family == "qwen3_moe" else {})
    old, new = tiny(family, **sizes), tiny(family, seed=1, **sizes)
    with VllmServer(tmp_path, old, *flags, extra={"group": "world"}) as server:
        server.assert_serves(reference(old))
        assert_refused(server, "absent", weights_path=tmp_path / "absent")
        assert_refused(server, "was filled from", weights_path=without(tmp_path / "short", new, missing))
        server.assert_serves(reference(old))
        reload(server, weights_path=new)
        server.assert_serves(reference(new))


def test_gptq(tmp_path):
    """vLLM's kernel takes no float32, so the logprobs are only near."""
    old = sample("gptq-int4-sym")
    new = shuffled(tmp_path / "new", old)
    expected = [
        saved_as_loaded(tmp_path / str(n), f, dequantize=True, dtype="float32") for n, f in enumerate((old, new))
    ]
    with VllmServer(tmp_path, old, "--dtype", "float16") as server:
        server.assert_serves(reference(expected[0]), tolerance=0.02)
        reload(server, weights_path=new)
        server.assert_serves(reference(expected[1]), tolerance=0.02)
