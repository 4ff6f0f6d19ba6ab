"""Under expert parallelism, `params` has what a kernel would reduce from all experts' static input scales."""

import pickle

import pytest
import torch

import weightlib as wl
from tests.quant.reference import checkpoint
from tests.quant.samples import parts_of
from tests.quant.test_mixed import MIXTRAL, PROJECTIONS
from tests.support import tiny
from weightlib.tools import shard

EXPERTS = "model.layers.0.block_sparse_moe.experts"
GATE_UP, DOWN = (f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj"))
FIRST_RANK = {"layout": "fused", "ep_size": 2}
CONFIG = MIXTRAL | {"num_local_experts": 4}
STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}


def scale_of(expert, projection):
    """The last expert, which rank 0 does not hold, has the largest."""
    return float(10 * expert + int(projection[1]))


def with_experts(name="quant/modelopt-fp8", stored="input_scale", component="input_scale", quant=None):
    """A dense sample's FFN as four experts, each with input scales of its own."""
    dense, config = parts_of(name)
    sizes = {key: config[key] for key in ("hidden_size", "intermediate_size", "head_dim", "vocab_size")}
    sizes |= {key: config[key] for key in ("num_attention_heads", "num_key_value_heads")}
    tensors = {key: tensor for key, tensor in dense.items() if "mlp" not in key}
    tensors["model.layers.0.block_sparse_moe.gate.weight"] = torch.ones(4, config["hidden_size"])
    for expert in range(4):
        for own, projection in PROJECTIONS.items():
            module = f"{EXPERTS}.{expert}.{own}"
            tensors |= {module + k.partition("_proj")[2]: t.clone() for k, t in dense.items() if projection in k}
            tensors.pop(f"{module}.{stored}", None)
            tensors[f"{module}.{component}"] = torch.tensor(scale_of(expert, own))
    return tensors, CONFIG | sizes | {"quantization_config": quant or config["quantization_config"]}


def maxima(weights):
    return [weights.quant[module].params.get("input_scale_max") for module in (GATE_UP, DOWN)]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ((), {"input_scale_max": 33}),
        (("quant/modelopt-nvfp4",), {"input_scale_max": 33}),
        (("quant/quark-fp8",), {"input_scale_max": 33}),
        (("quant/quark-nvfp4-mixed", "input_scale_2", "input_scale_2"), {"input_scale_2_max": 33}),
        (("quant/modelopt-fp8", "input_scale", "activation_scale", STATIC_FP8), {"input_scale_max": 33}),
        (("quant/torchao-int8", "", "_weight_act_quant_scale"), {"input_scale_max": 33}),
        (
            ("quant/ct-nvfp4-small", "input_global_scale", "input_global_scale"),
            {"input_global_scale_max": 33, "input_global_scale_min": 1},
        ),
    ],
)
def test_every_rank_has_the_extremes_over_all_experts(sample, expected, tmp_path):
    folder = tiny.save(tmp_path, *with_experts(*sample))
    alone = wl.plan(folder, layout="fused").quant[GATE_UP].params
    for rank in range(2):
        weights = wl.load(folder, **FIRST_RANK, ep_rank=rank)
        assert weights.quant[GATE_UP].params == {**alone, **expected}
        assert wl.plan(folder, **FIRST_RANK, ep_rank=rank).quant == weights.quant


def test_each_stored_expert_has_the_maximum_of_its_projection():
    quant = wl.load(checkpoint(*with_experts()), ep_size=2).quant
    found = {module: packed.params["input_scale_max"] for module, packed in quant.items() if "experts" in module}
    assert found == {f"{EXPERTS}.{e}.{own}": scale_of(3, own) for e in range(2) for own in PROJECTIONS}


def test_experts_that_are_stored_as_one_stack():
    tensors, config = with_experts(quant=STATIC_FP8)
    stacked = dict(wl.load(checkpoint(tensors, config), layout="fused", tp_size=1))
    tensors = {key: tensor for key, tensor in tensors.items() if "experts" not in key}
    for module, scales in ((GATE_UP, [1.0, 2.0, 9.0, 3.0]), (DOWN, [1.0, 2.0, 3.0, 7.0])):
        tensors |= {module: stacked[f"{module}.weight"], f"{module}_scale": torch.ones(4)}
        tensors[f"{module}_activation_scale"] = torch.tensor(scales)
    assert maxima(wl.load(checkpoint(tensors, config), **FIRST_RANK)) == [9, 7]


def test_it_follows_reloads_and_expert_moves(tmp_path):
    tensors, config = with_experts()
    weights = wl.load(tiny.save(tmp_path, tensors, config), **FIRST_RANK)
    held, last = weights.quant, f"{EXPERTS}.3.w2.input_scale"
    assert maxima(weights.reload(expert_placement=[[0, 2], [1, 3]])) == [33, 32]
    assert maxima(weights.reload({last: torch.tensor(5.0)}, partial=True)) == [33, 22]
    assert maxima(weights.reload([(last, torch.tensor(64.0))], partial=True)) == [33, 64]
    assert maxima(pickle.loads(pickle.dumps(weights)).reload({last: torch.tensor(50.0)}, partial=True)) == [33, 50]
    assert maxima(weights.reload(tensors | {last: torch.tensor(80.0)})) == [33, 80]
    assert maxima(weights.reload(iter(tensors.items()))) == [33, 32]
    assert held[DOWN].params["input_scale_max"] == 32
    with pytest.raises(wl.CheckpointError, match="not a tensor of the loaded model"):
        weights.reload([(last, torch.tensor(99.0)), ("other", torch.ones(1))], partial=True)
    assert maxima(weights) == [33, 32]
    # A whole stream that leaves out other ranks' experts leaves their scales unknown.
    assert maxima(weights.reload(item for item in tensors.items() if item[0] != last)) == [33, None]


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
def test_a_presharded_folder_keeps_it(layout, tmp_path):
    tensors, config = with_experts()
    options = {"layout": layout, "ep_size": 2}
    source = tiny.save(tmp_path / "whole", tensors, config)
    other = tiny.save(tmp_path / "other", tensors | {f"{EXPERTS}.3.w2.input_scale": torch.tensor(80.0)}, config)
    shard(source, tmp_path / "cut", **options)
    weights = wl.load(tmp_path / "cut", **options)
    assert weights.quant == wl.load(source, **options).quant != wl.load(other, **options).quant
    assert weights.reload(other).quant == wl.load(other, **options).quant
    assert weights.reload(tmp_path / "cut").quant == wl.load(source, **options).quant
