"""Untidy but ordinary folders give the same result as a clean one."""

import codecs
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightlib as wl
from tests.checkpoint.files import (
    CONFIG,
    INDEX,
    SHARD,
    assert_same,
    edited_json,
    llama_tensors,
    safetensors_bytes,
    write_model,
)
from weightlib.checkpoint.containers.safetensors_file import DTYPES

RANK = {"tp_size": 2, "tp_rank": 1, "layout": "fused"}


@pytest.fixture
def assert_clean(tmp_path, tensors):
    expected = wl.load(write_model(tmp_path / "clean", tensors), **RANK)
    return lambda source: assert_same(wl.load(source, **RANK), expected)


_SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "two byte-order marks": lambda text: codecs.BOM_UTF8 + text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode() + b"\r\n\x1a",
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
}


@pytest.mark.parametrize("form", _SAVED_AS)
def test_json_as_windows_saves_it(model, assert_clean, form):
    for path in (model / "config.json", model / INDEX):
        path.write_bytes(_SAVED_AS[form](json.dumps(json.loads(path.read_text()), indent=2)))
    assert_clean(model)


def _renamed(**spellings):
    return {spellings.get(key, key): value for key, value in CONFIG.items()}


@pytest.mark.parametrize(
    "config",
    [
        _renamed(dtype="torch_dtype", head_dim="unrelated"),
        CONFIG | {"head_dim": None},
        _renamed(
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            hidden_size="n_embd",
            max_position_embeddings="n_positions",
            num_key_value_heads="num_kv_heads",
        ),
        {"model_type": "llama", "text_config": CONFIG},
    ],
)
def test_config_spellings(model, assert_clean, config):
    (model / "config.json").write_text(json.dumps(config))
    assert_clean(model)


def test_a_head_size_that_is_not_hidden_over_heads(tmp_path):
    tensors = llama_tensors(head_dim=12)
    weights = wl.load(write_model(tmp_path, tensors, config=CONFIG | {"head_dim": 12}), tp_size=2, tp_rank=1)
    name = "model.layers.1.self_attn.k_proj.weight"
    assert torch.equal(weights[name], tensors[name][12:])


def test_shards_with_no_index(model, assert_clean):
    (model / INDEX).unlink()
    assert_clean(model)
    for number, path in enumerate(sorted(model.glob("*.safetensors"))):
        path.rename(model / f"part {number}.safetensors")
    assert_clean(model)


_BYSTANDERS = [
    "consolidated.safetensors", "consolidated.safetensors.index.json", "consolidated.00.pth", "pytorch_model.bin",
    "pytorch_model.bin.index.json", "model.fp16.safetensors", "._model.safetensors", f"._{SHARD}", f"._{INDEX}",
    "._config.json", ".DS_Store", "optimizer.pt", "optimizer.safetensors", "scheduler.pt", "rng_state_0.pth",
    "training_args.bin", "trainer_state.json", "params.json", f"{SHARD}.incomplete",
]  # fmt: skip


@pytest.mark.parametrize(("shards", "indexed"), [(1, False), (3, False), (3, True)])
def test_other_files_are_never_opened(tmp_path, tensors, assert_clean, shards, indexed):
    folder = write_model(tmp_path / "run", tensors, shards=shards)
    if not indexed:
        (folder / INDEX).unlink(missing_ok=True)
    write_model(folder / "checkpoint-500", llama_tensors(seed=1))
    for name in _BYSTANDERS:
        (folder / name).write_bytes(b"\0\5\x16\7 not weights")
    assert_clean(folder)


@pytest.mark.parametrize("filename", ["pytorch_model.bin", "weights.pt"])
def test_trainer_files_beside_a_pickle(tmp_path, tensors, assert_clean, filename):
    folder = write_model(tmp_path / "run", tensors, suffix=".pt")
    (folder / "model.pt").rename(folder / filename)
    for name in ("optimizer.pt", "optimizer_1.bin", "scheduler.bin", "scaler.pt", "rng_state.pth", "training_args.bin"):
        (folder / name).write_bytes(b"not weights")
    assert_clean(folder)


def test_an_index_whose_shards_are_all_gone_is_a_leftover(model, tensors, assert_clean):
    for path in model.glob("*.safetensors"):
        path.unlink()
    torch.save(tensors, model / "pytorch_model.bin")
    assert_clean(model)
    (model / "pytorch_model.bin").unlink()
    save_file(tensors, model / "model.safetensors")
    assert_clean(model)


def test_an_adapter_in_the_models_folder_is_not_passed_over_in_silence(model, assert_clean, caplog):
    (model / "adapter_model.safetensors").touch()
    assert_clean(model)
    assert "lora=" in caplog.text


def test_shards_in_a_subfolder(model, assert_clean):
    (model / "shards").mkdir()
    for path in model.glob("*.safetensors"):
        path.rename(model / "shards" / path.name)
    with edited_json(model / INDEX) as index:
        index["weight_map"] = {name: f".\\shards\\{file}" for name, file in index["weight_map"].items()}
    assert_clean(model)


def test_a_hub_caches_links(tmp_path, tensors, assert_clean):
    snapshot = write_model(tmp_path / "repo" / "snapshots" / "abc", tensors)
    (tmp_path / "repo" / "blobs").mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / "repo" / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert_clean(snapshot)
    assert_clean(snapshot / "model.safetensors")


def test_forms_of_path(model, tmp_path, assert_clean, monkeypatch):
    odd = shutil.copytree(model, tmp_path / "mön modèle [模型] #1 100%?")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(model)
    for source in (odd, f"{odd}/", odd / INDEX, "~/model", ".", "../model", INDEX):
        assert_clean(source)


def test_a_plan_outlives_a_change_of_directory(model, tensors, monkeypatch):
    monkeypatch.chdir(model.parent)
    plan = wl.plan("model")
    os.chdir("/")
    assert_same(plan.run(), tensors)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.module.{name}",
        lambda name: f"_forward_module.{name}".replace(".1.", ".1._checkpoint_wrapped_module._orig_mod."),
        lambda name: name.removeprefix("model."),
    ],
)
def test_names_with_wrappers_or_without_model(tmp_path, tensors, assert_clean, rename):
    assert_clean(write_model(tmp_path / "run", {rename(name): t for name, t in tensors.items()}, shards=2))


def test_module_is_only_a_wrapper_in_front():
    assert list(wl.open_checkpoint({"module.a.module.b": torch.ones(1)})) == ["a.module.b"]


def test_leftover_buffers(tmp_path, tensors, assert_clean):
    buffers = {
        "model.rotary_emb.inv_freq": torch.ones(4),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4),
        "model.layers.1.self_attn.masked_bias": torch.tensor(-1e4),
        "model.layers.1.self_attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool).tril(),
        "model.causal_mask": torch.ones(8, 8, dtype=torch.bool).triu(),
    }
    assert_clean(write_model(tmp_path / "run", tensors | buffers))


def test_speculative_layers_that_the_config_announces(tmp_path, tensors, assert_clean):
    extra = {name: t for name, t in llama_tensors(num_hidden_layers=3).items() if ".layers.2." in name}
    extra["model.layers.2.eh_proj.weight"] = torch.ones(32, 64)
    assert_clean(write_model(tmp_path / "run", tensors | extra, config=CONFIG | {"num_nextn_predict_layers": 1}))


@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight", None])
@pytest.mark.parametrize("nested", [False, True])
def test_tied_embeddings_stored_as_either_tensor_or_both(tmp_path, tensors, absent, nested):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    expected = wl.load(write_model(tmp_path / "untied", tensors), **RANK)
    tensors.pop(absent, None)
    config = CONFIG | {"tie_word_embeddings": True}
    config = {"model_type": "llama", "text_config": config} if nested else config
    assert_same(wl.load(write_model(tmp_path / "tied", tensors, config=config), **RANK), expected)


def test_the_index_decides_between_copies_tensor_by_tensor(model, tensors, assert_clean):
    strays = {name: -tensors[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file({name: t.clone() for name, t in load_file(model / SHARD).items()} | strays, model / SHARD)
    assert_clean(model)


@pytest.mark.parametrize("padding", range(4))
def test_unaligned_data_scalars_and_empty_tensors(tmp_path, padding):
    tensors = {
        "byte": torch.tensor([7], dtype=torch.uint8),
        "matrix": torch.randn(5, 3, dtype=torch.float64),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5),
        "halves": torch.randn(3).half(),
    }
    header, data, codes = {}, b"", {dtype: code for code, dtype in DTYPES.items()}
    for name, tensor in tensors.items():
        span = [len(data), len(data := data + tensor.numpy().tobytes())]
        header[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    path = tmp_path / "odd.safetensors"
    path.write_bytes(safetensors_bytes(json.dumps(header).encode() + b" " * padding, data))
    assert_same(wl.load(path), tensors)
    cast = {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}
    assert_same(wl.load(path, dtype="float32"), cast)


def test_contents_decide_the_format(tmp_path, tensors, assert_clean):
    assert_clean(write_model(tmp_path / "a", tensors, suffix=".bin", save=save_file))
    assert_clean(write_model(tmp_path / "b", tensors, save=torch.save))


def test_tensors_in_memory(tensors, assert_clean):
    source = {f"module.{name}": torch.nn.Parameter(t.t().contiguous().t()) for name, t in tensors.items()}
    assert_clean(wl.open_checkpoint(source, config=CONFIG))
    loaded = wl.load(source)
    assert_same(loaded, tensors)
    assert loaded["model.norm.weight"].data_ptr() != source["module.model.norm.weight"].data_ptr()
