"""A pre-sharded folder loads as its source does, or not at all."""

import gc
import json
import shutil
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import weightlib as wl
from tests.support.models import save_tiny
from tests.support.samples import DATA, sample
from tests.support.tiny import assert_same, save_llama
from tests.tools.helpers import assert_loads_like, assert_same_result, contents, edit_json, save_adapter
from weightlib.models import Decoder
from weightlib.tools import inspect, shard, streams, verify

Q_PROJ = {"model.layers.0.self_attn.q_proj": (32, 32)}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize(
    ("name", "options", "files"),
    [
        ("llama", {"tp_size": 4, "bias_on_rank0": True, "dtype": "bf16"}, 4),
        ("llama", {"tp_size": 4, "ffn_tp_size": 2, "split_vocab": False, "bias_on_rank0": True}, 6),
        ("qwen2", {"tp_size": 2}, 2),
        ("qwen2", {"tp_size": 2, "pp_size": 2}, 4),
        ("gpt2", {"tp_size": 2}, 2),
        ("bloom", {"tp_size": 2, "hidden_tp_size": 2}, 4),
        ("mixtral", {"tp_size": 2}, 2),
        ("mixtral", {"tp_size": 2, "ep_size": 4}, 6),
        ("gpt_oss", {"tp_size": 4, "ep_size": 2, "moe_tp_size": 2, "bias_on_rank0": True}, 8),
        ("deepseek_v3", {"pp_size": 2, "ep_size": 2}, 6),
        ("qwen3_moe", {"ep_size": 2, "expert_placement": {1: [[0, 1, 3], [2, 3, 0]]}}, 3),
    ],
)
def test_every_rank_gets_what_the_source_gives(tmp_path, out, monkeypatch, layout, name, options, files):
    monkeypatch.setattr(streams, "BATCH_BYTES", 3000)
    save_tiny(tmp_path / "model", name)
    assert shard(tmp_path / "model", out, layout=layout, **options).complete
    assert len(list(out.glob("*.safetensors"))) == files
    assert_loads_like(out, tmp_path / "model", layout=layout, **options)
    assert verify(out).problems == ()


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gptq-int4-descact", {}),
        ("gptq-int4-asym", {"dequantize": True}),
        ("gptq-int4-qwen3moe", {"ep_size": 2}),
        ("awq-gemm-int4", {}),
        ("ct-fp8-static", {}),
        ("ct-w4a16-asym", {}),
        ("ct-nvfp4", {}),
        ("bnb-nf4-dq", {}),
        ("fp8-block-transformers", {}),
        ("base-llama", {"quantize": "int4_group32"}),
        ("base-llama", {"quantize": "fp8_tensor"}),
    ],
)
def test_quantized_modules_keep_their_description(out, layout, name, options):
    shard(sample(name), out, tp_size=2, layout=layout, **options)
    assert_loads_like(out, sample(name), tp_size=2, layout=layout, **options)


def test_a_rank_reads_its_own_file_once_and_safetensors_reads_it_too(model, out):
    shard(model, out, tp_size=2, layout="fused")
    (out / "dense-tp0.safetensors").unlink()
    weights = wl.load(out, tp_size=2, tp_rank=1)
    assert weights.stats.bytes_read == weights.stats.bytes_kept
    assert_same(weights, load_file(out / "dense-tp1.safetensors"))


@pytest.mark.parametrize("head", ["absent", "equal"])
def test_ties_share_memory(tmp_path, out, head):
    tensors = save_llama(tmp_path / "model", tie_word_embeddings=True)
    if head == "equal":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        save_file(tensors, tmp_path / "model/model.safetensors")
    shard(tmp_path / "model", out, layout="fused")
    weights = wl.load(out)
    assert weights["lm_head.weight"] is weights["model.embed_tokens.weight"]


def test_unset_options_follow_the_manifest(tmp_path, model, out):
    options = {"layout": "fused", "dtype": "float16", "lora": save_adapter(tmp_path / "adapter", Q_PROJ)}
    shard(model, out, tp_size=2, **options)
    expected = wl.load(model, tp_size=2, tp_rank=1, **options)
    assert_same_result(wl.load(out, tp_size=2, tp_rank=1, dp_size=3), expected)
    moved = shutil.move(tmp_path / "adapter", tmp_path / "moved")
    assert_same_result(wl.load(out, tp_size=2, tp_rank=1, lora=moved), expected)
    for other in (None, (moved, 0.5), save_adapter(tmp_path / "other", Q_PROJ, seed=1)):
        with pytest.raises(wl.ConfigError, match="other adapters"):
            wl.plan(out, tp_size=2, lora=other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "with tp_size=2, not 1"),
        ({"tp_size": 4}, "with tp_size=2, not 4"),
        ({"tp_size": 2, "pp_size": 2}, "with pp_size=1, not 2"),
        ({"tp_size": 2, "ffn_tp_size": 1}, "with ffn_tp_size=2, not 1"),
        ({"tp_size": 2, "ffn_tp_rank": 1}, "ffn_tp_rank=1"),
        ({"tp_size": 2, "layout": "checkpoint"}, "layout='fused', not 'checkpoint'"),
        ({"tp_size": 2, "dtype": "bf16"}, "dtype=None, not 'bfloat16'"),
        ({"tp_size": 2, "quantize": "fp8_tensor"}, "quantize=None"),
    ],
)
def test_contradicting_options_are_refused(model, out, options, message):
    shard(model, out, tp_size=2, layout="fused")
    with pytest.raises(wl.WeightlibError, match=message):
        wl.plan(out, **options)


def test_a_cast_that_changes_nothing_is_no_contradiction(model, out):
    shard(model, out, tp_size=2)
    assert_loads_like(out, model, tp_size=2, dtype="float32")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=2), "format version 2.*upgrade weightlib"),
        (lambda manifest: manifest["job"]["options"].update(cp_size=2), "cp_size.*upgrade weightlib"),
        (lambda manifest: manifest["job"]["options"].update(layout="fused"), "another run"),
        (lambda manifest: manifest.pop("sections"), "damaged at sections"),
        (lambda manifest: manifest.update(sections={}), "only in part"),
        (lambda manifest: manifest.update(sections={}, files={}), "lists no files"),
        (lambda manifest: manifest.update(sections={"dense": {"../x": {}}}), "inside the folder"),
        (lambda manifest: manifest.clear(), "no version"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(model, out, change, message):
    shard(model, out, tp_size=2)
    edit_json(out / "weightlib-shards.json", change)
    with pytest.raises(wl.CheckpointError, match=message):
        wl.plan(out, tp_size=2)


def damaged_copies(value):
    """`value` with each of its parts in turn replaced by something of another kind."""
    yield from (None, -1, "x", [[]])
    if isinstance(value, dict):
        for key, part in value.items():
            yield from (value | {key: copy} for copy in damaged_copies(part))


def test_damage_to_any_key_ends_in_a_weightlib_error_or_the_same_tensors(out):
    shutil.copytree(DATA / "presharded-v1", out)
    expected, refused = wl.load(out, tp_size=2, ep_size=2), 0

    def is_refused():
        try:
            assert_same(wl.load(out, tp_size=2, ep_size=2, dtype=None), expected)
        except wl.WeightlibError:
            return True
        return False

    path = out / "experts-ep0.safetensors"
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["weightlib"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for copy in damaged_copies(description):
        save_file(tensors, path, {"weightlib": json.dumps(copy)})
        refused += is_refused()
    shutil.copy(DATA / "presharded-v1" / path.name, path)
    path = out / "weightlib-shards.json"
    for copy in damaged_copies(json.loads(path.read_text())):
        path.write_text(json.dumps(copy))
        refused += is_refused()
    assert refused > 200


def test_files_of_another_rank_or_run_are_refused(tmp_path, model, out):
    save_llama(tmp_path / "second", seed=1, attention_bias=True)
    shard(tmp_path / "second", tmp_path / "other", tp_size=2)
    shard(model, out, tp_size=2)
    for wrong in (out / "dense-tp1.safetensors", tmp_path / "other/dense-tp0.safetensors"):
        shutil.copy(wrong, out / "dense-tp0.safetensors")
        with pytest.raises(wl.CheckpointError, match="another rank or another run"):
            wl.plan(out, tp_size=2)


def test_mapped_tensors_are_the_files_pages_and_writes_stay_private(model, out):
    shard(model, out, tp_size=2, layout="fused")
    expected = wl.load(model, tp_size=2, layout="fused")
    mapped = wl.load(out, tp_size=2, mmap=True)
    assert mapped.stats.bytes_read == 0
    assert_same_result(mapped, expected)
    norm = mapped["model.norm.weight"]
    if sys.platform == "linux":
        maps = [
            line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if str(out) in line
        ]
        assert any(int(start, 16) <= norm.data_ptr() < int(stop, 16) for start, stop in maps)
    del mapped
    gc.collect()
    assert not norm.zero_().any()
    assert_same(wl.load(out, tp_size=2, mmap=True), expected)
    with pytest.raises(wl.ConfigError, match="pre-sharded source"):
        wl.load(model, mmap=True)


def test_reloading_goes_both_ways(tmp_path, model, out):
    save_llama(tmp_path / "next", seed=1, attention_bias=True)
    shard(tmp_path / "next", out, tp_size=2)
    weights = wl.load(model, tp_size=2, tp_rank=1)
    weights.reload(out)
    assert_same(weights, wl.load(tmp_path / "next", tp_size=2, tp_rank=1))
    weights = wl.load(out, tp_size=2, tp_rank=1)
    weights.reload(model)
    assert_same(weights, wl.load(model, tp_size=2, tp_rank=1))


def test_from_an_fsspec_url(model, out):
    shard(model, out, tp_size=2, layout="fused", quantize="int8_channel")
    url, memory = "memory://presharded-test", fsspec.filesystem("memory")
    memory.pipe({f"{url}/{name}": data for name, data in contents(out).items()})
    try:
        assert_loads_like(url, model, tp_size=2, layout="fused", quantize="int8_channel")
        assert verify(url).ok
        with pytest.raises(wl.ConfigError, match="needs local files"):
            wl.load(url, tp_size=2, mmap=True)
    finally:
        memory.rm(url, recursive=True)


def test_load_into_fills_a_module(model, out):
    shard(model, out, tp_size=2, layout="fused")
    expected = wl.load(model, tp_size=2, tp_rank=1, layout="fused")
    module = torch.nn.ParameterDict({n.replace(".", "_"): torch.zeros_like(t) for n, t in expected.items()})
    wl.load_into(module, out, tp_size=2, tp_rank=1, rename=lambda name: name.replace(".", "_"))
    assert_same({name: module[name.replace(".", "_")].data for name in expected}, expected)


def test_callables_that_look_at_the_rank_are_run_for_each(tmp_path, out):
    class WithCallable(Decoder):
        model_types = ("presharded_test",)

        def final_norm(self):
            def split(tensor, config):
                return tensor.chunk(config.tp_size)[config.tp_rank] * (1 + config.ep_rank)

            return wl.AtomicWeight("model.norm.weight", [wl.CkptWeightInfo("model.norm.weight")], split_func=split)

    save_llama(tmp_path / "model", model_type=WithCallable.model_types[0])
    shard(tmp_path / "model", out, tp_size=2, ep_size=2)
    assert_loads_like(out, tmp_path / "model", tp_size=2, ep_size=2)


def test_format_version_1_still_opens():
    """Never write these files again: they stand for what users have on disk."""
    source, folder = DATA / "checksums-v1", DATA / "presharded-v1"
    assert len(verify(source).checksummed) == 2
    assert verify(source).ok and verify(folder).ok
    assert inspect(folder).options["ep_size"] == 2
    assert_loads_like(folder, source, tp_size=2, ep_size=2, layout="fused", quantize="int8_channel")
    weights = wl.load(folder, tp_size=2, tp_rank=1, ep_size=2, ep_rank=1)
    assert (weights.share.heads, weights.share.experts) == (range(1, 2), {0: (1,)})
    assert weights["model.layers.0.mlp.experts.down_proj.weight"].dtype == torch.int8
