"""Damaged or ambiguous checkpoints are refused from their headers, before any data is read."""

import os

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.checkpoint.files import (
    CONFIG,
    INDEX,
    SHARD,
    assert_same,
    edited_json,
    llama_tensors,
    read_tensor,
    refused,
    write_model,
)
from weightlib.checkpoint import open_adapter_files
from weightlib.errors import CheckpointError, ConfigError, ReadError

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
HTML = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"
NAME = "model.layers.1.mlp.up_proj.weight"

_DAMAGE = {
    "is truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "is truncated: it has 20 bytes": lambda path: os.truncate(path, 20),
    "only 3 bytes": lambda path: os.truncate(path, 3),
    "is empty": lambda path: path.write_bytes(b""),
    "is missing": lambda path: path.unlink(),
    "dangling link": lambda path: (path.unlink(), path.symlink_to("../blobs/gone")),
    "Git LFS pointer": lambda path: path.write_bytes(LFS_POINTER),
    "HTML page": lambda path: path.write_bytes(HTML),
    "begins with zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "not a regular file": lambda path: (path.unlink(), os.mkfifo(path)),
    "last 2 bytes": lambda path: path.write_bytes(path.read_bytes() + b"\r\n"),
    "not a safetensors or PyTorch file": lambda path: path.write_bytes(b"Entry not found"),
}


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("cause", _DAMAGE)
def test_a_bad_shard_is_named_with_its_cause(model, cause, indexed):
    if not indexed:
        (model / INDEX).unlink()
    _DAMAGE[cause](model / SHARD)
    with refused(model / SHARD, cause, error=CheckpointError):
        wl.plan(model)


def test_all_bad_shards_are_listed_together(model):
    for path, cause in zip(sorted(model.glob("*.safetensors")), ["is empty", "is missing", "HTML page"], strict=True):
        _DAMAGE[cause](path)
    with refused("3 problems", "is empty", "is missing", "HTML page"):
        wl.plan(model)


@pytest.mark.parametrize("filename", ["config.json", INDEX])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (HTML, "HTML page"),
        (b'{"a": 1,\n}', "line 2"),
        (b"[]", "JSON object"),
        (b'{"a": "caf\xe9"}', "UTF-8"),
        (b'{"a": 1, "a": 2}', "'a' is given twice"),
        (None, "dangling link"),
    ],
)
def test_bad_json(model, filename, contents, cause):
    (model / filename).unlink()
    (model / filename).symlink_to("gone") if contents is None else (model / filename).write_bytes(contents)
    with refused(filename, cause):
        wl.plan(model)


def test_missing_misshapen_and_unexpected_tensors_are_listed_together(tmp_path, tensors):
    tensors["model.layers.1.mlp.up_porj.weight"] = tensors.pop(NAME)
    tensors["model.norm.weight"] = torch.ones(31)
    with refused(NAME, "did you mean", "up_porj", "model.norm.weight", "31", error=CheckpointError):
        wl.plan(write_model(tmp_path, tensors))


@pytest.mark.parametrize("layers", [1, 3])
def test_more_or_fewer_layers_than_the_config_says(tmp_path, tensors, layers):
    with refused("2 layers", f"num_hidden_layers={layers}"):
        wl.plan(write_model(tmp_path, tensors, config=CONFIG | {"num_hidden_layers": layers}))


def test_listed_in_the_index_but_not_in_its_shard(model):
    with edited_json(model / INDEX) as index:
        index["weight_map"] |= {"lm_head.weight": SHARD, "model.embed_token.weight": SHARD.replace("2", "1")}
    with refused("'lm_head.weight'", "it is in", "did you mean 'model.embed_tokens.weight'"):
        wl.plan(model)


def test_a_tensor_that_the_index_leaves_out_is_not_lost(model, tensors):
    with edited_json(model / INDEX) as index:
        del index["weight_map"][NAME]
    assert_same(wl.load(model), tensors)


@pytest.mark.parametrize(("stem", "suffix"), [("model", ".safetensors"), ("pytorch_model", ".bin")])
def test_a_stale_file_beside_an_index(tmp_path, tensors, stem, suffix):
    stale, single = llama_tensors(seed=1), stem + suffix
    write_model(tmp_path, stale, stem=stem, suffix=suffix)
    write_model(tmp_path, tensors, shards=2, stem=stem, suffix=suffix)
    with refused(f"{single}.index.json and {single}", "Pass the wanted file or index as the source"):
        wl.plan(tmp_path)
    assert_same(wl.load(tmp_path / single), stale)
    assert_same(wl.load(tmp_path / f"{single}.index.json"), tensors)
    (tmp_path / f"{single}.index.json").unlink()
    with refused("2 sets", single, "00001-of-00002"):
        wl.plan(tmp_path)


def test_some_other_safetensors_beside_a_pickled_model(tmp_path, tensors):
    write_model(tmp_path, tensors, stem="pytorch_model", suffix=".bin")
    save_file({"w": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    assert_same(wl.load(tmp_path), tensors)
    save_file({"w": torch.ones(1)}, tmp_path / "value_head.safetensors")
    with refused("value_head.safetensors and pytorch_model.bin"):
        wl.plan(tmp_path)


def test_the_parent_of_the_wanted_folder(model):
    with refused("has no weights", f"such as {model}"):
        wl.plan(model.parent)


def test_a_name_that_a_checkpoint_lacks(model):
    checkpoint = wl.open_checkpoint(model)
    assert checkpoint.get("lm_head.wieght") is None
    with refused("did you mean 'lm_head.weight'", error=KeyError):
        checkpoint["lm_head.wieght"]


def test_shards_of_an_earlier_save(model):
    newer = llama_tensors(seed=1)
    write_model(model, newer, shards=2)
    with refused(INDEX, "model-00001-of-00003.safetensors to model-00003-of-00003.safetensors"):
        wl.plan(model)
    (model / SHARD).unlink()
    assert_same(wl.load(model), newer)


def test_duplicate_names_with_no_index(tmp_path, tensors):
    write_model(tmp_path, tensors)
    save_file({NAME: -tensors[NAME]}, tmp_path / "patch.safetensors")
    with refused(NAME, "model.safetensors", "patch.safetensors"):
        wl.plan(tmp_path)
    (tmp_path / "config.json").unlink()
    with refused(NAME, "model.safetensors", "patch.safetensors"):
        wl.plan(tmp_path)


def test_pieces_are_in_natural_file_order(tmp_path):
    for number in range(12):
        torch.save({"module.w": torch.tensor(number)}, tmp_path / f"consolidated.{number}.pth")
    checkpoint = wl.open_checkpoint(tmp_path)
    assert [(piece.name, int(read_tensor(piece))) for piece in checkpoint.pieces["w"]] == [("w", n) for n in range(12)]
    assert checkpoint["w"][:3] == checkpoint.pieces["w"][0][:3]


def test_names_that_differ_only_by_a_wrapper():
    with refused("'w'", "'module.w'"):
        wl.plan({"w": torch.ones(1), "module.w": torch.ones(1)})


@pytest.mark.parametrize("entry", ["../{}", "a/../../{}", "..\\{}", "{absolute}", "C:\\{}", "s3://b/{}", "", "a\0"])
def test_an_index_entry_that_leaves_the_folder(model, entry):
    outside = (model / SHARD).rename(model.parent / SHARD)
    with edited_json(model / INDEX) as index:
        moved = entry.format(SHARD, absolute=outside)
        index["weight_map"] = {k: moved if file == SHARD else file for k, file in index["weight_map"].items()}
    with refused(INDEX, "outside its folder"):
        wl.plan(model)


@pytest.mark.parametrize(
    ("filename", "words"),
    [
        ("README.md", "has no weights"),
        ("model.safetensor", "did you mean 'model.safetensor'"),
        ("__0_0.distcp", ".metadata"),
        ("model.safetensors.crdownload", "Finish the download"),
    ],
)
def test_a_folder_without_weights(tmp_path, filename, words):
    (tmp_path / filename).touch()
    with refused(tmp_path, words):
        wl.plan(tmp_path)


def test_an_adapter_is_not_a_model_nor_the_reverse(model, tmp_path):
    adapter = write_model(tmp_path / "lora", {"a.lora_A.weight": torch.ones(1)}, stem="adapter_model", config=None)
    (adapter / "adapter_config.json").write_text('{"r": 1}')
    for source in (adapter, adapter / "adapter_model.safetensors"):
        with refused("LoRA adapter", "lora="):
            wl.plan(source)
        files = open_adapter_files(source)
        assert (list(files), files.config) == (["a.lora_A.weight"], None)
        assert files.read_json("adapter_config.json") == {"r": 1}
    with refused("no adapter_model.safetensors"):
        open_adapter_files(model)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "cannot be a NoneType"),
        ("", "empty string"),
        ("a\0b", "does not exist"),
        (torch.nn.Linear(1, 1), "state_dict()"),
        ({"w": [1.0]}, "'w' in the mapping of tensors is a list"),
        ({0: torch.ones(1)}, "not a string"),
        ({"w": torch.ones(1, device="meta")}, "meta device"),
        ({"w": torch.eye(2).to_sparse()}, "sparse"),
        ({}, "no tensors"),
    ],
)
def test_what_is_not_a_source(source, words):
    with refused(words):
        wl.plan(source)


def test_a_revision_is_never_ignored(model, tensors):
    for source in (model, tensors, wl.open_checkpoint(model), "memory://model"):
        with refused("revision='v2'", error=ConfigError):
            wl.plan(source, revision="v2")


def test_names_stay_text_on_a_terminal(tmp_path, tensors):
    name = "\x1b]0;title\x07\x1b[2J\nweight"
    with refused("\\x1b") as caught:
        wl.plan(write_model(tmp_path / "\x1b[31m", tensors | {name: torch.ones(1)}))
    assert str(caught.value).replace("\n", "").isprintable()


def test_a_finite_value_that_overflows_in_a_cast(tmp_path, tensors):
    tensors[NAME][3, 5] = 1e5
    with refused(NAME, "float16", error=ReadError):
        wl.load(write_model(tmp_path, tensors), dtype="float16")
