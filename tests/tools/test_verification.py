import hashlib
import json

import pytest
import torch
import torch.utils.serialization.config

import weightlib as wl
from tests.support.hub_server import running_hub
from tests.support.samples import sample
from tests.support.tiny import llama_config, llama_tensors, save
from tests.tools.helpers import contents, edit_json, save_adapter
from weightlib.tools import scans, shard, verify

UP = "model.layers.1.mlp.up_proj.weight"
SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(scans, "_SLAB_BYTES", 1000)


def flipped(data):
    """The lowest bit of a float32 near the end, which no look at the values could notice."""
    return data[:-400] + bytes([data[-400] ^ 1]) + data[-399:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((20, 3), float("nan"), "NaN in 1 of its 1,536"),
        ((47,), float("-inf"), "infinity in 32 of"),
        ((0, 0), -2048, "magnitude 2048, over max_abs=100"),
        (slice(10, None), 0, "zero-filled tail (1,216 of"),
        (slice(None), 0, "zero-filled tail (1,536 of"),
    ],
)
def test_bad_values_are_found_and_named(tmp_path, dtype, place, value, message):
    tensors = llama_tensors(llama_config(), dtype)
    tensors[UP][place] = value
    found = verify(save(tmp_path, tensors, llama_config()), max_abs=100, write_manifest=True)
    (problem,) = found.problems
    assert not found.ok and problem.startswith(UP) and message in problem
    assert not (tmp_path / "weightlib-checksums.json").exists()


def test_nan_in_eight_bits_and_in_memory():
    tensors = {"x": torch.tensor([1.0, float("nan")]).to(torch.float8_e4m3fn), "ids": torch.arange(5)}
    assert [problem[:9] for problem in verify(tensors).problems] == ["x has NaN"]


@pytest.mark.parametrize("count", [100, 5000])
def test_a_file_whose_end_never_arrived(model, count):
    (model / SHARD).write_bytes((model / SHARD).read_bytes()[:-count] + bytes(count))
    assert all("zero-filled" in problem and SHARD in problem for problem in verify(model).problems)
    assert not verify(model).ok and verify(model, zero_tails=False).ok


def test_zero_biases_and_a_padded_vocabulary_are_fine(tmp_path):
    config = llama_config(attention_bias=True)
    tensors = llama_tensors(config)
    tensors["model.layers.0.self_attn.q_proj.bias"].zero_()
    tensors["lm_head.weight"][60:] = 0
    assert verify(save(tmp_path, tensors, config)).problems == ()


@pytest.mark.parametrize("name", ["gptq-int4-asym-edge", "ct-w4a16-asym", "ct-nvfp4", "bnb-nf4-dq", "lora-dora"])
def test_producers_files_pass(name):
    found = verify(sample(name))
    assert found.problems == () and found.tensors


def test_missing_tensors_and_short_files_are_problems_and_a_missing_source_is_an_error(tmp_path, model):
    tensors = llama_tensors(llama_config())
    del tensors[UP]
    assert f"{UP} is missing" in verify(save(tmp_path / "partial", tensors, llama_config())).problems[0]
    (model / SHARD).write_bytes((model / SHARD).read_bytes()[:-1])
    assert "truncated" in verify(model).problems[0]
    with pytest.raises(wl.CheckpointError, match="does not exist"):
        verify(tmp_path / "nowhere")


def test_a_written_manifest_finds_a_flipped_bit_and_is_not_written_over_it(model):
    expected = {name: hashlib.sha256(data).hexdigest() for name, data in contents(model).items()}
    assert verify(model).checksummed == ()
    manifest = verify(model, write_manifest=True).manifest
    with open(manifest) as file:
        assert {name: entry["sha256"] for name, entry in json.load(file)["files"].items()} == expected
    assert verify(model).ok and wl.load(model)
    (model / SHARD).write_bytes(flipped((model / SHARD).read_bytes()))
    for source, options in [(model, {"write_manifest": True}), (model, {}), (model / SHARD, {})]:
        assert any(f"{SHARD} fails its checksum" in problem for problem in verify(source, **options).problems)


def test_a_manifest_kept_elsewhere_must_cover_the_weights(tmp_path, model):
    before, manifest = contents(model), tmp_path / "sums.json"
    verify(model, manifest=manifest, write_manifest=True)
    assert contents(model) == before and len(verify(model, manifest=manifest).checksummed) == 4
    edit_json(manifest, lambda value: value["files"].pop(SHARD))
    assert "not in the manifest" in verify(model, manifest=manifest).problems[0]


def test_adapters_and_presharded_folders(tmp_path, model):
    adapter = save_adapter(tmp_path / "adapter", {"lm_head": (66, 32)})
    assert verify(adapter, write_manifest=True).ok and len(verify(adapter).checksummed) == 2
    out = tmp_path / "out"
    shard(model, out, tp_size=2, layout="fused")
    assert verify(out).ok
    (out / "dense-tp0.safetensors").unlink()
    (out / "dense-tp1.safetensors").write_bytes(flipped((out / "dense-tp1.safetensors").read_bytes()))
    missing, changed = verify(out).problems
    assert "tp0.safetensors is missing" in missing and "tp1.safetensors fails its checksum" in changed


def test_the_hubs_hashes_find_a_damaged_cache(tmp_path, model):
    with running_hub(tmp_path / "cache") as hub:
        hub.commit("acme/tiny", model)
        found = verify("acme/tiny")
        assert found.ok and len(found.checksummed) == 2
        (cached,) = (tmp_path / "cache").rglob(SHARD)
        cached.write_bytes(flipped(cached.read_bytes()))
        (problem,) = verify("acme/tiny").problems
        assert "its source records" in problem


@pytest.mark.parametrize("has_crc", [True, False])
def test_a_flipped_bit_in_a_zip_archive(tmp_path, has_crc):
    with torch.utils.serialization.config.patch({"save.compute_crc32": has_crc}):
        torch.save({"a": torch.full((2 << 20,), 1.5), "b": torch.ones(3)}, path := tmp_path / "pytorch_model.bin")
    assert verify(tmp_path).ok
    data = bytearray(path.read_bytes())
    data[6 << 20] ^= 1
    path.write_bytes(data)
    assert ["fails its CRC-32" in problem for problem in verify(tmp_path).problems] == [True] * has_crc
