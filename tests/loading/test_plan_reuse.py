"""A reload of the same shapes and config is not planned again, and any other is."""

import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.lora.adapters import Q, in_memory, pair
from tests.support import tiny
from weightlib.planner.planner import Planner

CONFIG = tiny.llama_config()
FUSED = {"layout": "fused", "tp_size": 2, "tp_rank": 1}


def saved(folder, dtype=torch.float32, **changes):
    folder.mkdir()
    tensors = {name: torch.randn(t.shape).to(dtype) for name, t in tiny.llama_tensors(CONFIG).items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda self: made.append(None) or plan(self))
    return made


def test_the_same_shapes_reuse_the_loads_plan_even_after_its_files_are_gone(tmp_path, plans):
    first, second, third = (saved(tmp_path / name) for name in "abc")
    weights = wl.load(first, **FUSED)
    (first / "model.safetensors").unlink()
    weights.reload(second)
    weights.reload(third)
    assert len(plans) == 1
    tiny.assert_same(weights, wl.load(third, **FUSED))
    adapter = in_memory(pair(Q, tiny.llama_tensors(CONFIG)[f"{Q}.weight"].shape))
    weights.reload(lora=adapter)
    tiny.assert_same(weights, wl.load(third, lora=adapter, **FUSED))


@pytest.mark.parametrize("changes", [{"dtype": torch.bfloat16}, {"rope_theta": 5.0}], ids=str)
def test_another_dtype_or_config_is_planned_afresh(tmp_path, plans, changes):
    weights, second = wl.load(saved(tmp_path / "a"), **FUSED), saved(tmp_path / "b", **changes)
    weights.reload(second)
    assert len(plans) == 2
    tiny.assert_same(weights, wl.load(second, dtype="float32", **FUSED))


def test_a_first_source_in_memory_is_let_go(tmp_path):
    tensors = tiny.llama_tensors(CONFIG)
    weights = wl.load(wl.open_checkpoint(tensors, config=CONFIG), **FUSED)
    data = weakref.ref(tensors[f"{Q}.weight"].untyped_storage())
    del tensors
    weights.reload(saved(tmp_path / "a"))
    gc.collect()
    assert data() is None
