"""Adapters in a server's stacked buffers."""

import pytest
import torch

import weightlib as wl
from tests.lora.adapters import Q, in_memory, pair
from tests.lora.test_unmerged import FACTORS, OUT, QKV
from tests.support.samples import sample

RANK_1 = {"tp_size": 2, "tp_rank": 1, "layout": "fused"}
SLOTS, MAX_RANK = 3, 64


def buffers_for(weights, dtype=torch.float32, max_rank=MAX_RANK, after_slots=()):
    """As a server would allocate them, for every matrix. They hold sevens, so that any write shows."""

    def pair_for(matrix, rows):
        *experts, _, columns = matrix.shape
        shapes = ((max_rank, columns), (rows.stop - rows.start, max_rank))
        return tuple(torch.full((SLOTS, *after_slots, *experts, *shape), 7, dtype=dtype) for shape in shapes)

    matrices = {
        name.removesuffix(".weight"): t for name, t in weights.items() if t.ndim > 1 and name.endswith("weight")
    }
    return {
        module: {
            segment: pair_for(matrix, rows)
            for segment, rows in weights.segments.get(module, {"": slice(0, matrix.shape[-2])}).items()
        }
        for module, matrix in matrices.items()
    }


def every(buffers):
    return [buffer for segments in buffers.values() for own in segments.values() for buffer in own]


@pytest.mark.parametrize(
    ("model", "adapter"),
    [("base-llama", "lora-all-linear"), ("base-llama", "lora-patterns"), ("base-qwen3moe", "lora-moe-experts")],
)
@pytest.mark.parametrize("after_slots", [(), (1,)])
def test_a_slot_s_product_is_what_merging_adds(model, adapter, after_slots):
    options = RANK_1 | {"dtype": "float32"}
    base, merged = wl.load(sample(model), **options), wl.load(sample(model), lora=sample(adapter), **options)
    buffers = buffers_for(base, after_slots=after_slots)
    share = wl.load_lora(sample(model), {"a": sample(adapter)}, into=buffers, slots={"a": 1}, **options)["a"]
    for module, segments in buffers.items():
        added = torch.cat([b[1] @ a[1] for a, b in segments.values()], -2)
        assert torch.allclose(base[f"{module}.weight"] + added, merged[f"{module}.weight"], atol=1e-5), module
    assert all((buffer[[0, 2]] == 7).all() for buffer in every(buffers))
    for module, segments in share.items():
        for segment, factors in segments.items():
            assert factors.scale == 1 and factors.b.data_ptr() == buffers[module][segment][1][1].data_ptr()


@pytest.fixture
def buffers(llama):
    return buffers_for(wl.load(llama.folder, **RANK_1), torch.float16, max_rank=8)


def test_two_adapters_in_the_buffers_dtype(llama, buffers):
    adapters = {"a": in_memory(FACTORS, 0.3), "b": in_memory(pair(Q, (32, 32), seed=5))}
    out, version = buffers[OUT][""], buffers[QKV]["q"][0]._version
    wl.load_lora(llama.folder, adapters, into=buffers | {OUT: out}, slots={"a": 2, "b": 0}, **RANK_1)
    a, b = FACTORS[f"{OUT}.lora_A.weight"], FACTORS[f"{OUT}.lora_B.weight"]
    rank = len(a)
    assert torch.equal(out[0][2, :rank], a[:, 16:].half()) and torch.equal(out[1][2, :, :rank], (b * 0.6).half())
    assert not (out[0][2, rank:].any() or out[1][2, :, rank:].any() or out[0][0].any())
    assert buffers[QKV]["q"][0][0].any() and buffers[QKV]["q"][0]._version > version


def test_a_bias_needs_a_buffer_too(llama, buffers):
    bias = torch.randn(32)
    adapters = {"a": in_memory(pair(OUT, (32, 32)) | {f"{OUT}.lora_B.bias": bias}, lora_bias=True)}
    with pytest.raises(wl.AdapterError, match=r"has a bias for .*o_proj, for which into= has no buffer"):
        wl.load_lora(llama.folder, adapters, into=buffers, slots={"a": 0}, **RANK_1)
    biases = torch.zeros(SLOTS, 32)
    wl.load_lora(llama.folder, adapters, into={OUT: (*buffers[OUT][""], biases)}, slots={"a": 0}, **RANK_1)
    assert torch.equal(biases[0], 2 * bias)


def with_b(value):
    return FACTORS | {f"{OUT}.lora_B.weight": torch.full_like(FACTORS[f"{OUT}.lora_B.weight"], value)}


@pytest.mark.parametrize(
    ("factors", "change", "options", "message"),
    [
        (FACTORS, lambda b: b | {OUT: (b[OUT][""][0][:, :1], b[OUT][""][1])}, {}, "buffers hold up to 1"),
        (FACTORS, lambda b: {QKV: b[QKV]}, {}, "o_proj, for which into= has no buffer"),
        (FACTORS, lambda b: b | {QKV: b[QKV] | {"k": b[QKV]["v"]}}, {}, "same memory"),
        (FACTORS, lambda b: b | {OUT: b[OUT][""][0]}, {}, r"must be \(A, B\)"),
        (FACTORS, dict, {"tp_size": 4}, "Pass the options with which"),
        (FACTORS, dict, {"slots": {"a": 3}}, "no slot 3"),
        (FACTORS, dict, {"slots": {"a": -1}}, "no slot -1"),
        (FACTORS, dict, {"slots": None}, "a slot of its own"),
        (FACTORS, lambda b: None, {}, "into= must map"),
        (with_b(float("nan")), dict, {}, "NaN"),
        (with_b(6e4), dict, {}, "overflows"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_write(llama, buffers, factors, change, options, message):
    options = RANK_1 | {"into": change(buffers), "slots": {"a": 0}} | options
    with pytest.raises(wl.WeightlibError, match=message):
        wl.load_lora(llama.folder, {"a": in_memory(factors)}, **options)
    assert all((buffer == 7).all() for buffer in every(buffers))
