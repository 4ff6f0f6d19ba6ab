"""GPTQ's two versions differ only in their zero points, so a wrong label shifts every weight by a step."""

import pytest
import torch

import weightlib as wl
from tests.quant.reference import checkpoint
from tests.quant.samples import parts_of
from tests.support import tiny
from weightlib.tools import shard, verify

OFF_BY_ONE = r"qzeros holds symmetric zero points as GPTQ v\d stores them"
MOE = "quant/gptq-int4-qwen3moe-small"


def filled(words, bits, code):
    """Every field set to `code`."""
    stream = sum(code << bits * n for n in range(32 * words.shape[1] // bits))
    row = torch.frombuffer(bytearray(stream.to_bytes(4 * words.shape[1], "little")), dtype=torch.int32)
    return row.repeat(len(words), 1)


def symmetric(name, version, label):
    tensors, config = parts_of(name)
    quant = config.pop("quantization_config") | {"sym": True, "checkpoint_format": label, "format": label}
    code = 2 ** (quant["bits"] - 1) - (version == "gptq")
    tensors |= {key: filled(t, quant["bits"], code) for key, t in tensors.items() if key.endswith("qzeros")}
    return tensors, config | {"quantization_config": quant}


@pytest.mark.parametrize("name", ["quant/gptq-int2", "quant/gptq-int3", "quant/gptq-int8-rows", MOE])
@pytest.mark.parametrize(("version", "label"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_a_wrong_label_is_refused_and_the_remedy_works(name, version, label, tmp_path):
    wrong = tiny.save(tmp_path / "wrong", *symmetric(name, version, label))
    for options in ({}, {"dequantize": True}, {"tp_size": 2, "tp_rank": 1, "layout": "fused"}):
        with pytest.raises(wl.CheckpointError, match=f"{OFF_BY_ONE}.* to '{version}'"):
            wl.load(wrong, **options)
    with pytest.raises(wl.CheckpointError, match=OFF_BY_ONE):
        shard(wrong, tmp_path / "cut", tp_size=2)
    assert "off by one step" in verify(wrong, progress=False).problems[0]
    right = [wl.load(checkpoint(*symmetric(name, own, own)), dequantize=True) for own in (version, label)]
    tiny.assert_same(*right)


def test_one_expert_is_enough_and_a_reload_writes_nothing():
    tensors, config = symmetric(MOE, "gptq", "gptq")
    weights = wl.load(checkpoint(tensors, config), layout="fused")
    before = {name: tensor.clone() for name, tensor in weights.items()}
    key = "model.layers.0.mlp.experts.2.up_proj.qzeros"
    update = {key: filled(tensors[key], 4, 8)}
    with pytest.raises(wl.CheckpointError, match=OFF_BY_ONE):
        weights.reload(checkpoint(tensors | update, config))
    with pytest.raises(wl.CheckpointError, match=OFF_BY_ONE):
        weights.reload(update, partial=True)
    tiny.assert_same(weights, before)


def test_auto_round_names_its_own_setting():
    tensors, config = parts_of("quant/autoround-gptq-mixed")
    with pytest.raises(wl.CheckpointError, match="packing_format to 'auto_round:auto_gptq'"):
        wl.load(checkpoint(tensors, config, config["quantization_config"] | {"packing_format": "auto_round"}))


def test_asymmetric_zero_points_load_whatever_sym_says():
    tensors, config = parts_of("quant/gptq-int3")
    unstated = {key: value for key, value in config["quantization_config"].items() if key != "sym"}
    expected = wl.load(checkpoint(tensors, config), dequantize=True)
    tiny.assert_same(wl.load(checkpoint(tensors, config, unstated), dequantize=True), expected)
