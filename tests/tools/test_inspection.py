import pytest
import torch
from huggingface_hub import HfApi

import weightlib as wl
from tests.support.hub_server import running_hub
from tests.support.models import save_tiny
from tests.support.samples import DATA, sample
from tests.support.tiny import llama_config, save, save_llama
from weightlib.tools import inspect, shard
from weightlib.tools.capacity import capacity


def test_layers_and_experts_are_folded(tmp_path):
    reference = save_tiny(tmp_path, "deepseek_v3", num_hidden_layers=4)
    found = inspect(tmp_path)
    assert found.parameters == sum(tensor.numel() for tensor in reference.state_dict().values())
    assert found.family and found.config["num_experts"] == 8 and found.problems == ()
    rows = {row.name: row for row in found.tensors}
    row = rows["model.layers.{1-3}.mlp.experts.{0-7}.up_proj.weight"]
    assert (row.count, row.shape, row.nbytes) == (24, (16, 32), 24 * 16 * 32 * 4)
    assert rows["model.layers.0.mlp.up_proj.weight"].count == 1
    assert sum(row.nbytes for row in found.tensors) == found.nbytes == found.bytes_by_dtype["float32"]


def test_folding_keeps_gaps_and_odd_shapes_apart():
    tensors = {f"h.{n}.w1": torch.ones(2 + (n == 2)) for n in (0, 1, 2, 3, 10)}
    assert [row.name for row in inspect(tensors).tensors] == ["h.2.w1", "h.{0-1,3,10}.w1"]


@pytest.mark.parametrize(
    ("name", "base"),
    [
        *((n, "base-llama") for n in ("gptq-int4-descact", "awq-gemm-int4", "ct-fp8-static", "ct-nvfp4", "bnb-nf4-dq")),
        ("gptq-int4-qwen3moe", "base-qwen3moe"),
    ],
)
def test_packed_weights_count_at_their_logical_size(name, base):
    found = inspect(sample(name))
    assert found.parameters == inspect(sample(base)).parameters
    assert sum(found.quant.values()) >= 14


def test_a_checkpoint_that_would_not_load_is_still_described(tmp_path):
    config = llama_config(quantization_config={"quant_method": "mystery"})
    found = inspect(save(tmp_path, {"a.qweight": torch.ones(4, dtype=torch.int32)}, config))
    assert found.problems and found.parameters is None and found.elements_by_dtype == {"int32": 4}


def test_a_hub_model_is_not_downloaded_and_its_counts_are_the_clients(tmp_path):
    save_llama(tmp_path / "model", shards=2, vocab_size=20_000)
    with running_hub(tmp_path / "cache") as hub:
        commit = hub.commit("acme/tiny", tmp_path / "model")
        found = inspect("acme/tiny")
        assert found.revision == commit and hub.bytes_sent(".safetensors") < found.nbytes / 10
        assert {"F32": found.parameters} == HfApi().get_safetensors_metadata("acme/tiny").parameter_count


@pytest.mark.hub
def test_gpt2s_counts_agree_with_huggingface_hub():
    found = inspect("openai-community/gpt2")
    expected = HfApi().get_safetensors_metadata("openai-community/gpt2")
    assert {"F32": found.parameters} == {"F32": found.elements_by_dtype["float32"]} == expected.parameter_count
    assert sum(row.count for row in found.tensors) == len(expected.weight_map)


def test_a_presharded_folder(tmp_path, model):
    shard(model, tmp_path / "out", tp_size=2)
    found = inspect(tmp_path / "out")
    assert (found.kind, found.options["tp_size"], len(found.files)) == ("pre-sharded", 2, 2)
    assert found.nbytes == wl.plan(model, tp_size=2).nbytes


def test_capacity_is_what_each_rank_then_keeps(tmp_path):
    save_tiny(tmp_path, "mixtral", num_hidden_layers=3)
    mesh = {"tp_size": 2, "pp_size": 2, "ep_size": 4}
    found = capacity(tmp_path, wl.LoadConfig(**mesh), "1MB")
    assert len(found.ranks) == 8 and found.tp_sizes == (1, 2, 4) and found.fits
    kept = [wl.load(tmp_path, **mesh, **rank.ranks).stats.bytes_kept for rank in found.ranks]
    assert [rank.nbytes for rank in found.ranks] == kept and found.largest == max(kept)
    assert capacity(tmp_path, wl.LoadConfig(**mesh), max(kept) - 1).fits is False


def test_settings_that_are_kept_in_tensors_are_read_by_range(tmp_path):
    source = DATA / "quant/bnb-nf4-dq-small"
    with running_hub(tmp_path / "cache") as hub:
        hub.commit("acme/packed", source)
        found = inspect("acme/packed")
        assert (found.quant, found.parameters, found.problems) == (
            inspect(source).quant,
            inspect(source).parameters,
            (),
        )
        assert (
            capacity("acme/packed", wl.LoadConfig(dequantize=True)).largest == wl.plan(source, dequantize=True).nbytes
        )
        assert not list((tmp_path / "cache").rglob("snapshots/*/*.safetensors"))
        wl.load("acme/packed")
        assert list((tmp_path / "cache").rglob("snapshots/*/*.safetensors"))


def test_ranks_that_cut_the_same_experts_are_neighbours():
    found = capacity(DATA / "checksums-v1", wl.LoadConfig(tp_size=2, ep_size=2, moe_tp_size=2))
    assert [tuple(rank.ranks.values()) for rank in found.ranks] == [(0, 0), (1, 0), (0, 1), (1, 1)]
