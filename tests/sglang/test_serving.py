"""SGLang's server generates what transformers and PEFT do. A start is costly, so one is asked for everything."""

from tests.sglang.server import SglangServer
from tests.support.engine_checkpoints import adapted, reference, without


def test_an_adapter_and_updates(tiny, tmp_path):
    old, new, lora = tiny("qwen3", head_dim=32), tiny("qwen3", seed=1, head_dim=32), tmp_path / "adapter"
    short = without(tmp_path / "short", new, "model.layers.1.self_attn.v_proj.weight")
    expected = [adapted(lora, folder) for folder in (old, new)]
    with SglangServer(tmp_path, old, extra={"lora": lora}) as server:
        server.assert_serves(expected[0])
        assert "0 read as real tensors" in server.log
        assert not server.update(short)["success"]
        server.assert_serves(expected[0])
        assert server.update(new)["success"]
        server.assert_serves(expected[1])
        assert server.update(new, load_format='weightlib:{"lora": null}')["success"]
        server.assert_serves(reference(new))
