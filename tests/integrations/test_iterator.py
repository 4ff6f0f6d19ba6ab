import threading

import pytest
import torch

import weightlib as wl
from tests.support.samples import sample
from tests.support.tiny import assert_same, llama_config, llama_tensors, save, save_llama
from weightlib.integrations import iter_weights, iterator
from weightlib.runtime.executor import Executor


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(iterator, "BATCH_BYTES", 8000)


def test_tensors_stay_valid_after_the_iterator_and_the_files_are_gone(tmp_path):
    tensors = save_llama(tmp_path, shards=3)
    with torch.inference_mode():
        found = dict(iter_weights(tmp_path))
    for file in tmp_path.glob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    assert_same(found, tensors)
    assert len({t.untyped_storage().data_ptr() for t in found.values()}) == len(found)
    assert not any(t.is_inference() for t in found.values())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("base-llama", {"dtype": "float32"}),
        ("base-llama", {"lora": "lora-all-linear"}),
        ("base-mixtral", {"layout": "fused", "tp_size": 2, "tp_rank": 1}),
        ("gptq-int4-asym", {"dequantize": True}),
        ("bnb-nf4-dq", {"dtype": "bfloat16"}),
    ],
)
def test_options_mean_what_they_mean_to_load(name, options):
    options = {key: sample(value) if key == "lora" else value for key, value in options.items()}
    assert_same(dict(iter_weights(sample(name), **options)), wl.load(sample(name), **options))


def test_what_the_family_ignores_is_passed_on(tmp_path):
    config = llama_config()
    tensors = llama_tensors(config) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(4)}
    assert_same(dict(iter_weights(save(tmp_path, tensors, config), dtype="float32")), tensors)


def test_reading_stays_two_batches_ahead_at_most(tmp_path, monkeypatch):
    save(tmp_path, {f"t{n}": torch.ones(1000) for n in range(40)})
    made, tensors = [], Executor.tensors
    monkeypatch.setattr(Executor, "tensors", lambda e, values, d: made.extend(values) or tensors(e, values, d))
    ahead = [len(made) - taken for taken, _ in enumerate(iter_weights(tmp_path))]
    assert len(ahead) == 40 and max(ahead) <= 4


def test_closing_early_leaves_no_thread(tmp_path):
    save_llama(tmp_path)
    pairs = iter_weights(tmp_path)
    next(pairs)
    pairs.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("weightlib")]


def test_header_problems_are_raised_by_the_call(tmp_path):
    save_llama(tmp_path)
    with pytest.raises(wl.SplitError):
        iter_weights(tmp_path, tp_size=3)


def test_a_name_in_two_files_is_refused(tmp_path):
    save(tmp_path, {"a": torch.ones(2)})
    (tmp_path / "model.safetensors").rename(tmp_path / "one.safetensors")
    save(tmp_path, {"a": torch.zeros(2)})
    (tmp_path / "model.safetensors").rename(tmp_path / "two.safetensors")
    with pytest.raises(wl.CheckpointError, match="a is stored in 2 files"):
        iter_weights(tmp_path)


def test_a_file_that_changes_on_the_way_is_an_error(tmp_path):
    save_llama(tmp_path)
    pairs = iter_weights(tmp_path)
    next(pairs)
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(wl.ReadError):
        list(pairs)
