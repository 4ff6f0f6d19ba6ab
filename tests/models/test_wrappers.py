"""Multimodal models: the language model is cut, and the towers are loaded whole or left out."""

from functools import cache

import pytest
import torch

import weightlib as wl
from tests.models.stored import assert_same_fused, in_memory, read
from tests.support.forward import assert_forward_matches
from tests.support.models import build, tiny_config
from tests.support.tiny import assert_same

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = VISION | {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN3_VISION = QWEN_VISION | {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
WRAPPERS = {
    "llava": (tiny_config("llama"), PATCHES | {"model_type": "clip_vision_model"}),
    "llava_next": (tiny_config("mistral"), PATCHES | {"model_type": "clip_vision_model"}),
    "mistral3": (tiny_config("mistral"), PATCHES | {"model_type": "pixtral"}),
    "gemma3": (tiny_config("gemma3_text"), PATCHES),
    "paligemma": (tiny_config("gemma2"), PATCHES | {"model_type": "siglip_vision_model"}),
    "idefics3": (tiny_config("llama"), PATCHES),
    "qwen2_5_vl": (tiny_config("qwen2", model_type="qwen2_5_vl_text", **MROPE), QWEN_VISION | {"out_hidden_size": 32}),
    "qwen3_vl": (tiny_config("qwen3", model_type="qwen3_vl_text"), QWEN3_VISION),
    "qwen3_vl_moe": (tiny_config("qwen3_moe", model_type="qwen3_vl_moe_text", tie_word_embeddings=False), QWEN3_VISION),
    "qwen3_5": (tiny_config("qwen3_5_text"), QWEN3_VISION),
    "qwen3_5_moe": (tiny_config("qwen3_5_moe_text"), QWEN3_VISION),
}


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    @cache
    def get(name):
        text, vision = WRAPPERS[name]
        model = build({"model_type": name, "text_config": dict(text), "vision_config": dict(vision)})
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        return model, folder

    return get


def towers(tensors):
    return {k: t for k, t in tensors.items() if any(w in k for w in ("vis", "projector", "connector", "image"))}


@pytest.mark.parametrize("name", WRAPPERS)
def test_logits(wrapped, name):
    assert_forward_matches(*wrapped(name), tp_size=4, pp_size=2)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_names_of_the_saved_and_of_the_live_model_give_the_same(wrapped, name):
    model, folder = wrapped(name)
    tensors, config = read(folder)
    assert_same(wl.load(folder), tensors)
    assert_same_fused(in_memory(model.state_dict(), config), folder, vision=False)


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_towers_are_whole_on_the_first_stage_or_left_out(wrapped, name, layout):
    folder = wrapped(name)[1]
    expected = towers(read(folder)[0])
    options = {"tp_size": 2, "tp_rank": 1, "pp_size": 2, "layout": layout}
    weights, text = wl.load(folder, **options), wl.load(folder, vision=False, **options)
    assert expected
    assert_same(weights, dict(text) | expected)
    assert not towers(text) and not towers(wl.load(folder, pp_rank=1, **options))
    assert weights.stats.bytes_read - text.stats.bytes_read == sum(t.nbytes for t in expected.values())


def test_the_flat_config_of_the_first_qwen_vl_releases(wrapped):
    folder = wrapped("qwen2_5_vl")[1]
    tensors, config = read(folder)
    flat = config.pop("text_config") | config
    assert "visual.merger.ln_q.weight" in tensors and "model.norm.weight" in tensors
    assert_same_fused(in_memory(tensors, flat), folder)


def test_qwen3_vl_moe_as_released_has_transposed_stacks(wrapped):
    model, folder = wrapped("qwen3_vl_moe")
    tensors = {name: t.mT if ".experts." in name else t for name, t in model.state_dict().items()}
    config = read(folder)[1]
    assert_same_fused(in_memory(tensors, config | {"transformers_version": "4.57.0.dev0"}), folder)
    assert_same_fused(in_memory(tensors, config), folder)


def test_an_unknown_tensor_under_the_root_of_a_known_wrapper(wrapped):
    tensors, config = read(wrapped("llava")[1])
    for name in ("language_model.model.value_head.weight", "language_model.lm_head.bias"):
        with pytest.raises(wl.CheckpointError, match=rf"{name} .* is unexpected"):
            wl.plan(in_memory(tensors | {name: torch.ones(66)}, config))


@pytest.mark.parametrize("around", ["llm.", "model.thinker.", "language_model."])
def test_the_root_and_what_lies_outside_it_may_have_any_name(saved, around):
    folder = saved("llama")[1]
    text, config = read(folder)
    eyes = {name: torch.randn(4, 4) for name in ("eyes.layers.0.w", "eyes.layers.1.attn.bias", "model.ears", "bridge")}
    source = in_memory({around + k: t for k, t in text.items()} | eyes, {"model_type": "acme", "llm_config": config})
    assert_same(wl.load(source), {around + k: t for k, t in text.items()} | eyes)
    assert_same_fused(source, folder, vision=False)
    options = {"tp_size": 2, "pp_size": 2, "layout": "fused"}
    assert_same(wl.load(source, **options), dict(wl.load(folder, **options)) | eyes)
    assert not eyes.keys() & wl.load(source, pp_rank=1, **options).keys()
    assert not eyes.keys() & wl.load(source, vision=False).keys()


def test_a_tower_in_a_model_that_has_none(saved):
    tensors, config = read(saved("llama")[1])
    with pytest.raises(wl.CheckpointError, match=r"vision_tower\.weight .* is unexpected"):
        wl.plan(in_memory(tensors | {"vision_tower.weight": torch.ones(2)}, config))


def test_an_unknown_wrapper_is_cut_only_if_every_tensor_is_understood(wrapped):
    folder = wrapped("llava")[1]
    tensors, config = read(folder)
    config |= {"model_type": "acme_vl", "architectures": ["AcmeVLForConditionalGeneration"]}
    assert_same_fused(in_memory(tensors, config), folder)
    tensors["language_model.model.layers.0.cross_attn.weight"] = torch.ones(32, 32)
    assert_same(wl.load(in_memory(tensors, config)), tensors)
    with pytest.raises(wl.CheckpointError, match=r"cross_attn\.weight .* is unexpected"):
        wl.plan(in_memory(tensors, config), tp_size=2)
