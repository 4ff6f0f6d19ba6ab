"""What a cooperative load asks of the storage, as a server sees it, and of memory."""

import json
import weakref
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.cluster.shares import config_for, small_rounds, stored_bytes
from tests.support.http_server import WebServer
from tests.support.tiny import assert_same, save_llama
from weightlib.cluster import cooperative, inbox, outbox
from weightlib.runtime.memory import allocate


def over_http(group, url, folder, **options):
    config = config_for(group, layout="fused", **options)
    weights = wl.load(url, config, group=group)
    assert_same(weights, wl.load(folder, config))
    return weights.stats.bytes_read


@pytest.mark.parametrize("tp_size", [1, 4])
def test_a_server_sends_each_byte_once(job, tmp_path, tp_size):
    save_llama(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=1)
    with WebServer() as server:
        for file in tmp_path.iterdir():
            server.put(f"model/{file.name}", file.read_bytes())
        counts = job.run(over_http, f"{server.url}/model", tmp_path, tp_size=tp_size)
        assert stored_bytes(tmp_path) <= sum(counts) <= server.bytes_sent() <= 1.05 * stored_bytes(tmp_path)


def peak_held(group, model, quota, **options):
    """The most that buffers and waiting pieces took at one time, and the size of the share."""
    sizes, peak = {}, 0

    def tracked(*args):
        nonlocal peak
        tensor = allocate(*args)
        sizes[id(tensor)] = tensor.nbytes
        weakref.finalize(tensor, sizes.pop, id(tensor))
        peak = max(peak, sum(sizes.copy().values()))
        return tensor

    with (
        small_rounds(quota),
        mock.patch.object(inbox, "allocate", tracked),
        mock.patch.object(outbox, "allocate", tracked),
        mock.patch.object(cooperative, "allocate", tracked),
    ):
        kept = wl.load(model, config_for(group, **options), group=group).stats.bytes_kept
    assert not sizes
    return peak, kept


@pytest.mark.parametrize("options", [{"tp_size": 1}, {"tp_size": 1, "pp_size": 2}, {"tp_size": 2}], ids=str)
def test_memory_is_bounded_when_operands_are_in_another_file(job, tmp_path, options):
    tensors = save_llama(tmp_path / "model", num_hidden_layers=40, intermediate_size=192)
    factors = {}
    for name in (name for name in tensors if ".mlp." in name):
        module, (rows, columns) = f"base_model.model.{name.removesuffix('.weight')}", tensors[name].shape
        factors[f"{module}.lora_A.weight"] = torch.ones(2, columns)
        factors[f"{module}.lora_B.weight"] = torch.ones(rows, 2)
    (adapter := tmp_path / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))

    quota = 8192
    for peak, kept in job.run(peak_held, tmp_path / "model", quota, lora=adapter, **options):
        assert peak < 40 * quota < kept / 4
