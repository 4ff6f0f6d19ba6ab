"""`vllm serve` generates what transformers and PEFT do. A start is costly, so each test asks much of one server."""

import torch
from transformers import AutoModelForCausalLM

from tests.vllm.server import VllmServer


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_tensor_parallel(tiny, tmp_path):
    first, second = tiny("qwen3", head_dim=32), tiny("qwen3", seed=1, head_dim=32)
    with VllmServer(tmp_path, first, "-tp", "2") as server:
        server.assert_serves(reference(first))
        assert server.call("reload_weights", weights_path=second)[0] == 200
        server.assert_serves(reference(second))
