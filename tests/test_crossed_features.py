"""Seeded draws of family x format x adapter x mesh x layout x source x reader.

The reference is a transformers model that holds the format's exact values, with the adapter merged by PEFT.
WEIGHTLIB_DRAWS asks for more draws than the default.
"""

import itertools
import json
import os
import random
import re

import fsspec
import pytest
import torch
from safetensors.torch import load_file

import weightlib as wl
from tests.lora.adapters import train
from tests.quant.reference import compress, config_of
from tests.support import tiny
from tests.support.forward import assert_forward_matches
from tests.support.models import MODELS, save_tiny
from weightlib.tools import shard

DRAWS = int(os.environ.get("WEIGHTLIB_DRAWS", "48"))
#: The refusals that docs/quantization.md and docs/lora.md describe. dequantize=True lifts each of them.
REFUSALS = "cannot be cut|cannot be fused|packed"
GROUP = 8


def words(codes, order=range(8)):
    """Packs the last axis into int32, eight 4-bit codes to a word."""
    return sum(codes[..., column::8].long() << 4 * field for field, column in enumerate(order)).int().contiguous()


def grouped_codes(weight, groups):
    """Random codes, zero points and scales, of about the weight's size, and the values that they stand for."""
    codes = torch.randint(0, 16, weight.shape)
    zeros = torch.randint(6, 10, (len(weight), weight.shape[1] // GROUP))
    scales = ((torch.rand(zeros.shape) + 0.5) * weight.std() / 5).half()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq_act_order(weight):
    # The same order for all linears of one width, as fused ones need.
    groups = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)) // GROUP
    codes, zeros, scales, values = grouped_codes(weight, groups)
    return {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "scales": scales.T, "g_idx": groups.int()}, values


def awq(weight):
    codes, zeros, scales, values = grouped_codes(weight, torch.arange(weight.shape[1]) // GROUP)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}, values


def compressed(**args):
    return lambda weight: compress(weight, args), config_of((["Linear"], args))


FORMATS = {
    "none": (None, None),
    "gptq": (gptq_act_order, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True}),
    "awq": (awq, {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": GROUP, "zero_point": True}),
    "w4a16": compressed(num_bits=4, strategy="group", group_size=GROUP, symmetric=False),
    "fp8 tensor": compressed(type="float", num_bits=8, strategy="tensor"),
    "fp8 block": compressed(type="float", num_bits=8, strategy="block", block_structure=[8, 16]),
    "int8 channel": compressed(num_bits=8, strategy="channel"),
}
ADAPTERS = {"none": None, "lora": {}, "dora": {"use_dora": True}, "rslora": {"use_rslora": True}}
SOURCES = ("folder", "shards", "pickle", "memory", "url", "pre-sharded")


def quantized(folder, family, pack):
    """The stored tensors, the config, and a float model of the same values."""
    model = save_tiny(folder, family)
    config, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    values = dict(stored)
    for name, weight in values.items():
        # GPT-2 has no Linear modules, which are what the producers quantize.
        is_linear = re.search(r"(proj\w*|dense\w*|query_key_value|\.w\d)\.weight$", name) and family != "gpt2"
        if pack and is_linear and not any(size % GROUP for size in weight.shape):
            parts, values[name] = pack(stored.pop(name))
            stored |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
    tiny.save(folder, {name: tensor.contiguous() for name, tensor in values.items()}, config)
    kinds = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return stored, config, type(model).from_pretrained(folder, **kinds)


def source_of(kind, folder, tensors, config):
    if kind == "memory":
        return wl.open_checkpoint(tensors, config=config)
    tiny.save(folder, tensors, config, shards=3 if kind == "shards" else 1)
    if kind == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(tensors, folder / "pytorch_model.bin")
    if kind == "url":
        fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
        return f"memory://{folder}"
    return folder


def assert_stored_shares_match(reference, folder, source, options):
    """Against the float model's shares, whose cuts the families' own tests hold."""
    reference.save_pretrained(folder)
    mesh = {key: size for key, size in options.items() if key.endswith("_size")}
    for ranks in itertools.product(*map(range, mesh.values())):
        place = {key.replace("size", "rank"): rank for key, rank in zip(mesh, ranks, strict=True)}
        found, expected = wl.load(source, **options, **place), wl.load(folder, **mesh, **place)
        assert {name.removesuffix(".weight") for name in expected} == {
            name.removesuffix(".weight")
            for name in found
            if name.rpartition(".")[0] not in found.quant or name in expected
        } | set(found.quant)
        for name, tensor in expected.items():
            module = name.removesuffix(".weight")
            torch.testing.assert_close(found.dequantize(module) if module in found.quant else found[name], tensor)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(DRAWS))
def test_the_references_values_or_a_documented_refusal(tmp_path, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    family = list(MODELS)[seed % len(MODELS)]
    (pack, quant), adapter = FORMATS[draw.choice(list(FORMATS))], ADAPTERS[draw.choice(["none", *ADAPTERS])]
    kind = draw.choice(SOURCES)
    options = {
        "tp_size": draw.choice([1, 2, 4]),
        "pp_size": draw.choice([1, 2]),
        "ep_size": draw.choice([1, 2, 3]) if any("experts" in key for key in MODELS[family]) else 1,
        "layout": draw.choice(["checkpoint", "fused"]),
        "reader": draw.choice(["auto", "pread", "direct", "mapped"]),
        "dtype": "float32",
    }
    # Padding changes shapes, so only a forward pass can judge it.
    options["pad"] = options["layout"] == "fused" and draw.random() < 0.5

    tensors, config, reference = quantized(tmp_path / "float", family, pack)
    original = source_of(kind, tmp_path / "source", tensors, config | ({"quantization_config": quant} if quant else {}))
    if adapter is not None:
        linears = {
            name.rpartition(".")[2]
            for name, m in reference.get_decoder().named_modules()
            if hasattr(m, "nf") or isinstance(m, torch.nn.Linear)
        }
        targets = draw.sample(sorted(linears - {"gate_proj", "up_proj", "down_proj"}), 2)
        reference = train(reference, tmp_path / "adapter", target_modules=targets, **adapter).merge_and_unload()
        options["lora"] = tmp_path / "adapter"

    def check(**more):
        source, chosen = original, options | more
        if kind == "pre-sharded":
            source = tmp_path / f"sharded{len(more)}"
            shard(original, source, **chosen)
            chosen.pop("lora", None)
        if chosen["layout"] == "fused":
            assert_forward_matches(reference, lambda **rank: wl.load(source, **rank), **chosen)
        else:
            assert_stored_shares_match(reference, tmp_path / "reference", source, chosen)

    try:
        check()
    except (wl.SplitError, wl.QuantError, wl.AdapterError) as refusal:
        assert pack is not None
        assert re.search(REFUSALS, str(refusal)) and "dequantize=True" in str(refusal)
        check(dequantize=True)
