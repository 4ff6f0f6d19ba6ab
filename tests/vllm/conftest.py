from functools import cache

import pytest
import torch

from tests.support.models import MODELS, build, tiny_config
from tests.vllm.ranks import Ranks

#: What vLLM needs changed before it builds a model on the CPU, with experts on both pipeline stages.
_CHANGES = {
    "gpt2": {"activation_function": "gelu"},
    "qwen3_moe": {"decoder_sparse_step": 1},
    "glm4_moe": {"first_k_dense_replace": 0},
    "deepseek_v3": {"topk_method": "noaux_tc", "attention_bias": False},
    "gpt_oss": {"hidden_size": 64, "intermediate_size": 64},
}
#: Architectures that vLLM loads whether or not weightlib declares them.
_MORE = {
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "qwen3_next": MODELS["qwen3_5_moe_text"] | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model in bfloat16."""

    @cache
    def folder(name, seed=0, **changes):
        if name in MODELS:
            config = tiny_config(name, **_CHANGES.get(name, {}) | changes)
        else:
            config = tiny_config("bloom", model_type=name, **_MORE[name] | changes)
        path = tmp_path_factory.mktemp(name)
        build(config, seed).to(torch.bfloat16).save_pretrained(path)
        return path

    return folder
