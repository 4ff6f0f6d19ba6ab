"""`stage` leaves the live tensors alone, and `commit` gives what `reload` would."""

import queue
import threading

import pytest
import torch

import weightlib as wl
from tests.lora.adapters import in_memory, pair
from tests.support import tiny
from tests.sync.ranks import fresh
from weightlib.loading import staging

CONFIG = tiny.llama_config(tie_word_embeddings=True)
OLD, NEW = (tiny.llama_tensors(CONFIG, seed=seed) for seed in (0, 1))
SHARE = {"tp_size": 2, "tp_rank": 1, "layout": "fused"}
K_PROJ = "model.layers.0.self_attn.k_proj.weight"
UPDATES = {
    "folder": lambda folder: {"source": tiny.save(folder / "new", NEW, CONFIG)},
    "mapping": lambda _: {"source": NEW},
    "stream": lambda _: {"source": iter(NEW.items())},
    "part of a fused tensor": lambda _: {"source": {K_PROJ: NEW[K_PROJ]}, "partial": True},
    "adapter": lambda _: {"lora": in_memory(pair("model.layers.1.self_attn.q_proj", (32, 32)))},
}


def transposed(_, tensors):
    return {name: tensor.t() for name, tensor in tensors.items()}


def copied(weights):
    return {name: tensor.clone() for name, tensor in weights.items()}


@pytest.mark.parametrize("options", [{}, {"quantize": "int8_channel"}, {"post_process": transposed}], ids=list)
@pytest.mark.parametrize("update", UPDATES)
def test_a_commit_equals_a_reload(tmp_path, update, options):
    old = tiny.save(tmp_path / "old", OLD, CONFIG)
    staged, reloaded = (wl.load(old, **SHARE, **options) for _ in range(2))
    before, addresses = copied(staged), [tensor.data_ptr() for tensor in staged.values()]
    reloaded.reload(**UPDATES[update](tmp_path))
    pending = staged.stage(**UPDATES[update](tmp_path))
    tiny.assert_same(staged, before)
    pending.commit()
    tiny.assert_same(staged, reloaded)
    assert any(not torch.equal(staged[name], before[name]) for name in before)
    assert [tensor.data_ptr() for tensor in staged.values()] == addresses
    assert staged.stats.bytes_read == reloaded.stats.bytes_read


def test_a_failure_or_a_discard_leaves_the_old_weights_and_their_source(tmp_path):
    weights = wl.load(tiny.save(tmp_path, OLD, CONFIG), dtype="float16", **SHARE)
    before = copied(weights)
    for source in (NEW | {K_PROJ: NEW[K_PROJ] * 1e9}, list(NEW.items())[:-1]):
        with pytest.raises(wl.WeightlibError) as raised:
            weights.stage(source)
        assert not isinstance(raised.value, wl.StaleWeightsError)
    with weights.stage(NEW) as update:
        pass
    with pytest.raises(wl.ConfigError, match="already been discarded"):
        update.commit()
    tiny.assert_same(weights, before)
    tiny.assert_same(weights.reload(**UPDATES["adapter"](None)).reload(lora=None), before)


@pytest.mark.parametrize("change", [lambda w: w.reload(OLD), lambda w: w["model.norm.weight"].zero_()])
def test_an_update_is_void_once_the_weights_have_changed(change):
    weights = fresh(OLD, CONFIG, **SHARE)
    update = weights.stage(NEW)
    change(weights)
    before = copied(weights)
    with pytest.raises(wl.ConfigError, match="stage it again"):
        update.commit()
    tiny.assert_same(weights, before)


def test_a_commit_does_not_hide_what_a_later_failure_left_stale():
    weights = fresh(OLD, CONFIG, **SHARE)
    update = weights.stage({"model.norm.weight": NEW["model.norm.weight"]}, partial=True)
    with pytest.raises(wl.StaleWeightsError):
        weights.reload([(K_PROJ, NEW[K_PROJ]), ("unknown", torch.ones(1))], partial=True)
    with pytest.raises(wl.ConfigError, match="stage it again"):
        update.commit()
    tiny.assert_same(weights.reload(lora=None), fresh(OLD, CONFIG, **SHARE))


def test_a_commit_mends_stale_weights():
    weights = fresh(OLD, CONFIG, **SHARE)
    with pytest.raises(wl.StaleWeightsError):
        weights.reload(list(NEW.items())[:-1])
    weights.stage(lora=None).commit()
    tiny.assert_same(weights, fresh(OLD, CONFIG, **SHARE))


def test_too_little_memory_is_found_before_any_is_taken(monkeypatch):
    weights = fresh(OLD, CONFIG, **SHARE)
    monkeypatch.setattr(staging, "available_memory", lambda: weights.stats.bytes_kept - 1)
    with pytest.raises(wl.DeviceError, match=rf"not enough memory to stage {weights.stats.bytes_kept:,} more bytes"):
        weights.stage(NEW)
    weights.stage({K_PROJ: NEW[K_PROJ]}, partial=True).commit()
    tiny.assert_same(weights, fresh(OLD | {K_PROJ: NEW[K_PROJ]}, CONFIG, **SHARE))


@pytest.mark.parametrize("method", ["reload", "stage"])
@pytest.mark.parametrize("options", [{}, {"tp_size": 4}], ids=["a bad tensor", "a bad option"])
def test_a_failed_stream_does_not_leave_its_producer_waiting(method, options):
    pairs, handed = [("surplus", torch.ones(1)), *NEW.items(), None], queue.Queue(1)
    producer = threading.Thread(target=lambda: list(map(handed.put, pairs)), daemon=True)
    producer.start()
    with pytest.raises(wl.WeightlibError, match=r"surplus|tp_size"):
        getattr(fresh(OLD, CONFIG, **SHARE), method)(iter(handed.get, None), **options)
    producer.join(60)
    assert not producer.is_alive()
