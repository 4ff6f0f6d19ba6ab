"""Towers beside the text model: declared as a stack, declared among its inputs, or not declared at all."""

import pytest
import torch

import weightlib as wl
from tests.support import tiny
from tests.support.samples import sample
from weightlib.models import Decoder, linear
from weightlib.splits import Dim, Heads
from weightlib.weights.family import LayerStack

EYE = "eyes.0.proj.weight"


def eye(name):
    return linear(name, Heads(16, 2), Dim(8))


class AmongInputs(Decoder):
    towers = ("eyes.",)

    def inputs(self):
        return (eye("eyes.0.proj"), *super().inputs())


class AsStack(Decoder):
    towers = ("eyes.",)

    def stacks(self):
        return (LayerStack("vision", 1, lambda index: [eye("eyes.{i}.proj")]), *super().stacks())


@pytest.mark.parametrize("family", [AmongInputs, AsStack])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_declared_tower_is_sharded_once_and_is_no_part_of_the_share(tmp_path, family, quantized):
    tiny.save_llama(tmp_path)
    text = wl.open_checkpoint(sample("quant/awq-gemm-int4-small") if quantized else tmp_path)
    tower = {EYE: torch.rand(32, 8), "eyes.undeclared": torch.rand(3)}
    source = wl.open_checkpoint(dict(wl.load(text)) | tower, config=text.config)
    options = {"tp_size": 2, "tp_rank": 1, "dequantize": True}
    weights, alone = wl.load(source, family=family, **options), wl.load(text, **options)
    tiny.assert_same(weights, dict(alone) | tower | {EYE: tower[EYE][16:]})
    assert weights.share == alone.share
    tiny.assert_same(wl.load(source, family=family, vision=False, **options), alone)


def test_a_wrappers_names_and_dtypes_do_not_depend_on_the_tp_size():
    from tests.support.models import build, tiny_config

    model = build(tiny_config("deepseek_v3"))
    tensors = {f"language_model.{name}": tensor for name, tensor in model.state_dict().items()}
    tensors |= {"vision_tower.weight": torch.ones(2), "language_model.model.rotary_emb.inv_freq": torch.ones(2)}
    source = wl.open_checkpoint(tensors, config={"model_type": "acme_vl", "text_config": model.config.to_dict()})
    whole, share = ({name: t.dtype for name, t in wl.load(source, dtype="bfloat16", tp_size=n).items()} for n in (1, 2))
    assert whole == share
    assert {dtype for name, dtype in whole.items() if "e_score_correction_bias" in name} == {torch.float32}
