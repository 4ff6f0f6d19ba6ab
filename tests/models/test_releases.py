"""Released models plan at TP 8 and EP 8, at their real sizes and with their quantization.

WEIGHTLIB_RELEASES names a folder of `OWNER--MODEL_config.json` files, each with any `..._hf_quant_config.json`.
For the types in `DEFAULTS`, transformers' default config stands in.
"""

import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import weightlib as wl
from tests.models.releases import Release, as_regex
from tests.zoo.catalog import CAUSAL

FOLDER = Path(os.environ.get("WEIGHTLIB_RELEASES", os.devnull))
#: `Release` does not write gpt-oss's packed stacks, which tests/quant covers.
RELEASES = [path.name.removesuffix("_config.json") for path in sorted(FOLDER.glob("*_config.json"))]
RELEASES = [name for name in RELEASES if not re.search("_hf_quant|gpt-oss", name)]
DEFAULTS = [
    *("cohere", "cohere2", "cohere2_moe", "glm4_moe_lite", "granite", "granitemoe", "granitemoehybrid", "hy_v3"),
    *("hy_v4", "kimi_linear", "lfm2", "lfm3", "mistral4", "mistral_large4", "olmo2", "olmo3", "qwen3_next"),
]
CHANGES = {"granitemoehybrid": {"layer_types": ["mamba", "mamba", "mamba", "attention"] * 8}}
#: One for each of block FP8, mixed ModelOpt, experts in stacks, and a default config.
QUICK = ("Step-3.7-Flash-FP8", "Qwen3.6-27B-NVFP4", "gemma-4-26B-A4B", "granitemoe")
#: An eighth of one of their FFNs is no whole number of quantization groups.
PADDED = re.compile(r"MiniMax-M2\.\d$|Gemma-4-26B.*NVFP4|Nemotron.*30B.*NVFP4|Step.*FP8|Qwen3-.*-FP8$")
#: Listed in configs, but not under the names of the text model's stored modules.
NOT_STORED = re.compile(r"vis|mm_projector|multi_modal|patch_merge|lm_head|^model\.embed_tokens|indexers_proj|^\w+$")


def cases(names):
    return [pytest.param(name, marks=() if name.endswith(QUICK) else pytest.mark.slow) for name in names]


def release_of(name):
    if name in DEFAULTS:
        return Release(AutoConfig.for_model(name, **CHANGES.get(name, {})).to_dict())
    paths = (FOLDER / f"{name}{kind}_config.json" for kind in ("", "_hf_quant"))
    return Release(*(json.loads(path.read_text()) for path in paths if path.exists()))


@pytest.mark.parametrize("name", cases([*RELEASES, *DEFAULTS]))
def test_a_rank_plans_an_eighth(name, tmp_path):
    release = release_of(name)
    size, source = release.write(tmp_path), wl.open_checkpoint(tmp_path)
    ways = 4 if name == "glm4_moe_lite" else 8  # It has 20 heads.
    options = {"tp_size": ways, "tp_rank": ways - 1, "draft": True, "pad": bool(PADDED.search(name))}
    plan = wl.plan(source, layout="fused", **options)
    assert bool(plan.quant) == bool(release.quant)
    assert options["pad"] or 1 <= plan.nbytes * ways / size < 1.6
    assert plan.share.heads.stop == release.family.heads.count
    if plan.share.experts:
        plan, count = wl.plan(source, ep_size=8, ep_rank=7, **options), release.family.experts.extent
        assert size / 8 <= plan.nbytes < size / 5
        assert set(plan.share.experts.values()) == {tuple(range(count - count // 8, count))}


@pytest.mark.parametrize("name", cases(RELEASES))
def test_the_modules_that_a_config_lists_are_declared(name):
    release = release_of(name)
    parts = {".".join(n.split(".")[:end]) for n in release.shapes() for end in (None, -1, -2, -3)}
    patterns = [p for p in (*release.skipped, *release.listed) if p not in parts and not NOT_STORED.search(p)]
    assert [p for p in patterns if not any(map(re.compile(as_regex(p)).match, parts))] == []


@pytest.mark.parametrize("name", cases([*RELEASES, *DEFAULTS]))
def test_the_size_is_that_of_transformers_model(name):
    release = release_of(name)
    if release.model_type not in CONFIG_MAPPING or release.family.config.text_model_type not in CAUSAL:
        pytest.skip("transformers has no language model of this type")
    config = AutoConfig.for_model(**release.config).get_text_config()
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict(keep_vars=True).values()
    expected = sum({id(tensor): tensor.numel() for tensor in tensors}.values())
    assert sum(map(math.prod, release.shapes(drafts=False).values())) == expected
