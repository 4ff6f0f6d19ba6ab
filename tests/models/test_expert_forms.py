"""Models whose experts are stored in more than one form."""

from itertools import permutations

import pytest
import torch
import transformers

import weightlib as wl
from tests.lora import adapters
from tests.models.stored import assert_same_fused, in_memory, read
from tests.support.tiny import assert_same, save
from tests.sync.ranks import Sync

EXPERTS = "model.layers.0.mlp.experts"


def qwen3_vl_moe(width):
    """Tensors as transformers 5 holds them, the same as they were released, and a config without a version."""
    sizes = {"hidden_size": 16, "moe_intermediate_size": width, "num_hidden_layers": 1, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "num_experts": 4}
    state = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes)).state_dict()
    released = {name: t.mT.contiguous() if ".experts." in name else t for name, t in state.items()}
    return state, released, sizes | {"model_type": "qwen3_vl_moe_text", "tie_word_embeddings": False}


@pytest.mark.parametrize("version", ["4.57.0", "5.3.0"])
@pytest.mark.parametrize("width", [6, 8, 16])
def test_either_orientation_loads_whatever_version_wrote_the_config(width, version):
    state, released, config = qwen3_vl_moe(width)
    expected = in_memory(state, config | {"model_type": "qwen3_moe"})
    for tensors in (state, released):
        assert_same_fused(in_memory(tensors, config | {"transformers_version": version}), expected)


@pytest.mark.parametrize("form", ["whole", "stream", "partial"])
@pytest.mark.parametrize("is_released", [False, True])
def test_a_reload_may_come_in_the_other_orientation(form, is_released):
    (first, new), config = zip(*(qwen3_vl_moe(6)[:2] for _ in range(2)), strict=True), qwen3_vl_moe(6)[2]
    base, update = (new[0], first[1]) if is_released else (first[0], new[1])
    options = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
    weights = wl.load(in_memory(base, config), **options)
    weights.reload(iter(update.items()) if form == "stream" else update, partial=form == "partial")
    assert_same(weights, wl.load(in_memory(update, config), **options))


def test_stored_orientation_is_kept_when_files_come_in_the_other(tmp_path):
    (_, first, config), (state, released, _) = qwen3_vl_moe(6), qwen3_vl_moe(6)
    weights = wl.load(save(tmp_path / "released", first, config))
    weights.reload(save(tmp_path / "resaved", state, config | {"transformers_version": "5.3.0"}))
    assert_same(weights, released)


@pytest.mark.parametrize("width", [6, 8, 16])
def test_a_module_is_filled_from_either_orientation_though_a_stack_be_square(width):
    *forms, config = qwen3_vl_moe(width)
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8, "deepstack_visual_indexes": []}
    vision |= {"out_hidden_size": 16, "num_position_embeddings": 4}
    model = transformers.Qwen3VLMoeForConditionalGeneration(
        transformers.Qwen3VLMoeConfig(text_config=config, vision_config=vision)
    )
    state, released = ({n.replace("model.", "model.language_model."): t for n, t in form.items()} for form in forms)
    for tensors in (released, state):
        wl.load_into(model, tensors, ignore="visual")
        assert_same({name: model.state_dict()[name] for name in state}, state)


def test_a_stream_cannot_change_the_orientation_of_a_square_stack():
    state, released, config = qwen3_vl_moe(8)
    weights = wl.load(in_memory(released, config), layout="fused")
    with pytest.raises(wl.CheckpointError, match="down_proj"):
        weights.reload(iter(state.items()))


def as_linears(tensors, is_interleaved):
    """gpt-oss's stacks as Unsloth stores them, or else as llm-compressor does."""
    found = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in (name for name in tensors if name.endswith("_proj") and ".experts." in name):
        parent, _, last = name.rpartition(".")
        for expert, pair in enumerate(zip(tensors[name].mT, tensors[f"{name}_bias"], strict=True)):
            for kind, value in zip(("weight", "bias"), pair, strict=True):
                if is_interleaved:
                    found[f"{parent}.{last}s.{expert}.{kind}"] = value
                elif last == "down_proj":
                    found[f"{parent}.{expert}.down_proj.{kind}"] = value
                else:
                    found[f"{parent}.{expert}.gate_proj.{kind}"] = value[::2]
                    found[f"{parent}.{expert}.up_proj.{kind}"] = value[1::2]
    return found


@pytest.mark.parametrize("mesh", [{}, {"ep_size": 2, "ep_rank": 1}], ids=str)
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_gpt_oss_with_a_linear_for_each_expert(saved, is_interleaved, mesh):
    folder = saved("gpt_oss")[1]
    tensors, config = read(folder)
    linears = as_linears(tensors, is_interleaved)
    assert_same_fused(in_memory(linears, config), folder, **mesh)
    assert_same(wl.load(in_memory(linears, config)), linears)


@pytest.mark.parametrize("stored", ["stacks", "interleaved", "apart"])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_gpt_oss_adapters_in_one_form_merge_into_any(saved, stored, is_interleaved):
    tensors, config = read(saved("gpt_oss")[1])
    merged, factors = as_linears(tensors, is_interleaved), {}
    for seed, name in enumerate(n for n in merged if n.startswith(EXPERTS) and n.endswith("weight") and ".2." not in n):
        module = name.removesuffix(".weight")
        factors |= adapters.pair(module, merged[name].shape, seed=seed)
        merged[name] = merged[name] + 2 * adapters.product(factors, module)
    base = in_memory(tensors if stored == "stacks" else as_linears(tensors, stored == "interleaved"), config)
    options = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
    expected = dict(wl.load(in_memory(merged, config), **options))
    torch.testing.assert_close(dict(wl.load(base, lora=adapters.in_memory(factors), **options)), expected)

    adapters.assert_factors_add_up(base, adapters.in_memory(factors), **options)


FORMS = ["stacks", "interleaved", "apart"]


def in_form(tensors, form):
    return tensors if form == "stacks" else as_linears(tensors, form == "interleaved")


def gpt_oss(seed):
    """Its `down_proj` is square, as in the releases, so no shape shows a wrong orientation."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "num_local_experts": 4}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes))
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: torch.randn(t.shape, generator=generator) for name, t in model.state_dict().items()}
    return model, tensors, model.config.to_dict()


def through_one_buffer(tensors):
    buffer = torch.empty(max(tensor.numel() for tensor in tensors.values()))
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize(("loaded", "given"), list(permutations(FORMS, 2)))
def test_gpt_oss_is_reloaded_from_any_other_form(tmp_path, loaded, given, layout):
    _, first, config = gpt_oss(0)
    options = {"layout": layout, "tp_size": 2, "tp_rank": 1, "ep_size": 2, "ep_rank": 1, "moe_tp_size": 2}
    weights = wl.load(in_memory(in_form(first, loaded), config), **options)
    for seed, way in enumerate(["stream", "partial", "mapping", "files"], 1):
        new = gpt_oss(seed)[1]
        source = {name: tensor.contiguous() for name, tensor in in_form(new, given).items()}
        if way == "stream":
            source = through_one_buffer(source)
        elif way == "files":
            source = save(tmp_path / way, {name: tensor.clone() for name, tensor in source.items()}, config)
        weights.reload(source, partial=way == "partial")
        assert_same(weights, wl.load(in_memory(in_form(new, loaded), config), **options))


@pytest.mark.parametrize(("loaded", "given"), [("stacks", "apart"), ("apart", "stacks")])
def test_gpt_oss_is_synced_from_another_form(loaded, given):
    (_, first, config), new = gpt_oss(0), gpt_oss(1)[1]
    live = [wl.load(in_memory(in_form(first, loaded), config), tp_size=2, tp_rank=n) for n in range(2)]
    Sync([in_form(new, given)], 2).send(lambda receiver, n: live[n].reload(receiver))
    for weights in live:
        assert_same(weights, wl.load(in_memory(in_form(new, loaded), config), weights.config))


@pytest.mark.parametrize("is_stream", [False, True])
def test_pieces_of_a_loaded_tensor_must_all_come_once_and_fit(is_stream):
    _, first, config = gpt_oss(0)
    weights = wl.load(in_memory(first, config))
    new = {n: t for n, t in as_linears(gpt_oss(1)[1], False).items() if n.endswith(("gate_proj.bias", "up_proj.bias"))}
    gate = f"{EXPERTS}.0.gate_proj.bias"
    for change, problem in (
        ({gate: None}, "only 7 of its 8 pieces"),
        ({f"{EXPERTS}.gate_up_projs.0.bias": torch.ones(32)}, "in two forms"),
        ({gate: torch.ones(8)}, r"would be \[16\]"),
        ({gate: torch.ones(16, dtype=torch.int32)}, "torch.int32"),
        ({f"{EXPERTS}.4.gate_proj.bias": torch.ones(16)}, "is not a tensor of the loaded model"),
    ):
        pairs = [(name, tensor) for name, tensor in (change | new | change).items() if tensor is not None]
        with pytest.raises(wl.CheckpointError, match=problem):
            weights.reload(pairs if is_stream else dict(pairs), partial=True)
        assert_same(weights, first)


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_gpt_oss_module_is_filled_from_linears(form):
    model, tensors, config = gpt_oss(0)
    linears = in_form(tensors, form)
    if form == "interleaved":
        linears = {name.replace("router.", "router.linear."): tensor for name, tensor in linears.items()}
    assert wl.load_into(model, linears).unused == ()
    assert_same(model.state_dict(), tensors)

    options = {"moe_tp_size": 2, "moe_tp_rank": 1}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**config | {"intermediate_size": 8}))
    wl.load_into(model, in_memory(linears, config), **options)
    assert_same(model.state_dict(), wl.load(in_memory(tensors, config), **options))


def test_a_gpt_oss_module_is_filled_from_packed_linears_if_they_are_dequantized():
    model, tensors, config = gpt_oss(0)
    tensors = {name: tensor.to(torch.float8_e4m3fn).float() for name, tensor in tensors.items()}
    linears = as_linears(tensors, False)
    for name in [name for name in linears if name.startswith(EXPERTS) and name.endswith("weight")]:
        linears |= {name: linears[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(())}
    source = in_memory(linears, config | {"quantization_config": {"quant_method": "fp8"}})
    wl.load_into(model, source, dequantize=True)
    assert_same(model.state_dict(), tensors)
    with pytest.raises(wl.CheckpointError, match="dequantize=True"):
        wl.load_into(model, source)
