"""Models whose experts are stored in more than one form."""

import pytest
import torch
import transformers

import weightlib as wl
from tests.lora import adapters
from tests.models.stored import assert_same_fused, in_memory, read
from tests.support.tiny import assert_same, save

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
