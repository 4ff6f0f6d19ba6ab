import json

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.support import tiny
from tests.support.models import save_tiny
from tests.support.samples import sample

ATTENTION = "model.layers.1.self_attn"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SHARE = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
FORMS = [{}, SHARE, SHARE | {"dtype": "bfloat16"}, SHARE | {"quantize": "int8_channel"}]


@pytest.fixture
def models(tmp_path):
    """Two steps of one model: their folders, and the second's tensors."""
    tiny.save_llama(tmp_path / "old", seed=0)
    return tmp_path / "old", tmp_path / "new", tiny.save_llama(tmp_path / "new", seed=1, shards=2)


def save_adapter(folder, shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for module, (rows, columns) in shapes.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(2, columns, generator=generator)
        tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(rows, 2, generator=generator)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": list(shapes)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def addresses(weights):
    return {name: tensor.data_ptr() for name, tensor in weights.items()}


def reusing_one_buffer(tensors):
    buffer = torch.empty(max(tensor.numel() for tensor in tensors.values()))
    for name, tensor in reversed(tensors.items()):
        yield f"module.{name}", buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
        buffer.fill_(float("nan"))


@pytest.mark.parametrize("options", FORMS)
@pytest.mark.parametrize("kind", ["folder", "mapping", "stream"])
def test_a_reload_equals_a_fresh_load_at_the_same_addresses(models, kind, options):
    old, new, tensors = models
    weights = wl.load(old, **options)
    before = addresses(weights)
    weights.reload({"folder": new, "mapping": tensors, "stream": reusing_one_buffer(tensors)}[kind])
    tiny.assert_same(weights, wl.load(new, **options))
    assert addresses(weights) == before


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_float32_trainer_updates_a_bfloat16_server(tmp_path, as_stream):
    tiny.save_llama(tmp_path, torch.bfloat16)
    tensors = tiny.llama_tensors(tiny.llama_config(), seed=1)
    weights = wl.load(tmp_path).reload(iter(tensors.items()) if as_stream else tensors)
    tiny.assert_same(weights, {name: tensor.bfloat16() for name, tensor in tensors.items()})


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_partial_update_must_say_so_and_writes_only_its_part(models, as_stream):
    old, _, tensors = models
    weights, name = wl.load(old, **SHARE), f"{ATTENTION}.k_proj.weight"
    expected = {key: tensor.clone() for key, tensor in weights.items()}
    expected[f"{ATTENTION}.qkv_proj.weight"][16:24] = tensors[name][8:]
    given = list if as_stream else dict
    with pytest.raises(wl.WeightlibError, match="missing"):
        weights.reload(given([(name, tensors[name])]))
    weights.reload(given([(name, tensors[name])]), partial=True)
    tiny.assert_same(weights, expected)
    assert weights.stats.bytes_read == 0


def test_nothing_is_written_if_a_check_fails(models, tmp_path):
    old, _, tensors = models
    weights = wl.load(old, **SHARE)
    tiny.save_llama(tmp_path / "wide", intermediate_size=64)
    for source, options, message in (
        (tmp_path / "wide", {}, "would now be"),
        (tensors | {"model.norm.weight": torch.zeros(3)}, {}, "has shape"),
        (tensors | {"model.norm.wieght": torch.zeros(32)}, {"partial": True}, "did you mean"),
        ({HEAD: tensors[HEAD], EMBEDDING: tensors[HEAD][:33]}, {"partial": True}, "full tensor"),
        (None, {"tp_size": 4}, "cannot change tp_size"),
        (7, {}, "cannot use a int"),
    ):
        with pytest.raises(wl.WeightlibError, match=message) as caught:
            weights.reload(source, **options)
        assert not isinstance(caught.value, wl.StaleWeightsError)
        tiny.assert_same(weights, wl.load(old, **SHARE))


def test_a_late_failure_names_the_stale_tensors_and_any_retry_mends_them(models):
    old, new, tensors = models
    options = SHARE | {"dtype": "float16"}
    weights = wl.load(old, **options)
    overflowing = tensors | {"model.norm.weight": torch.full((32,), 1e6)}
    for retry, expected in ((None, old), (new, new)):
        with pytest.raises(wl.StaleWeightsError, match="overflows") as caught:
            weights.reload(overflowing)
        assert "model.norm.weight" in caught.value.stale
        tiny.assert_same(weights.reload(retry), wl.load(expected, **options))


def test_a_stream_that_breaks_names_only_what_it_wrote(models):
    old, _, tensors = models

    def broken():
        yield HEAD, tensors[HEAD]
        raise ConnectionError("the trainer died")

    with pytest.raises(wl.StaleWeightsError, match="the trainer died") as caught:
        wl.load(old).reload(broken())
    assert caught.value.stale == (HEAD,)


def test_a_hundred_swaps_leave_no_trace(tmp_path):
    tiny.save_llama(tmp_path / "base", torch.bfloat16)
    first = save_adapter(tmp_path / "a", {f"{ATTENTION}.q_proj": (32, 32)}, 1)
    second = save_adapter(tmp_path / "b", {f"{ATTENTION}.v_proj": (16, 32), f"{ATTENTION}.o_proj": (32, 32)}, 2)
    weights = wl.load(tmp_path / "base", lora=first, **SHARE)
    before = addresses(weights)
    for swap in range(100):
        weights.reload(lora=[first, second, None][swap % 3])
    tiny.assert_same(weights, wl.load(tmp_path / "base", lora=first, **SHARE))
    tiny.assert_same(weights.reload(lora=second), wl.load(tmp_path / "base", lora=second, **SHARE))
    tiny.assert_same(weights.reload(lora=None), wl.load(tmp_path / "base", **SHARE))
    assert weights.stats.bytes_read == (8 * 32 + 32 * 16) * 2
    assert addresses(weights) == before


def test_an_adapter_is_merged_into_the_latest_base_or_not_at_all(models, tmp_path):
    old, new, tensors = models
    adapter = save_adapter(tmp_path / "a", {f"{ATTENTION}.q_proj": (32, 32)}, 1)
    expected = wl.load(new, lora=adapter, **SHARE)
    tiny.assert_same(wl.load(old, **SHARE).reload(new).reload(lora=adapter), expected)
    tiny.assert_same(wl.load(old, lora=adapter, **SHARE).reload(reusing_one_buffer(tensors)), expected)
    weights = wl.load(old, **SHARE).reload(tensors).reload(lora=adapter)
    tiny.assert_same(weights, expected)

    tensors[f"{ATTENTION}.q_proj.weight"].add_(1)
    for lost in (weights, wl.load(old, **SHARE).reload(tensors.items())):
        with pytest.raises(wl.ReadError, match="pass the source"):
            lost.reload(lora=adapter)
    tiny.assert_same(weights, expected)


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize("stores_both", [False, True])
def test_a_trainer_lists_a_tied_head_that_must_stay_tied(tmp_path, layout, as_stream, stores_both):
    config = tiny.llama_config(tie_word_embeddings=True)
    stored = tiny.llama_tensors(config)
    tiny.save(tmp_path, stored | ({HEAD: stored[EMBEDDING].clone()} if stores_both else {}), config)
    tensors = tiny.llama_tensors(config, seed=1)
    given = (lambda mapping: iter(mapping.items())) if as_stream else dict
    weights = wl.load(tmp_path, layout=layout).reload(given(tensors | {HEAD: tensors[EMBEDDING]}))
    assert torch.equal(weights.get(HEAD, weights[EMBEDDING])[:66], tensors[EMBEDDING])
    with pytest.raises(wl.WeightlibError, match=r"new values differ|other values"):
        weights.reload(given(tensors | {HEAD: tensors[EMBEDDING] + 1}))


def test_an_adapter_cannot_untie_what_shares_memory(tmp_path):
    tiny.save_llama(tmp_path / "base", tie_word_embeddings=True)
    weights = wl.load(tmp_path / "base", layout="fused")
    with pytest.raises(wl.WeightlibError, match="shares its memory"):
        weights.reload(lora=save_adapter(tmp_path / "a", {"lm_head": (66, 32)}, 1))
    tiny.assert_same(weights, wl.load(tmp_path / "base", layout="fused"))


def test_a_new_placement_reads_only_the_experts_that_moved(tmp_path):
    experts = save_tiny(tmp_path, "mixtral").config.num_local_experts
    rest = list(range(3, experts))
    options = {"layout": "fused", "ep_size": 2}
    weights = wl.load(tmp_path, expert_placement=[[0, 1, 2], rest], **options)
    placement = {0: [[0, 3, 2], [1, *rest]], 1: [[0, 1, 2], rest]}
    weights.reload(expert_placement=placement)
    tiny.assert_same(weights, wl.load(tmp_path, expert_placement=placement, **options))
    stacks = (weights[f"model.layers.0.mlp.experts.{name}.weight"] for name in ("gate_up_proj", "down_proj"))
    assert weights.stats.bytes_read == sum(stack[1].nbytes for stack in stacks)
    assert weights.share.experts[0] == (0, 3, 2)


@pytest.mark.parametrize(("family", "layout"), [("mixtral", "fused"), ("qwen3_moe", "fused"), ("gpt2", "checkpoint")])
@pytest.mark.parametrize("as_stream", [False, True])
def test_a_transformers_trainer_may_name_and_stack_its_tensors_differently(tmp_path, family, layout, as_stream):
    model = save_tiny(tmp_path / "old", family)
    weights = wl.load(tmp_path / "old", layout=layout, tp_size=2)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)
    model.save_pretrained(tmp_path / "new")
    weights.reload(model.named_parameters() if as_stream else model.state_dict())
    tiny.assert_same(weights, wl.load(tmp_path / "new", layout=layout, tp_size=2))


@pytest.mark.parametrize("as_stream", [False, True])
def test_the_device_hook_runs_again(models, as_stream):
    old, new, tensors = models

    def repack(module, given):
        return {f"{name}.flipped": tensor.flip(0) for name, tensor in given.items()}

    weights = wl.load(old, post_process=repack, **SHARE)
    before = addresses(weights)
    weights.reload(reusing_one_buffer(tensors) if as_stream else new)
    tiny.assert_same(weights, wl.load(new, post_process=repack, **SHARE))
    assert addresses(weights) == before


def test_a_partial_update_never_mixes_two_versions_of_an_adapter(models, tmp_path):
    old, _, tensors = models
    shapes, name = {f"{ATTENTION}.{part}_proj": (32, 32) for part in "qo"}, f"{ATTENTION}.q_proj.weight"
    adapter = save_adapter(tmp_path / "a", shapes, 1)
    weights = wl.load(old, lora=adapter)
    (save_adapter(tmp_path / "b", shapes, 2) / "adapter_model.safetensors").replace(
        adapter / "adapter_model.safetensors"
    )
    with pytest.raises(wl.ReadError, match="changed"):
        weights.reload({name: tensors[name]}, partial=True)
    weights.reload({HEAD: tensors[HEAD]}, partial=True)
    assert torch.equal(weights[HEAD], tensors[HEAD])


def test_a_fused_optimizers_step_is_noticed(models, tmp_path):
    old, _, tensors = models
    parameters = {name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()}
    weights = wl.load(old).reload(parameters)
    sum(parameter.sum() for parameter in parameters.values()).backward()
    torch.optim.AdamW(parameters.values(), fused=True).step()
    with pytest.raises(wl.ReadError, match="pass the source"):
        weights.reload(lora=save_adapter(tmp_path / "a", {f"{ATTENTION}.q_proj": (32, 32)}, 1))


@pytest.mark.parametrize("last_stage", [False, True])
def test_a_stored_copy_of_a_tied_head_follows_the_embedding(tmp_path, last_stage):
    config = tiny.llama_config(tie_word_embeddings=True)
    stored = tiny.llama_tensors(config)
    tiny.save(tmp_path / "base", stored | {HEAD: stored[EMBEDDING].clone()}, config)
    adapter = save_adapter(tmp_path / "a", {f"{ATTENTION}.q_proj": (32, 32)}, 1)
    weights = wl.load(tmp_path / "base", lora=adapter, pp_size=1 + last_stage, pp_rank=int(last_stage))
    weights.reload({EMBEDDING: stored[EMBEDDING] + 1}, partial=True)
    assert torch.equal(weights[HEAD], stored[EMBEDDING] + 1)


def test_the_source_may_be_the_weights_themselves(models):
    weights, q, o = wl.load(models[0]), f"{ATTENTION}.q_proj.weight", f"{ATTENTION}.o_proj.weight"
    expected = {q: weights[o].T.clone(), o: weights[q].clone()}
    weights.reload({q: weights[o].T, o: weights[q]}, partial=True)
    tiny.assert_same({name: weights[name] for name in expected}, expected)


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_float32_trainer_is_rounded_before_it_is_quantized(tmp_path, as_stream):
    tiny.save_llama(tmp_path / "old", torch.bfloat16)
    tiny.save_llama(tmp_path / "new", torch.bfloat16, seed=1)
    tensors, options = tiny.llama_tensors(tiny.llama_config(), seed=1), SHARE | {"quantize": "fp8_channel"}
    weights = wl.load(tmp_path / "old", **options).reload(tensors.items() if as_stream else tensors)
    tiny.assert_same(weights, wl.load(tmp_path / "new", **options))


def test_a_format_that_describes_itself_in_a_tensor_needs_a_complete_source():
    source = sample("quant/bnb-nf4-dq-small")
    with pytest.raises(wl.CheckpointError, match="complete source"):
        wl.load(source, layout="fused").reload(source, partial=True)


def test_other_heads_of_the_same_shapes_are_refused(models, tmp_path):
    tiny.save_llama(tmp_path / "narrow", num_attention_heads=8, num_key_value_heads=4, head_dim=4)
    with pytest.raises(wl.CheckpointError, match="other heads"):
        wl.load(models[0]).reload(tmp_path / "narrow")


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("partial", [False, True])
def test_an_update_by_name_heeds_its_own_quantization_config(partial, dequantize):
    folder = sample("quant/gptq-v2-int3")
    config, tensors = json.loads((folder / "config.json").read_text()), dict(wl.load(folder))

    def source(**changes):
        settings = config["quantization_config"] | changes
        return wl.open_checkpoint(tensors, config=config | {"quantization_config": settings})

    weights = wl.load(folder, dequantize=dequantize)
    weights.reload(source(damp_percent=0.5), partial=partial)
    if partial or not dequantize:
        with pytest.raises(wl.CheckpointError, match="gptq_v2"):
            weights.reload(source(checkpoint_format="gptq", format="gptq"), partial=partial)
    tiny.assert_same(weights, wl.load(folder, dequantize=dequantize))


@pytest.mark.parametrize("partial", [False, True])
def test_an_update_by_name_heeds_its_own_heads(models, partial):
    old, _, tensors = models
    config = tiny.llama_config(num_attention_heads=8, num_key_value_heads=4, head_dim=4)
    with pytest.raises(wl.CheckpointError, match="other heads"):
        wl.load(old).reload(wl.open_checkpoint(tensors, config=config), partial=partial)
