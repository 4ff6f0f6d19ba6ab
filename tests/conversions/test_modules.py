"""`load_into` gives a transformers model what `from_pretrained` would."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import init_empty_weights
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter

import weightlib as wl
from tests.support.models import save_tiny
from tests.support.tiny import assert_same
from tests.zoo.building import TinyModel

KINDS = {
    "aria_text": "renaming",
    "afmoe": "stacking and joining",
    "param2moe": "splitting",
    "ergo": "transposing",
    "step3p7": "chunks in rotary order",
    "inkling2_loop_text": "interleaving, unpadding, reshaping and shifted layers",
    "ernie4_5_vl_moe": "many tensors to many",
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_conversion(name):
    model = TinyModel(name)
    expected = model.pretrained().state_dict()
    for source in (model.folder, expected):
        module = model.untrained()
        assert wl.load_into(module, source).unused == ()
        assert_same(module.state_dict(), expected)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
        ("facebook/dinov2-small", transformers.AutoModel),
        ("facebook/wav2vec2-base-960h", transformers.AutoModelForCTC),
    ],
)
def test_real_models(name, kind):
    reference, loading = kind.from_pretrained(name, output_loading_info=True)
    with init_empty_weights(include_buffers=False):
        module = kind.from_config(reference.config)
    assert wl.load_into(module, name).unused == ()
    found, expected = module.state_dict(), reference.state_dict()
    for missing in loading["missing_keys"]:
        assert missing.endswith("masked_spec_embed") and found.pop(missing).isfinite().all()
        del expected[missing]
    assert_same(found, expected)


def test_a_base_model_leaves_out_the_head_and_no_layer():
    model = TinyModel("afmoe")
    module = model.untrained().model
    assert wl.load_into(module, model.folder).unused == ("lm_head.weight",)
    assert_same(module.state_dict(), model.pretrained().model.state_dict())
    del module.layers[-1]
    with pytest.raises(wl.CheckpointError, match="has no place"):
        wl.load_into(module, model.folder)


def test_a_model_under_fully_shard():
    model = TinyModel("param2moe")
    module, expected = model.untrained(), model.pretrained().state_dict()
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("converted",)))
        wl.load_into(module, model.folder)
        for name, parameter in module.named_parameters():
            assert torch.equal(parameter.to_local(), expected[name][-(-len(parameter) // 2) :]), name
    finally:
        dist.destroy_process_group()


def test_a_missing_part_of_a_join_is_refused():
    model = TinyModel("afmoe")
    tensors = {name: tensor for name, tensor in model.stored.items() if "experts.1.up_proj" not in name}
    with pytest.raises(wl.CheckpointError, match=r"makes .*gate_up_proj .* fails on these tensors"):
        wl.load_into(model.untrained(), tensors, family="none")


def test_a_conversion_that_computes_is_named(tmp_path, monkeypatch):
    class Negate(ConversionOps):
        def convert(self, input_dict, target_patterns, **_):
            return {target_patterns[0]: -next(iter(input_dict.values()))[0]}

    reference = save_tiny(tmp_path, "llama")
    table = [WeightConverter("lm_head.weight", "lm_head.weight", [Negate()])]
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda model: table)
    with pytest.raises(wl.CheckpointError, match=r"with Negate, which computes values \(aten.neg"):
        wl.load_into(reference, tmp_path)


@pytest.mark.parametrize(
    ("built_in", "is_empty", "asked"),
    [(torch.float32, True, "bfloat16"), (torch.bfloat16, True, None), (torch.bfloat16, False, "bfloat16")],
)
@pytest.mark.parametrize("name", ["ernie4_5_moe", "glm4_moe"])
def test_what_from_pretrained_keeps_in_float32_is_not_cast(name, built_in, is_empty, asked):
    model = TinyModel(name)
    expected = model.auto_class.from_pretrained(model.folder, dtype=torch.bfloat16).state_dict()
    assert {tensor.dtype for tensor in expected.values()} == {torch.float32, torch.bfloat16}
    module = model.untrained().to(built_in)
    if is_empty:
        with init_empty_weights(include_buffers=False):
            module = model.auto_class.from_config(module.config, dtype=built_in)
    with nullcontext() if is_empty else pytest.warns(UserWarning, match="gate.* new float32 memory"):
        wl.load_into(module, model.folder, dtype=asked)
    assert_same(module.state_dict(), expected)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_router_moves_only_to_escape_a_rounding_and_only_once():
    model = TinyModel("glm4_moe")
    module, wide = model.untrained().bfloat16(), model.pretrained().float().state_dict()

    def moved(source):
        before = dict(module.state_dict())
        wl.load_into(module, source)
        return {name for name, tensor in module.state_dict().items() if tensor.data_ptr() != before[name].data_ptr()}

    assert not moved({name: tensor.bfloat16() for name, tensor in wide.items()})
    for parameter in module.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with pytest.warns(UserWarning, match="CUDA graph"):
        assert moved(wide) == {name for name in wide if ".mlp.gate." in name}
    assert all(parameter.grad.dtype == parameter.dtype for parameter in module.parameters())
    assert not moved(wide)


def test_a_half_precision_router_under_fully_shard_is_not_rounded_in_silence():
    model = TinyModel("glm4_moe")
    module, wide = model.untrained().bfloat16(), model.pretrained().float().state_dict()
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("routers",)))
        with pytest.warns(UserWarning) as caught:
            wl.load_into(module, wide)
        assert any("gate.weight" in str(w.message) and "were rounded" in str(w.message) for w in caught)
    finally:
        dist.destroy_process_group()


def test_a_share_of_experts_is_stacked_but_other_joins_need_whole_tensors(tmp_path):
    config = save_tiny(tmp_path, "mixtral").config
    config.intermediate_size //= 2
    module, options = transformers.MixtralForCausalLM(config), {"moe_tp_size": 2, "moe_tp_rank": 1}
    wl.load_into(module, tmp_path, **options)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert torch.equal(module.get_parameter(name), wl.load(tmp_path, layout="fused", **options)[f"{name}.weight"])

    model = TinyModel("step3p7")
    with pytest.raises(wl.CheckpointError) as caught:
        wl.load_into(model.untrained(), model.folder, tp_size=2)
    assert any("with Chunk and PermuteForRope, which needs whole" in problem for problem in caught.value.problems)
