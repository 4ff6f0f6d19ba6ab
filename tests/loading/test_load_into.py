import pytest
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

import weightlib as wl
from tests.support import tiny
from tests.support.models import MODELS, save_tiny

TOKENS = torch.tensor([[5, 9, 2, 7, 11, 3]])
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS)[0]


def module_of(shapes, device="cpu", dtype=torch.float32):
    """A tree of modules with a parameter under each name."""
    root = nn.Module()
    for name, shape in shapes.items():
        *path, last = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(last, nn.Parameter(torch.full(shape, torch.nan, device=device, dtype=dtype)))
    return root


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "kind", "unused"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, set()),
        ("openai-community/gpt2", transformers.AutoModelForCausalLM, set()),
        ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, {"bert.pooler", "cls.seq_relationship"}),
        ("google-bert/bert-base-uncased", transformers.AutoModel, {"cls.predictions", "cls.seq_relationship"}),
    ],
)
def test_real_models_give_the_logits_of_from_pretrained(name, kind, unused):
    reference = kind.from_pretrained(name, dtype=torch.float32)
    with init_empty_weights(include_buffers=False):
        model = kind.from_config(reference.config, dtype=torch.float32)
    report = wl.load_into(model, name)
    assert torch.equal(logits(model), logits(reference))
    assert len(list(model.parameters())) == len(list(reference.parameters()))
    assert {".".join(name.split(".")[:2]) for name in report.unused} == unused


@pytest.mark.parametrize("family", MODELS)
def test_every_family_fills_its_transformers_model(tmp_path, family):
    reference = save_tiny(tmp_path, family)
    with init_empty_weights(include_buffers=False):
        model = type(reference)(reference.config)
    assert wl.load_into(model, tmp_path).unused == ()
    tiny.assert_same(model.state_dict(), reference.state_dict())


def test_a_base_model_takes_its_part_of_a_language_model(tmp_path):
    reference = save_tiny(tmp_path, "mixtral")
    model = type(reference.model)(reference.config)
    assert wl.load_into(model, tmp_path).unused == (HEAD,)
    assert torch.equal(logits(model), logits(reference.model))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_servers_module_is_filled_in_the_fused_layout(tmp_path, device):
    tiny.save_llama(tmp_path, tie_word_embeddings=True)
    options = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
    expected = wl.load(tmp_path, dtype="bfloat16", **options)
    module = module_of({name: tensor.shape for name, tensor in expected.items()}, device, torch.bfloat16)
    module.lm_head.weight = module.model.embed_tokens.weight
    module.lm_head.weight.output_dim = 0
    before = module.lm_head.weight.data_ptr()
    report = wl.load_into(module, tmp_path, **options)
    tiny.assert_same(module.state_dict(), expected)
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert isinstance(module.lm_head.weight, nn.Parameter) and module.lm_head.weight.output_dim == 0
    assert device == "meta" or module.lm_head.weight.data_ptr() == before
    assert (report.share, report.stats.bytes_kept) == (expected.share, expected.stats.bytes_kept)


def test_a_tie_that_the_checkpoint_contradicts_is_undone(tmp_path):
    tensors = tiny.save_llama(tmp_path)
    module = module_of({name: tensor.shape for name, tensor in tensors.items()})
    module.lm_head.weight = module.model.embed_tokens.weight
    with pytest.warns(UserWarning, match="now separate"):
        wl.load_into(module, tmp_path)
    tiny.assert_same(module.state_dict(), tensors)


def test_every_mismatch_is_listed_and_nothing_is_written():
    module = module_of({"a.weight": (2,), "b.weight": (2,)})
    module.register_buffer("angles", torch.empty(2, device="meta"), persistent=False)
    source = {"a.weight": torch.ones(2), "b.weights": torch.ones(2)}
    with pytest.raises(wl.WeightlibError) as caught:
        wl.load_into(module, source)
    for part in ("parameter b.weight gets no value", "did you mean 'b.weights'", "b.weights has no place"):
        assert part in str(caught.value)
    assert "buffer angles is on the meta device" in str(caught.value)
    assert module.a.weight.isnan().all()

    wl.load_into(module, source, rename=lambda name: name.removesuffix("s"), ignore=["^angles$"])
    assert module.b.weight.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (torch.ones(1, 2), {}, r"shape \[2, 2\] in the module"),
        (torch.ones(2, 2, dtype=torch.int8), {}, "a cast would change it"),
        (torch.ones(2, 2), {"dtype": "float16"}, "convert the module first"),
    ],
)
def test_nothing_is_broadcast_or_cast_blindly(tensor, options, message):
    with pytest.raises(wl.WeightlibError, match=message):
        wl.load_into(nn.Linear(2, 2, bias=False), {"weight": tensor}, **options)


def test_a_transformers_model_with_fewer_layers_is_refused(tmp_path):
    reference = save_tiny(tmp_path, "llama")
    reference.config.num_hidden_layers = 1
    with pytest.raises(wl.CheckpointError, match=r"layers\.1\..* has no place"):
        wl.load_into(type(reference)(reference.config), tmp_path)


def test_a_saved_buffer_needs_a_value():
    with pytest.raises(wl.CheckpointError, match="buffer running_mean gets no value"):
        wl.load_into(nn.BatchNorm1d(2), {"weight": torch.ones(2), "bias": torch.ones(2)})


def test_shared_memory_is_never_overwritten_by_accident():
    module, tensors = module_of({"a": (2,), "b": (2,)}), {"a": torch.ones(2), "b": torch.zeros(2)}
    module.b.data = module.a.data
    with pytest.warns(UserWarning, match="now separate"):
        wl.load_into(module, tensors)
    tiny.assert_same(module.state_dict(), tensors)
    wl.load_into(module, module.state_dict(), rename={"a": "b", "b": "a"}.get)
    tiny.assert_same(module.state_dict(), {"a": tensors["b"], "b": tensors["a"]})


def test_other_heads_of_the_same_shapes_are_refused(tmp_path):
    tiny.save_llama(tmp_path)
    config = transformers.LlamaConfig(**tiny.llama_config(num_attention_heads=8, num_key_value_heads=4, head_dim=4))
    with pytest.raises(wl.ConfigError, match="num_attention_heads"):
        wl.load_into(transformers.LlamaForCausalLM(config), tmp_path)
