import pytest

from tests.support.engine_checkpoints import tiny_folders
from tests.support.engine_ranks import Ranks
from tests.support.models import MODELS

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
    ranks = Ranks("tests.vllm", tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_folders(tmp_path_factory, _CHANGES, _MORE)
