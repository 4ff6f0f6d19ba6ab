import pytest

from tests.support.engine_checkpoints import tiny_folders
from tests.support.engine_ranks import Ranks

_YARN = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}, "max_position_embeddings": 64}
_DEEPSEEK = _YARN | {"moe_layer_freq": 1}
#: What SGLang needs changed before it builds a model.
_CHANGES = {
    "llama": {"attention_bias": False, "mlp_bias": False},
    "qwen2_moe": {"mlp_only_layers": []},
    "qwen3_moe": {"decoder_sparse_step": 1},
    "deepseek_v2": {"topk_method": "group_limited_greedy", "scoring_func": "softmax"} | _DEEPSEEK,
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "attention_bias": False} | _DEEPSEEK,
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "gpt_oss": {"hidden_size": 64, "intermediate_size": 64},
}


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    ranks = Ranks("tests.sglang", tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_folders(tmp_path_factory, _CHANGES, {})
