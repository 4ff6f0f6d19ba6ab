"""The fused layout holds the same tensors as vLLM's own parameters, on both ranks."""

import re

import pytest

from tests.support.models import MODELS
from tests.support.samples import sample
from tests.vllm.test_stock_equality import DENSE, MODES, PACKED, SPARSE, with_modes

OPTIONS = {"tp": {"tp_size": 2}, "pp": {"pp_size": 2}, "ep": {"tp_size": 2, "ep_size": 2}}
#: Where the two differ: a pattern for weightlib's names, and one for vLLM's.
DIFFERENCES = {
    # vLLM runs these through transformers' own modules, which keep the stored order of a fused weight.
    "phi3": ("gate_up_proj", "gate_up_proj"),
    "gpt_neox": ("qkv_proj", "query_key_value"),
    # vLLM keeps gate and up alternating, and holds the down bias on the first rank only.
    "gpt_oss": (r"experts\.(gate_up_proj|down_proj\.bias)", "w13_|w2_bias"),
    # vLLM joins the two latent projections, which are whole on every rank.
    "deepseek_v3": ("q_a_proj|kv_a_proj_with_mqa", "fused_qkv_a_proj"),
}
#: By stage: what some of vLLM's models hold although only the other stage uses it.
OTHER_STAGE = [r"model\.norm\.|ln_f\.|lm_head\.", r"embed_tokens\.|wpe\.|word_embeddings_layernorm\."]
#: Components that vLLM drops, or leaves describing the whole module.
NOT_COMPARABLE = "g_idx|weight_shape"


def unexplained(names, pattern):
    return [name for name in names if not (pattern and re.search(pattern, name))]


@pytest.mark.parametrize(("family", "mode"), [case for case in with_modes(DENSE, SPARSE) if case[0] in MODELS])
def test_families(ranks, tiny, family, mode):
    our_own, their_own = DIFFERENCES.get(family, (None, None))
    for rank, (ours, theirs) in enumerate(ranks.run("unlike_fused", tiny(family), MODES[mode], OPTIONS[mode])):
        if mode == "pp":
            theirs = unexplained(theirs, OTHER_STAGE[rank])
        assert (unexplained(ours, our_own), unexplained(theirs, their_own)) == ([], [])


@pytest.mark.parametrize("name", PACKED)
def test_quantized_samples(ranks, name):
    for ours, theirs in ranks.run("unlike_fused", sample(name), [*MODES["tp"], "--dtype", "bfloat16"], OPTIONS["tp"]):
        assert unexplained(ours, NOT_COMPARABLE) == []
        # Its attention layers have default scales for the KV cache.
        assert unexplained(theirs, NOT_COMPARABLE + r"|\.attn\.") == []
