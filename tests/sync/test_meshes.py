"""Any trainer's mesh to any server's, on real processes, against a first load of the full state."""

import functools
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import weightlib as wl
from tests.lora.adapters import in_memory, pair
from tests.support import tiny
from tests.sync.ranks import fresh, nudge
from weightlib.sync import pieces, schedule

DRAWS = int(os.environ.get("WEIGHTLIB_DRAWS", 24))
EXPERTS = 4
#: The trainer's pipeline stages and the mesh of each, then the server's ranks along each axis. Six ranks in all.
JOBS = [
    (1, (4,), {"tp": 2}),
    (1, (2, 2), {"tp": 2}),
    (1, (2, 2), {"pp": 2}),
    (2, (2,), {"tp": 2}),
    (2, (2,), {"ep": 2}),
    (1, (5,), {"tp": 1}),
    (1, (3,), {"dp": 3}),
    (1, (2,), {"tp": 4}),
    (1, (2,), {"tp": 2, "pp": 2}),
    (2, (1,), {"tp": 2, "ep": 2}),
]


@functools.cache
def mesh_of(first, shape):
    return DeviceMesh("cpu", torch.arange(first, first + torch.Size(shape).numel()).view(shape))


def draw_model(rng, is_sparse):
    config = tiny.llama_config(vocab_size=rng.choice([66, 67]), tie_word_embeddings=rng.random() < 0.5)
    config["intermediate_size"] = 64  # Four ranks each get whole quantization groups.
    config["attention_bias"] = not is_sparse and rng.random() < 0.5
    dtype = rng.choice([torch.float32, torch.bfloat16])
    tensors = tiny.llama_tensors(config, dtype, rng.randrange(1000))
    if is_sparse:
        config |= {"model_type": "mixtral", "architectures": None, "num_local_experts": EXPERTS}
        tensors = {name: tensor for name, tensor in tensors.items() if ".mlp." not in name}
        generator = torch.Generator().manual_seed(0)
        shapes = {"gate.weight": (32,), "experts.gate_up_proj": (128, 32), "experts.down_proj": (32, 64)}
        for name, shape in ((f"model.layers.{n}.mlp.{name}", shape) for n in (0, 1) for name, shape in shapes.items()):
            tensors[name] = torch.randn(EXPERTS, *shape, generator=generator).to(dtype)
    if config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    return config, tensors


def draw_placements(rng, tensor, shape):
    """`None` leaves it a plain tensor."""
    if len(shape) == 2 and len(tensor) % 4 == 0 and rng.random() < 0.3:
        return [_StridedShard(0, split_factor=2), Shard(0)]
    choices = [Replicate(), Shard(0), *map(Shard, range(tensor.ndim))]
    return None if rng.random() < 0.1 else [rng.choice(choices) for _ in shape]


def draw_options(rng, axes, number):
    options = {"layout": rng.choice(["checkpoint", "fused"]), "dtype": rng.choice([None, None, "float16", "float32"])}
    for axis, size in axes.items():
        options[f"{axis}_size"] = size
        number, options[f"{axis}_rank"] = divmod(number, size)
    if rng.random() < 0.25:
        options["quantize"] = rng.choice(["fp8_channel", "int8_channel", "int4_group8"])
    if rng.random() < 0.25:
        options["lora"] = in_memory(pair("model.layers.1.self_attn.q_proj", (32, 32)))
    return options


def one_draw(group, seed):
    """Every rank draws the same."""
    rng, rank = random.Random(seed), dist.get_rank()
    stages, shape, axes = JOBS[seed % len(JOBS)]
    width = torch.Size(shape).numel()
    meshes = [mesh_of(stage * width, shape) for stage in range(stages)]
    config, whole = draw_model(rng, "ep" in axes or rng.random() < 0.3)
    placements = {id(tensor): draw_placements(rng, tensor, shape) for tensor in whole.values()}
    options = draw_options(rng, axes, max(rank - stages * width, 0))
    cast = rng.choice([None, None, torch.bfloat16])
    delta, prefix = rng.random() < 0.6, rng.choice(["", "module._orig_mod."])
    steps = [(rng.choice([0, 0.02, 0.9]), rng.choice(["reload", "stage", "discard", "spoil"])) for _ in range(3)]
    schedule.ROUND_BYTES, pieces._ALONE_BYTES = rng.choice([(32 << 20, 256 << 10), (8000, 1000)])

    def shards():
        stage, made = rank // width, {}
        for key, tensor in {id(tensor): tensor for tensor in whole.values()}.items():
            placed = placements[key] and distribute_tensor(tensor, meshes[stage], placements[key], src_data_rank=None)
            made[key] = tensor if placed is None else placed
        own = (name for name in whole if stages == 1 or stage == (".0." not in name and "embed" not in name))
        return {prefix + name: made[id(whole[name])] for name in own}

    def expected():
        return fresh({name: tensor.to(cast or tensor.dtype) for name, tensor in whole.items()}, config, **options)

    if rank < stages * width:
        state = shards()
        sender = wl.Sender(state, group=group, config=config, dtype=cast, delta=delta)
        sender.send()
        for n, (fraction, _) in enumerate(steps):
            nudge(whole, fraction, n)
            state.update(shards())
            sender.send()
        return
    receiver = wl.Receiver(group)
    weights = wl.load(receiver, **options)
    found = [({name: tensor.clone() for name, tensor in weights.items()}, expected())]
    for n, (fraction, way) in enumerate(steps):
        nudge(whole, fraction, n)
        if way == "spoil":
            for tensor in weights.values():
                tensor.data.view(-1).view(torch.uint8)[0] ^= 1
        if way in ("reload", "spoil"):
            weights.reload(receiver)
        else:
            getattr(weights.stage(receiver), "commit" if way == "stage" else way)()
        found.append(({n: t.clone() for n, t in weights.items()}, found[-1][1] if way == "discard" else expected()))
    # Only now, so that a wrong value leaves no sender waiting.
    for values, reference in found:
        tiny.assert_same(values, reference)


@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_sync_equals_a_fresh_load(job, seed):
    job.run(one_draw, seed)


def skeleton(tensors):
    """A module with these names, and real linears where a plan for tensor parallelism wants them."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, last, _ = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, nn.Linear(1, 1, bias=False))
        getattr(parent, last).weight = nn.Parameter(tensor.clone())
    return root


def from_fsdp(group, kind):
    config = tiny.llama_config(vocab_size=67, intermediate_size=54)
    whole = tiny.llama_tensors(config)
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    if dist.get_rank() >= 4:
        options = {"tp_size": 2, "tp_rank": dist.get_rank() - 4, "layout": "fused", "dtype": "bfloat16"}
        weights = wl.load(wl.Receiver(group), **options)
        tiny.assert_same(weights, fresh(whole, config, **options))
        return weights.stats.bytes_received / weights.stats.bytes_kept
    model = skeleton(whole)
    if kind == "FSDP over TP":
        styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], {f"model.layers.*.mlp.{name}": style for name, style in styles.items()})
    fully_shard(model, mesh=mesh if kind == "HSDP" else mesh["dp"])
    sender = wl.Sender(model, group=group, config=config)
    sender.send()
    return sender.bytes_sent


@pytest.mark.parametrize("kind", ["HSDP", "FSDP over TP"])
def test_fully_sharded_modules_send_only_what_is_kept_and_share_the_work(job, kind):
    *sent, first, second = job.run(from_fsdp, kind)
    assert 0.8 < first <= 1 and 0.5 < second <= 1  # The rest is the vocabulary's padding.
    assert max(sent) < 1.5 * min(sent)
