import json

import pydantic
import pytest
import torch
import transformers

import weightlib as wl
from tests.checkpoint.files import CONFIG, refused
from weightlib.checkpoint import ModelConfig
from weightlib.errors import ConfigError

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


@pytest.mark.parametrize(
    "model_type", ["llama", "gpt2", "bloom", "gptj", "mpt", "opt", "gemma3", "llava", "mixtral", "qwen3_moe", "t5"]
)
def test_sizes_equal_transformers(model_type):
    reference = transformers.AutoConfig.for_model(model_type)
    text = reference.get_text_config()
    config = ModelConfig.from_dict(json.loads(reference.to_json_string(use_diff=False)))
    assert (config.model_type, config.text_model_type) == (model_type, text.model_type)
    assert [getattr(config, size) for size in _SIZES] == [getattr(text, size) for size in _SIZES]
    assert config.head_dim == (getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)


@pytest.mark.parametrize(
    ("raw", "field", "value"),
    [
        ({"n_embed": 64}, "hidden_size", 64),
        ({"hidden_size": 64.0}, "hidden_size", 64),
        ({"hidden_size": "64"}, "hidden_size", 64),
        ({"hidden_size": True}, "hidden_size", None),
        ({"hidden_size": 8, "text_config": {"n_embd": 64}}, "hidden_size", 64),
        ({"hidden_size": 8, "text_config": {"hidden_size": None}}, "hidden_size", 8),
        ({"n_head": 8, "n_head_kv": 2}, "num_key_value_heads", 2),
        ({"n_head": 8, "num_key_value_heads": None}, "num_key_value_heads", 8),
        ({"n_head": 8, "num_key_value_heads": [2, 4]}, "num_key_value_heads", None),
        ({"n_heads": 8, "attn_config": {"kv_n_heads": 2}}, "num_key_value_heads", 2),
        ({"n_head": 0, "n_embd": 64}, "head_dim", None),
        ({"n_inner": 96}, "intermediate_size", 96),
        ({"n_positions": 512, "n_ctx": 256}, "max_position_embeddings", 512),
        ({"num_local_experts": 8}, "num_experts", 8),
        ({"num_experts": None, "n_routed_experts": 8}, "num_experts", 8),
        ({"torch_dtype": "torch.float16"}, "dtype", torch.float16),
        ({"text_config": {"dtype": "bfloat16"}}, "dtype", torch.bfloat16),
        ({"dtype": "auto"}, "dtype", None),
        ({"dtype": {"": "float16"}}, "dtype", None),
        ({}, "tie_word_embeddings", None),
        ({"tie_word_embeddings": "False"}, "tie_word_embeddings", False),
        ({"text_config": {"tie_word_embeddings": True}}, "tie_word_embeddings", True),
        ({"architectures": "LlamaForCausalLM"}, "architectures", ("LlamaForCausalLM",)),
        ({"compression_config": {"format": "dense"}}, "quantization_config", {"format": "dense"}),
    ],
)
def test_spellings(raw, field, value):
    assert getattr(ModelConfig.from_dict(raw), field) == value


def test_any_other_kind_of_model_loads_as_stored():
    raw = {"model_type": "segformer", "num_attention_heads": [1, 2], "dim": "wide", "vocab_size": -1, "text_config": 3}
    assert list(wl.load(wl.open_checkpoint({"w": torch.ones(1)}, config=raw))) == ["w"]


def test_get():
    config = ModelConfig.from_dict({"a": 1, "b": 2, "c": False, "d": None, "text_config": {"a": 3, "b": None}})
    assert [config.get(key, "absent") for key in "abcd"] == [3, 2, False, "absent"]


def test_defaults_fill_only_what_no_spelling_states():
    config = ModelConfig.from_dict({"n_embd": 64, "n_head": 4})
    filled = config.with_defaults({"head_dim": 256, "hidden_size": 8, "bias": True})
    assert (config.head_dim, filled.head_dim, filled.hidden_size, filled.get("bias")) == (16, 256, 64, True)
    assert filled.raw == config.raw


def test_a_config_built_from_fields_keeps_them():
    config = ModelConfig(hidden_size=64, num_attention_heads=4).with_defaults({"vocab_size": 9})
    assert (config.hidden_size, config.head_dim, config.vocab_size) == (64, 16, 9)


def test_it_is_frozen_and_independent_of_its_source():
    raw = {"text_config": {"a": 1}}
    config = ModelConfig.from_dict(raw)
    raw["text_config"]["a"] = 2
    assert config.get("a") == 1
    with pytest.raises(pydantic.ValidationError):
        config.hidden_size = 1


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        ({"n_layer": 10**9}, "n_layer is 1000000000, over the limit"),
        ({"text_config": {"vocab_size": 1e30}}, "vocab_size"),
        ({"tie_word_embeddings": "maybe"}, "true or false"),
        ({"quantization_config": "awq"}, "must be an object"),
    ],
)
def test_refusals_name_the_file(model, raw, words):
    (model / "config.json").write_text(json.dumps(raw))
    with refused(model / "config.json", words, error=ConfigError):
        wl.open_checkpoint(model)


def test_a_given_config_replaces_the_files(model, tmp_path):
    (model / "config.json").write_text("broken")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    forms = [
        CONFIG,
        ModelConfig.from_dict(CONFIG),
        transformers.LlamaConfig(**CONFIG),
        tmp_path,
        f"{tmp_path}/config.json",
    ]
    assert {wl.open_checkpoint(model, config=form).config.intermediate_size for form in forms} == {48}
    for form in (3, tmp_path / "absent.json"):
        with refused(error=ConfigError):
            wl.open_checkpoint(model, config=form)


@pytest.mark.parametrize(
    ("params", "width", "kv_heads"),
    [
        ({"dim": 4096, "multiple_of": 256}, 11008, 32),  # Llama 2 7B
        ({"dim": 4096, "multiple_of": 1024, "ffn_dim_multiplier": 1.3, "n_kv_heads": 8}, 14336, 8),  # Llama 3 8B
        ({"dim": 8192, "multiple_of": 4096, "ffn_dim_multiplier": 1.3, "n_kv_heads": 8}, 28672, 8),  # Llama 3 70B
        ({"dim": 4096, "hidden_dim": 14336, "n_kv_heads": 8}, 14336, 8),  # Mistral 7B
    ],
)
def test_metas_params(tmp_path, params, width, kv_heads):
    torch.save({"w": torch.ones(1)}, tmp_path / "consolidated.00.pth")
    (tmp_path / "params.json").write_text(json.dumps(params | {"n_heads": 32, "n_layers": 3, "vocab_size": -1}))
    config = wl.open_checkpoint(tmp_path).config
    assert (config.model_type, config.num_hidden_layers, config.vocab_size) == ("meta_llama", 3, None)
    assert (config.hidden_size, config.intermediate_size) == (params["dim"], width)
    assert config.num_key_value_heads == kv_heads


def test_a_key_that_is_not_a_string():
    with refused("the key 1", "not a string", error=ConfigError):
        ModelConfig.from_dict({1: 2})
