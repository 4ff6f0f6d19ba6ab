"""After a sync through vLLM's own factories and routes, `vllm serve` generates the trainer's tokens."""

import json
import re
from functools import cached_property

import pytest
import requests
import torch
from vllm.distributed.weight_transfer import (
    HTTPVLLMWeightSyncClient,
    ModuleSource,
    ParamMeta,
    Shard,
    WeightSource,
    WeightTransferTrainerFactory,
)

import weightlib as wl
from tests.support.engine_checkpoints import reference
from tests.sync.ranks import Ranks, free_address, nudge
from tests.vllm.server import VllmServer
from weightlib.integrations.vllm import WeightlibTrainerInitInfo

BACKEND = ("--weight-transfer-config", json.dumps({"backend": "weightlib"}))


class Trainer:
    """A rank for each of `sources`."""

    def __init__(self, server, workers, sources, **options):
        options |= {"address": free_address(), "trainers": len(sources), "workers": workers, "timeout": 300}
        client = HTTPVLLMWeightSyncClient(f"http://127.0.0.1:{server._port}")

        def join(rank):
            info = WeightlibTrainerInitInfo(rank=rank, **options)
            return WeightTransferTrainerFactory.trainer_init(info, client=client, source=sources[rank])

        self.engines = Ranks.run(*[lambda rank=rank: join(rank) for rank in range(len(sources))])

    def send(self):
        Ranks.run(*[engine.send_weights for engine in self.engines])
        return sum(engine.sender.bytes_sent for engine in self.engines)


class RowShards(WeightSource):
    """One of two ranks, which hands out its shards in one reused buffer."""

    def __init__(self, model, rank):
        self.tensors, self.rank = model.state_dict(), rank

    @cached_property
    def metadata(self):
        return [ParamMeta(n, t.dtype, t.shape, owners=(0, 1), placements=(Shard(0),)) for n, t in self.tensors.items()]

    def iter_local(self):
        buffer = torch.empty(max(tensor.numel() for tensor in self.tensors.values()))
        for name, tensor in self.tensors.items():
            shard = tensor.chunk(2)[self.rank]
            yield name, buffer[: shard.numel()].view(shard.shape).copy_(shard)


class Gathered(RowShards):
    iter_local = WeightSource.iter_local

    def iter_full(self):
        return iter(self.tensors.items())


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_tensor_parallel_experts_get_slices_then_deltas_and_survive_a_refusal(tiny, tmp_path):
    sizes = {"head_dim": 32, "moe_intermediate_size": 64}
    old, first, second = (tiny("qwen3_moe", seed, **sizes) for seed in range(3))
    model = reference(first)  # Its experts are stacked, and those of the files are not.
    nbytes = sum(tensor.nbytes for tensor in model.parameters())
    with VllmServer(tmp_path, old, "-tp", "2", *BACKEND) as server:
        server.assert_serves(reference(old))
        trainer = Trainer(server, 2, [RowShards(model, 0), RowShards(model, 1)], delta=True)
        assert nbytes <= trainer.send() < 1.1 * nbytes  # Both workers keep the norms and the routers.
        server.assert_serves(model)
        assert len(re.findall("weightlib received", server.log)) == 2

        nudge(model.state_dict(), 0.02, 0)
        assert 0 < trainer.send() < 0.05 * nbytes
        server.assert_serves(model)

        state = reference(second).state_dict()
        trainer = Trainer(server, 2, [state])
        lost = state.pop("model.layers.1.self_attn.v_proj.weight")
        with pytest.raises(wl.CheckpointError, match="qkv_proj"):
            trainer.send()
        server.assert_serves(model)
        state["model.layers.1.self_attn.v_proj.weight"] = lost
        trainer.send()
        server.assert_serves(reference(second))


def test_pipeline_stages_that_started_with_dummy_weights_and_reload_layer_by_layer(tiny, tmp_path):
    old, first, second = (tiny("qwen2", seed, head_dim=32, tie_word_embeddings=True) for seed in range(3))
    flags, environment = ("-pp", "2", "--load-format", "dummy", *BACKEND), {"VLLM_RELOAD_MODE": "layerwise"}
    with VllmServer(tmp_path, old, *flags, environment=environment) as server:
        assert server.request("/start_weight_update", {})[0] == 200
        assert server.request("/update_weights", {"update_info": {}})[0] == 500
        assert "no trainer has joined" in server.log

        model = reference(first)
        Trainer(server, 2, [ModuleSource(model)]).send()
        server.assert_serves(model)

        model = reference(second)
        Trainer(server, 2, [Gathered(model, 0), Gathered(model, 1)]).send()
        server.assert_serves(model)


def test_a_server_that_is_down_is_reported_at_once():
    client = HTTPVLLMWeightSyncClient(free_address().replace("tcp", "http"))
    with pytest.raises(requests.ConnectionError):
        WeightTransferTrainerFactory.trainer_init(WeightlibTrainerInitInfo(free_address(), rank=0), client=client)
