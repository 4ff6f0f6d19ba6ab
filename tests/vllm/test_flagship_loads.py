"""The flagship families that vLLM builds without a GPU equal the stock loader's, bit for bit, at TP 2."""

import json
import shutil

import pytest

from tests.zoo.building import TinyModel

FAMILIES = [
    *("cohere2", "cohere2_moe", "gemma4_text", "glm4_moe_lite", "granite", "granitemoe", "granitemoehybrid"),
    *("hunyuan_v1_moe", "hy_v3", "lfm2_moe", "llama4_text", "minimax_m2", "mistral4", "olmo3", "olmoe"),
]
#: Keys that vLLM reads from the makers' configs, and transformers does not write.
RELEASED_KEYS = {
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 48, "route_norm": True, "qk_norm": True},
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_flagships(ranks, tmp_path, family):
    model = TinyModel(family)
    folder = shutil.copytree(model.folder, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(model.config | RELEASED_KEYS.get(family, {})))
    for report in ranks.run("compare", folder, "-tp", "2", "--dtype", "bfloat16"):
        assert not report.fallbacks and report.bytes_read < (folder / "model.safetensors").stat().st_size
