"""What the plugins share, under an engine that is small enough for every test run."""

from types import SimpleNamespace

import pytest
import torch

import weightlib as wl
from tests.integrations.engines import TensorParallelLlama
from tests.support.samples import sample
from tests.support.tiny import assert_same, llama_config, llama_tensors, save, save_llama
from weightlib.integrations.plugin.engine import Engine
from weightlib.integrations.plugin.serving import CheckedUpdate, load_model

V_PROJ = "model.layers.1.self_attn.v_proj.weight"


class Deriving(TensorParallelLlama):
    """Like an engine's model, it also writes outside its parameters, and takes several steps for some of them."""

    def __init__(self, tensors, dtype=torch.float32):
        super().__init__({name: tensor.shape for name, tensor in tensors.items()}, 0, 1, dtype)
        self.derived, self.loads = torch.zeros(()), 0

    def load_weights(self, weights):
        self.held["model/norm/weight"].data.zero_()
        super().load_weights(pair for pair in weights if "inv_freq" not in pair[0])
        self.derived.copy_(self.held["model/norm/weight"].sum())
        self.loads += 1

    def values(self):
        return {name.replace("/", "."): tensor.detach().clone() for name, tensor in self.held.items()}


class Small(Engine):
    name, override_flag = "Small", "--override"

    def __init__(self, folder, dtype=torch.float32, sees_whole_model=True, **extra):
        super().__init__(None, SimpleNamespace(dtype=dtype, hf_config=None, hf_text_config=None), extra)
        self._folder, self._sees_whole_model = folder, sees_whole_model

    def primary_source(self, model):
        return SimpleNamespace(model_or_path=str(self._folder), revision=None, allow_patterns_overrides=None)

    def load_weights(self, model, pairs, run, plan):
        return model.load_weights(pairs)

    def unintended(self, model, gaps):
        return gaps

    def updating_groups(self):
        return [], self._sees_whole_model

    def local_ranks(self):
        return 1

    is_draft = fetches_itself = fetch = undo_post_processing = process_group = lambda *_: None


@pytest.fixture
def model(tmp_path):
    model = Deriving(save_llama(tmp_path / "old"))
    load_model(Small(tmp_path / "old"), model)
    return model


@pytest.fixture
def new():
    return llama_tensors(llama_config(), seed=1)


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(V_PROJ), "v_proj/weight was not filled"),
        (lambda tensors: tensors.update(stray=torch.ones(2)), "refused the checkpoint at stray"),
        (lambda tensors: tensors.update({V_PROJ: torch.ones(2, 2)}), f"refused the checkpoint at {V_PROJ}"),
    ],
)
def test_a_refused_update_changes_nothing(model, new, tmp_path, change, message, trace):
    before, derived = model.values(), model.derived.clone()
    change(new)
    with pytest.raises(wl.CheckpointError, match=message):
        CheckedUpdate(Small(save(tmp_path / "new", new, llama_config()), trace=trace), model)
    assert_same(model.values(), before)
    assert (model.derived, model.loads) == (derived, 1)


@pytest.mark.parametrize("spare", [{}, {"inv_freq": torch.ones(2)}], ids=["alike", "rehearsed"])
def test_an_update_changes_nothing_until_it_is_written(model, new, tmp_path, spare):
    before = model.values()
    update = CheckedUpdate(Small(save(tmp_path / "new", new | spare, llama_config())), model)
    assert_same(model.values(), before)
    assert_same(dict(update), new | spare)
    assert len(update.write().traced) == len(new)
    assert_same(model.values(), new)
    assert (model.derived, model.loads) == (new["model.norm.weight"].sum(), 2)


def test_a_tensor_of_another_size_is_refused_though_the_engine_would_cut_it(new, tmp_path):
    class Cutting(Deriving):
        def load_weights(self, weights):
            super().load_weights((name, tensor[:16] if name == V_PROJ else tensor) for name, tensor in weights)

    model = Cutting(new)
    load_model(Small(save(tmp_path / "old", new)), model)
    with pytest.raises(wl.CheckpointError, match=r"is \[32, 32\] .* but was \[16, 32\]"):
        CheckedUpdate(Small(save(tmp_path / "new", new | {V_PROJ: torch.ones(32, 32)})), model)


def test_a_tensor_that_only_another_rank_would_miss_is_refused(new, tmp_path):
    class FirstStage(Deriving):
        def load_weights(self, weights):
            super().load_weights(pair for pair in weights if ".layers.1." not in pair[0])

    model = FirstStage({name: tensor for name, tensor in new.items() if ".layers.1." not in name})
    load_model(Small(save(tmp_path / "whole", new, llama_config())), model)
    del new[V_PROJ]
    with pytest.raises(wl.CheckpointError, match=f"lacks {V_PROJ}"):
        CheckedUpdate(Small(save(tmp_path / "short", new, llama_config()), sees_whole_model=False), model)


def test_a_merge_is_rounded_once_and_the_rest_not_at_all():
    base, lora = sample("base-llama"), sample("lora-qv")
    stored, merged = wl.load(base), wl.load(base, lora=lora, dtype="float16")
    model = Deriving(stored)
    assert not load_model(Small(base, torch.float16, lora=lora), model).fallbacks
    expected = {name: (merged if "q_proj" in name or "v_proj" in name else stored)[name].float() for name in stored}
    assert_same(model.values(), expected)


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"group": "dp"}, '"tp", "world"'), ({"group": "tp", "trace": False}, "only a traced"), ({"dtype": 1}, "decides")],
)
def test_bad_settings(extra, message):
    with pytest.raises(wl.ConfigError, match=message):
        Engine.__init__(Small(""), None, None, extra)
