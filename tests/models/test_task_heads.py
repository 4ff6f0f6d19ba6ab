"""Decoders under other heads than a language model's, or under none."""

import pytest
import torch
import transformers

import weightlib as wl
from tests.lora import adapters
from tests.models.stored import in_memory, read
from tests.support import tiny
from tests.support.tiny import assert_same

CONFIG = tiny.llama_config(architectures=["LlamaForCausalLM"])
TENSORS = tiny.llama_tensors(CONFIG)
HEAD = "lm_head.weight"
BODY = {name: tensor for name, tensor in TENSORS.items() if name != HEAD}
HIDDEN = CONFIG["hidden_size"]
FUSED = {"layout": "fused", "tp_size": 2, "tp_rank": 1}


def fused_body():
    return {name: t for name, t in wl.load(in_memory(TENSORS, CONFIG), **FUSED).items() if name != HEAD}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_transformers_task_models_keep_their_heads_whole(tmp_path, task, is_tied):
    config = transformers.LlamaConfig(**tiny.llama_config(tie_word_embeddings=is_tied))
    getattr(transformers, f"LlamaFor{task}")(config).save_pretrained(tmp_path)
    stored, _ = read(tmp_path)
    assert_same(wl.load(tmp_path), stored)
    heads = {name: tensor for name, tensor in stored.items() if name.startswith(("score", "qa_outputs"))}
    share = wl.load(tmp_path, **FUSED)
    assert share.keys() == fused_body().keys() | heads.keys()
    assert_same({name: share[name] for name in heads}, heads)
    assert not heads.keys() & wl.load(tmp_path, pp_size=2, pp_rank=0).keys()
    assert heads.keys() <= wl.load(tmp_path, pp_size=2, pp_rank=1).keys()


@pytest.mark.parametrize("head", ["score.weight", "v_head.summary.weight", "value_head.weight", "score.0.weight"])
def test_a_causal_config_over_a_reward_head(head):
    extra = {head: torch.randn(1, HIDDEN)}
    assert_same(wl.load(in_memory(BODY | extra, CONFIG)), BODY | extra)
    assert_same(wl.load(in_memory(BODY | extra, CONFIG), **FUSED), fused_body() | extra)


def test_a_value_head_beside_a_trainers_prefix():
    extra = {"v_head.summary.weight": torch.randn(1, HIDDEN)}
    saved = {f"pretrained_model.{name}": tensor for name, tensor in TENSORS.items()} | extra
    expected = dict(wl.load(in_memory(TENSORS, CONFIG), **FUSED)) | extra
    assert_same(wl.load(in_memory(saved, CONFIG), **FUSED), expected)


def test_another_class_may_call_its_head_anything():
    extra = {"regression_layer.weight": torch.randn(3, HIDDEN), "reward_transform_matrix": torch.eye(3)}
    source = in_memory(BODY | extra, CONFIG | {"architectures": ["LlamaForRewardModelWithGating"]})
    assert_same(wl.load(source, **FUSED), fused_body() | extra)
    with pytest.raises(wl.CheckpointError, match=r"regression_layer\.weight.*unexpected"):
        wl.plan(in_memory(TENSORS | extra, CONFIG), **FUSED)


def test_a_classifier_with_parts_that_no_family_knows_still_loads_whole():
    stored = BODY | {"model.layers.0.adapter.weight": torch.ones(2), "score.weight": torch.ones(1, HIDDEN)}
    config = CONFIG | {"architectures": ["LlamaForSequenceClassification"]}
    for tensors in (stored, {f"net.{name}": tensor for name, tensor in stored.items()}):
        assert_same(wl.load(in_memory(tensors, config)), tensors)
    with pytest.raises(wl.CheckpointError, match=r"adapter\.weight.*unexpected"):
        wl.plan(in_memory(stored, config), tp_size=2)


def test_an_embedding_model_that_was_saved_through_the_base_class():
    bare = {name.removeprefix("model."): tensor for name, tensor in BODY.items()}
    assert_same(wl.load(in_memory(bare, CONFIG)), bare)
    assert_same(wl.load(in_memory(bare, CONFIG), **FUSED), fused_body())
    with pytest.raises(wl.CheckpointError, match="lm_head"):
        wl.load_into(transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG)), in_memory(bare, CONFIG))


def test_a_lost_head_names_the_way_through():
    with pytest.raises(wl.CheckpointError, match=r"lm_head\.weight is missing.*ignore="):
        wl.plan(in_memory(BODY, CONFIG))


@pytest.mark.parametrize("options", [{}, FUSED], ids=str)
@pytest.mark.parametrize("task", ["SequenceClassification", "ConditionalGeneration"])
def test_a_multimodal_models_head_is_no_tower(task, options):
    config = {"model_type": "llava", "architectures": [f"LlavaFor{task}"], "text_config": CONFIG}
    towers = {"vision_tower.fc.weight": torch.ones(2, 2), "vision_head.weight": torch.ones(2, 2)}
    text = {f"language_model.{name}": tensor for name, tensor in TENSORS.items()}
    source = in_memory(text | towers | {"score.weight": torch.ones(1, HIDDEN)}, config)
    assert wl.load(source, **options).keys() - wl.load(source, vision=False, **options).keys() == towers.keys()
    assert ["score.weight" in wl.load(source, pp_size=2, pp_rank=n, **options) for n in (0, 1)] == [False, True]


@pytest.mark.parametrize("tower", ["vision_tower.fc.weight", "model.vision_tower.fc.weight"])
def test_a_tower_does_not_pass_for_a_head(tower):
    source = in_memory(BODY | {tower: torch.ones(2, 2)}, CONFIG | {"architectures": ["LlamaForEmbedding"]})
    with pytest.raises(wl.ConfigError, match=r"vision=False.*ignore="):
        wl.plan(source, vision=False)
    assert_same(wl.load(source, ignore="vision_tower"), BODY)


def test_a_reward_model_that_is_named_like_a_base_model():
    extra = {"regression_layer.weight": torch.randn(3, HIDDEN)}
    source = in_memory(BODY | extra, CONFIG | {"architectures": ["LlamaRewardModel"]})
    assert_same(wl.load(source, **FUSED), fused_body() | extra)


def test_an_adapters_head_that_the_model_lacks_can_be_ignored():
    factors = adapters.pair(adapters.Q, (HIDDEN, HIDDEN))
    source, adapter = in_memory(TENSORS, CONFIG), adapters.in_memory(factors | {"score.weight": torch.ones(1, HIDDEN)})
    with pytest.raises(wl.AdapterError, match=r"score\.weight.*ignore="):
        wl.plan(source, lora=adapter)
    assert_same(wl.load(source, lora=adapter, ignore="^score"), wl.load(source, lora=adapters.in_memory(factors)))
    assert wl.load_lora(source, {"a": adapter}, ignore="^score")["a"]
