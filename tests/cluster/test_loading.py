"""Ranks that load together get what each would alone, and read each byte once between them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import weightlib as wl
from tests.cluster.shares import compare_with_alone, config_for, small_rounds, stored_bytes
from tests.support.samples import sample
from tests.support.tiny import assert_same, llama_config, llama_tensors, save_llama


def assert_read_once(counts, *folders):
    assert 0.99 * stored_bytes(*folders) <= sum(counts) <= stored_bytes(*folders)


@pytest.mark.parametrize("quota", [None, 3001])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"tp_size": 2}),
        (2, {"dp_size": 2, "dtype": "bfloat16"}),
        (2, {"pp_size": 2}),
        (4, {"tp_size": 4, "layout": "fused"}),
        (4, {"tp_size": 2, "dp_size": 2, "layout": "fused", "dtype": "float16"}),
        (4, {"tp_size": 2, "pp_size": 2}),
        (4, {"pp_size": 4, "layout": "fused"}),
        (4, {"dp_size": 4}),
    ],
    ids=str,
)
def test_every_kind_of_cut(job, llama, size, options, quota):
    assert_read_once(job.run(compare_with_alone, llama, quota, size=size, **options), llama)


@pytest.mark.parametrize("quota", [None, 20_001])
@pytest.mark.parametrize(
    ("model", "adapter", "options"),
    [
        ("base-mixtral", None, {"ep_size": 4}),
        ("base-qwen3moe", None, {"ep_size": 2, "moe_tp_size": 2}),
        ("base-qwen3moe", None, {"ep_size": 4, "expert_placement": [[0, 1], [1, 2], [2, 3], [3, 0]]}),
        ("gptq-int4-descact", None, {}),
        ("gptq-int4-asym", None, {"tp_size": 2, "dequantize": True}),
        ("awq-gemm-int4", None, {"dequantize": True}),
        ("bnb-nf4-dq", None, {"dequantize": True}),
        ("ct-fp8-static", None, {}),
        ("fp8-block-qwen3moe-autoround", None, {"tp_size": 2, "ep_size": 4, "dequantize": True}),
        ("base-llama", None, {"quantize": "fp8_channel"}),
        ("base-llama", "lora-all-linear", {}),
        ("base-llama", "lora-dora", {"tp_size": 2, "pp_size": 2}),
        ("base-llama", "lora-dora", {}),
        ("base-llama", "lora-embed-head", {"tp_size": 2}),
    ],
    ids=str,
)
def test_experts_formats_and_adapters(job, model, adapter, options, quota):
    folders = [sample(name) for name in (model, adapter) if name]
    lora = folders[1] if adapter else None
    counts = job.run(compare_with_alone, folders[0], quota, layout="fused", lora=lora, **options)
    assert 0.9 * stored_bytes(*folders) <= sum(counts) <= stored_bytes(*folders)


def test_replicas_read_equal_parts(job, llama):
    counts = job.run(compare_with_alone, llama, dp_size=4)
    assert max(counts) - min(counts) <= 4


def as_replica(group, llama, quota):
    config = wl.LoadConfig(tp_size=2, tp_rank=1, dp_size=group.size(), dp_rank=group.rank())
    with small_rounds(quota):
        weights = wl.load(llama, config, group=group)
    assert_same(weights, wl.load(llama, config))
    return weights.stats


@pytest.mark.parametrize("quota", [1001, 1 << 20])
def test_replicas_of_one_tp_rank_skip_the_other_columns(job, llama, quota):
    stats = job.run(as_replica, llama, quota)
    assert sum(found.bytes_read for found in stats) <= 1.05 * stats[0].bytes_kept


def test_pickles_with_strided_and_shared_tensors(job, tmp_path):
    config = llama_config()
    tensors = {name: t.mT.contiguous().mT if t.ndim == 2 else t for name, t in llama_tensors(config).items()}
    tensors["model.norm.weight"] = torch.tensor([0.5]).expand(32)
    tensors["model.layers.1.mlp.up_proj.weight"] = tensors["lm_head.weight"][3:51]
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(config))
    counts = job.run(compare_with_alone, tmp_path, 1001, tp_size=2, layout="fused")
    assert sum(counts) < (tmp_path / "pytorch_model.bin").stat().st_size


def from_own_copy(group, folders):
    return compare_with_alone(group, folders[group.rank()])


def test_paths_may_differ_between_hosts(job, llama, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    assert_read_once(job.run(from_own_copy, [llama, copy], size=2), llama)


def in_inference_mode(group, llama):
    with torch.inference_mode():
        weights = wl.load(llama, config_for(group), group=group)
    assert not any(tensor.is_inference() for tensor in weights.values())
    assert_same(weights, wl.load(llama, config_for(group)))


def test_inference_mode_changes_nothing(job, llama):
    job.run(in_inference_mode, llama)


def reloading(group, first, second, kind):
    config = config_for(group, tp_size=2, layout="fused")
    weights = wl.load(first, config, group=group)
    addresses = {name: tensor.data_ptr() for name, tensor in weights.items()}
    tensors = load_file(second / "model.safetensors")
    with small_rounds(1001):
        weights.reload({"path": second, "mapping": tensors, "stream": iter(tensors.items())}[kind], group=group)
    assert_same(weights, wl.load(second, config))
    assert addresses == {name: tensor.data_ptr() for name, tensor in weights.items()}
    return weights.stats.bytes_read


@pytest.mark.parametrize("kind", ["path", "mapping", "stream"])
def test_reload(job, tmp_path, kind):
    save_llama(tmp_path / "first", seed=1)
    save_llama(tmp_path / "second", seed=2)
    counts = job.run(reloading, tmp_path / "first", tmp_path / "second", kind)
    assert sum(counts) == (stored_bytes(tmp_path / "second") if kind == "path" else 0)


def streaming_without_files(group, folders):
    own, config = folders[group.rank()], config_for(group)
    weights = wl.load(own, config, group=group)
    expected, tensors = wl.load(folders[-1], config), load_file(folders[-1] / "model.safetensors")
    shutil.rmtree(own)
    weights.reload(iter(tensors.items()), group=group)
    assert_same(weights, expected)


def test_a_stream_can_be_reloaded_after_the_hosts_copies_are_gone(job, tmp_path):
    for name, seed in {"host0": 1, "host1": 1, "new": 2}.items():
        save_llama(tmp_path / name, seed=seed)
    job.run(streaming_without_files, sorted(tmp_path.iterdir()), size=2)


def swapping(group, model, first, second):
    config = config_for(group, layout="fused")
    weights = wl.load(model, config, lora=first, group=group)
    weights.reload(lora=second, group=group)
    assert_same(weights, wl.load(model, config, lora=second))
    return weights.stats.bytes_read


def test_reload_swaps_an_adapter(job):
    model, second = sample("base-llama"), sample("lora-all-linear")
    assert sum(job.run(swapping, model, sample("lora-qv"), second)) <= stored_bytes(model, second)


def reloading_itself(group, model):
    weights = wl.load(model, config_for(group, tp_size=2, layout="fused"), group=group)
    return weights.reload(model, group=group).stats.bytes_read


def test_the_checks_before_a_reload_share_their_reading(job):
    model = sample("gptq-int4-asym")
    assert sum(job.run(reloading_itself, model)) <= 1.05 * stored_bytes(model)


def filling(group, source, device):
    config = config_for(group, tp_size=2)
    expected = wl.load(source, config)
    model = torch.nn.Module()
    for name, tensor in expected.items():
        *path, last = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(last, torch.nn.Parameter(torch.full_like(tensor, torch.nan, device=device)))
    filled = wl.load_into(model, source, config, group=group)
    assert_same(model.state_dict(), expected)
    return filled.stats.bytes_read


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_into(job, tmp_path, device):
    save_llama(tmp_path)
    assert_read_once(job.run(filling, tmp_path, device), tmp_path)


@pytest.mark.parametrize(("architecture", "model_type"), [("llama", "llama"), ("gemma3", "gemma3_text")])
def test_a_gguf_file(job, tmp_path, architecture, model_type):
    from tests.gguf_files.writing import Type, converted, tiny_model, write

    path = write(
        tmp_path / "m.gguf", architecture, *converted(tiny_model(model_type), architecture), lambda _: Type.Q8_0
    )
    assert sum(job.run(compare_with_alone, path, None, size=2, tp_size=2, dequantize=True)) <= path.stat().st_size
