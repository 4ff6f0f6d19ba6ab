"""Every parameter equals the stock loader's, bit for bit, on both ranks."""

from importlib.metadata import version
from itertools import product

import pytest
from packaging.version import Version

from tests.support.samples import sample

DENSE = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt2", "bloom", "gpt_neox"),
    *("falcon_grouped", "opt"),
]
SPARSE = [
    *("mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v2", "deepseek_v3", "gpt_oss"),
    "qwen3_next",
]
MODES = {"tp": ["-tp", "2"], "pp": ["-pp", "2"], "ep": ["-tp", "2", "--enable-expert-parallel"]}
#: The operators for which a family's loader needs real tensors.
FALLBACKS = {"falcon_grouped": {"cat"}}
#: Older releases zero gpt-oss's loaded down bias in place, on all but the first TP rank.
ZEROES_BIAS = Version(version("vllm")) < Version("0.35")


def with_modes(dense, sparse, sparse_modes=MODES):
    return [*product(dense, ["tp", "pp"]), *product(sparse, sparse_modes)]


@pytest.mark.parametrize(("family", "mode"), with_modes(DENSE, SPARSE))
def test_families(ranks, tiny, family, mode):
    folder = tiny(family)
    for rank, report in enumerate(ranks.run("compare", folder, *MODES[mode])):
        is_zeroed = ZEROES_BIAS and (family, mode, rank) == ("gpt_oss", "tp", 1)
        assert set(report.fallbacks.values()) == ({"zero_"} if is_zeroed else FALLBACKS.get(family, set()))
        assert report.bytes_read < (folder / "model.safetensors").stat().st_size


PACKED = ["ct-fp8-dynamic", "ct-fp8-static", "ct-w4a16-asym", "ct-w8a8-int8", "gptq-int4-sym", "awq-gemm-int4"]


# The samples with experts have one layer, and so no pipeline.
@pytest.mark.parametrize(("name", "mode"), with_modes(PACKED, ["ct-fp8-static-mixtral"], ["tp", "ep"]))
def test_quantized_samples(ranks, name, mode):
    for report in ranks.run("compare", sample(name), *MODES[mode]):
        assert all(name.endswith("input_scale") for name in report.fallbacks)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("fp8-block-transformers", "tp"), *product(["gptq-int4-qwen3moe"], ["tp", "ep"])],
)
def test_samples_that_want_a_kernel(ranks, name, mode):
    assert all(report.traced for report in ranks.run("compare_claiming_amx", sample(name), *MODES[mode]))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_another_dtype(ranks, tiny, dtype):
    assert not any(r.fallbacks for r in ranks.run("compare", tiny("qwen2"), "-tp", "2", "--dtype", dtype))


def test_without_tracing(ranks, tiny):
    for report in ranks.run("compare", tiny("qwen3_moe"), "-tp", "2", extra={"trace": False}):
        assert not report.traced and set(report.fallbacks.values()) == {"trace=False"}


def test_a_pooling_model(ranks, tiny):
    assert all(r.traced for r in ranks.run("compare", tiny("qwen3"), "-tp", "2", "--runner", "pooling"))
