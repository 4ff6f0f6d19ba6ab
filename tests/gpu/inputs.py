"""Models and adapters for the tests on a device. They need no samples, and no package beyond torch's."""

import contextlib
from unittest import mock

import torch

from tests import simcuda
from tests.lora.adapters import in_memory, pair
from tests.support import tiny
from weightlib.runtime import pipeline, tasks, waves

#: Wide enough for blocks of 128, and for a tensor to fill several small slots.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
ADAPTED = ["model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj", "model.layers.1.mlp.down_proj"]


def save_moe(folder, experts=12, dtype=torch.bfloat16):
    config = tiny.llama_config(model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"])
    config |= {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    tensors = {name: tensor for name, tensor in tiny.llama_tensors(config, dtype).items() if ".mlp." not in name}
    shapes = {"self_attn.q_norm": (8,), "self_attn.k_norm": (8,), "mlp.gate": (experts, 32)}
    for expert in range(experts):
        shapes |= {f"mlp.experts.{expert}.{name}_proj": (24, 32) for name in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = (32, 24)
    generator = torch.Generator().manual_seed(0)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in shapes.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = torch.randn(shape, generator=generator).to(dtype)
    tiny.save(folder, tensors, config, shards=2)
    return tensors


def factors(tensors, dora=False):
    found = {}
    for module in ADAPTED:
        shape = tensors[f"{module}.weight"].shape
        found |= pair(module, shape)
        if dora:
            found[f"{module}.lora_magnitude_vector"] = torch.linspace(0.5, 2, shape[0])
    return found


def adapter(tensors, dora=False):
    return in_memory(factors(tensors, dora), use_dora=dora)


@contextlib.contextmanager
def small_slots():
    """Make a tiny model take many slots, waves and tiles."""
    with (
        mock.patch.object(pipeline, "SLOT_BYTES", 32 << 10),
        mock.patch.multiple(waves, STAGED_BYTES=256 << 10, WAVE_ELEMENTS=48 << 10),
        mock.patch.multiple(tasks, COPY_BYTES=100_000, TASK_ELEMENTS=70_000, DEVICE_TILE_ELEMENTS=40_000),
    ):
        yield


def keep_busy():
    """Delay what the current stream is given next. The simulator delays everything in any case."""
    if not simcuda.is_active():
        torch.cuda._sleep(100_000_000)


def on_gpu(tensors):
    return {name: tensor.cuda() for name, tensor in tensors.items()}
