"""What trainers and merge tools leave in an index, or beside the shards."""

import pytest
import torch

import weightlib as wl
from tests.checkpoint.files import CONFIG, INDEX, SHARD, assert_same, edited_json, refused, write_model
from weightlib import tools
from weightlib.integrations import iter_weights


def list_in_index(model, name, filename=SHARD):
    with edited_json(model / INDEX) as index:
        index["weight_map"][name] = filename


@pytest.mark.parametrize("filename", [SHARD, "mtp.safetensors"])
def test_an_entry_that_is_left_out_anyway(model, tensors, tmp_path, filename):
    list_in_index(model, "mtp.fc.weight", filename)
    with edited_json(model / "config.json") as config:
        config["mtp_num_hidden_layers"] = 1
    weights = wl.load(model)
    assert_same(weights, tensors)
    weights.reload(model, partial=True)
    assert_same(dict(iter_weights(model)), tensors)
    assert tools.verify(model).ok and tools.shard(model, tmp_path / "out", tp_size=2).complete


@pytest.mark.parametrize("filename", [SHARD, "extra.safetensors"])
@pytest.mark.parametrize("family", [None, "none"])
def test_any_other_entry_must_be_ignored_by_name(model, tensors, filename, family):
    weights = wl.load(model, family=family)
    list_in_index(model, "model.layers.0.mlp.up_proj.bias", filename)
    attempts = [wl.plan, lambda *args, **options: list(iter_weights(*args, **options))]
    for attempt in attempts:
        with refused(filename):
            attempt(model, family=family)
    with refused(filename):
        weights.reload(model, partial=True)
    assert not tools.verify(model).ok
    assert_same(wl.load(model, family=family, ignore=[r"up_proj\.bias"]), tensors)


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_entry_for_a_head_that_was_not_saved(tmp_path, tensors, is_tied):
    del tensors["lm_head.weight"]
    model = write_model(tmp_path / "tied", tensors, shards=3, config=CONFIG | {"tie_word_embeddings": is_tied})
    list_in_index(model, "lm_head.weight")
    if is_tied:
        assert_same(wl.load(model), tensors)
    else:
        with refused("lists 'lm_head.weight'"):
            wl.plan(model)


@pytest.mark.parametrize(
    "extra", ["adapter_0.pt", "recipe_state.pt", "0000100_adapters.safetensors", "extra_state_world_size_8_rank_0.pt"]
)
def test_a_trainers_other_files(tmp_path, tensors, caplog, extra):
    (tmp_path / "alone").mkdir()
    write_model(tmp_path, tensors, shards=2, stem="hf_model", suffix=".pt")
    (tmp_path / "hf_model.pt.index.json").unlink()
    for folder in (tmp_path, tmp_path / "alone"):
        torch.save({"a": torch.ones(2)}, folder / extra)
    assert_same(wl.load(tmp_path), tensors)
    assert ("also holds an adapter" in caplog.text) == ("adapter" in extra)
    assert list(wl.load(tmp_path / "alone")) == ["a"]


@pytest.mark.parametrize("key", ["quantization", "quantization_config"])
def test_mlx_weights_are_named(tmp_path, tensors, key):
    module = "model.layers.0.mlp.up_proj"
    rows = len(tensors[f"{module}.weight"])
    tensors[f"{module}.weight"] = torch.zeros(rows, 4, dtype=torch.uint32)
    tensors |= {f"{module}.{part}": torch.ones(rows, 1) for part in ("scales", "biases")}
    model = write_model(tmp_path, tensors, config=CONFIG | {key: {"group_size": 32, "bits": 4}})
    with refused("MLX", "family='none'") as caught:
        wl.plan(model)
    assert "quant_method" not in str(caught.value)
    assert_same(wl.load(model, family="none"), tensors)
