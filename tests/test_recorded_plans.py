"""`explain` says what it said in 0.1.0, for a spread of plans. `python -m tests.test_recorded_plans` prints them."""

import re
import tempfile
from pathlib import Path

import torch

import weightlib as wl
from tests.support import tiny

DATA = Path(__file__).parent / "data"
FUSED = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
ATTENTION = "model.layers.0.self_attn"


def plans(folder):
    tiny.save_llama(folder / "llama", num_hidden_layers=1, attention_bias=True)
    tiny.save_llama(folder / "tied", num_hidden_layers=2, tie_word_embeddings=True)
    factors = {
        f"{ATTENTION}.q_proj.lora_A.weight": torch.ones(2, 32),
        f"{ATTENTION}.q_proj.lora_B.weight": torch.ones(32, 2),
    }
    lora = wl.Adapter(factors, config={"r": 2, "lora_alpha": 4})
    yield wl.plan(folder / "llama", tp_size=4, tp_rank=3, dtype="bfloat16", bias_on_rank0=True)
    yield wl.plan(folder / "llama", lora=lora, quantize="int8_channel", hidden_tp_size=2, **FUSED)
    yield wl.plan(folder / "tied", pp_size=2, pp_rank=1)
    yield wl.plan(folder / "tied", **FUSED)
    yield wl.plan(DATA / "quant/awq-gemm-int4-small", layout="fused")
    yield wl.plan(DATA / "quant/bnb-nf4-dq-small", dequantize=True, **FUSED)
    yield wl.plan(DATA / "quant/ct-fp8-static-mixtral-small", layout="fused", ep_size=2, ep_rank=1)
    yield wl.plan(DATA / "presharded-v1", tp_size=2, tp_rank=1, ep_size=2)


def explanations(folder):
    text = "".join(
        f"{plan.explain(name)}\n" for plan in plans(folder) for name in plan.names if ".layers.1.mlp" not in name
    )
    return re.sub(r", in \S*/(\S+/)", r", in \1", text)


def test_the_plans_are_the_recorded_ones(tmp_path):
    assert explanations(tmp_path).splitlines() == (DATA / "explained-plans.txt").read_text().splitlines()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(explanations(Path(temporary)), end="")
