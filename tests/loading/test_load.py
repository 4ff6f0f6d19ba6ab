import gc
import io
import sys
import weakref

import pytest
import torch

import weightlib as wl
from tests.support import tiny
from weightlib.runtime.reader import Reader

LAYER = "model.layers.1"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def test_the_default_is_the_stored_tensors(tmp_path):
    tensors = tiny.save_llama(tmp_path, torch.bfloat16, shards=3, attention_bias=True)
    weights = wl.load(tmp_path)
    tiny.assert_same(weights, tensors)
    assert weights.stats.bytes_read == weights.stats.bytes_kept == sum(t.nbytes for t in tensors.values())
    assert weights.stats.seconds > 0
    with pytest.raises(TypeError):
        weights[HEAD] = tensors[HEAD]


def test_a_fused_share(tmp_path):
    stored = tiny.save_llama(tmp_path)
    plan = wl.plan(tmp_path, wl.LoadConfig(tp_size=4, layout="fused"), tp_rank=2)
    weights = plan.run()
    q, k, v, o = (stored[f"{LAYER}.self_attn.{name}_proj.weight"] for name in "qkvo")
    assert torch.equal(weights[f"{LAYER}.self_attn.qkv_proj.weight"], torch.cat([q[16:24], k[8:], v[8:]]))
    assert torch.equal(weights[f"{LAYER}.self_attn.o_proj.weight"], o[:, 16:24])
    assert torch.equal(weights[HEAD], torch.cat([stored[HEAD][64:], torch.zeros(30, 32)]))
    assert weights.share == wl.Share(range(2), range(2, 3), range(1, 2), range(64, 66), {})
    assert plan.nbytes == weights.stats.bytes_kept
    assert plan.names == list(weights)
    assert "k_proj.weight[8:16, 0:32]" in plan.explain(f"{LAYER}.self_attn.qkv_proj.weight")
    assert "[2:32, 0:32] <- zeros" in plan.explain(HEAD)
    with pytest.raises(wl.UnknownNameError, match=r"did you mean 'lm_head\.weight'"):
        plan.explain("lm_head.weights")


def test_the_checkpoint_layout_pads_a_vocabulary_only_as_far_as_needed(tmp_path):
    stored = tiny.save_llama(tmp_path)
    weights = wl.load(tmp_path, tp_size=4, tp_rank=3)
    assert torch.equal(weights[HEAD], torch.cat([stored[HEAD][51:], torch.zeros(2, 32)]))
    assert weights.share.vocab == range(51, 66)


def test_tensors_are_ordinary_and_their_own(tmp_path):
    stored = tiny.llama_tensors(tiny.llama_config(vocab_size=20_000))
    with torch.inference_mode(), torch.device("meta"):
        weights = wl.load(stored)
    tiny.assert_same(weights, stored)
    for name, tensor in weights.items():
        assert tensor.is_contiguous() and not tensor.is_inference()
        assert tensor.data_ptr() != stored[name].data_ptr()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    torch.nn.Parameter(weights[HEAD]).sum().backward()


def test_a_tensor_is_freed_with_its_last_reference(tmp_path):
    tiny.save_llama(tmp_path)
    gc.disable()
    try:
        tensors = dict(wl.load(tmp_path))
        storage = weakref.ref(tensors[HEAD].untyped_storage())
        del tensors[HEAD]
        assert storage() is None
    finally:
        gc.enable()


def test_the_meta_device_reads_nothing(tmp_path):
    tiny.save_llama(tmp_path)
    weights = wl.load(tmp_path, device="meta")
    assert weights[HEAD].is_meta and weights[HEAD].shape == (66, 32)
    assert weights.stats.bytes_read == 0


@pytest.mark.parametrize("kept", [(EMBEDDING,), (HEAD,), (EMBEDDING, HEAD)])
def test_a_tied_head_shares_memory_however_it_is_stored(tmp_path, kept):
    config = tiny.llama_config(tie_word_embeddings=True)
    tensors = tiny.llama_tensors(config)
    table = tensors.pop(EMBEDDING)
    tiny.save(tmp_path, tensors | {name: table.clone() for name in kept}, config)
    fused = wl.load(tmp_path, layout="fused")
    assert fused[HEAD] is fused[EMBEDDING]
    assert torch.equal(fused[HEAD][:66], table)
    assert wl.load(tmp_path).keys() == {*tensors, EMBEDDING, *kept}
    last_stage = wl.load(tmp_path, pp_size=2, pp_rank=1)
    assert torch.equal(last_stage[HEAD], table) and EMBEDDING not in last_stage


def test_a_tied_head_with_other_values_is_kept_with_a_warning(tmp_path):
    tensors = tiny.llama_tensors(tiny.llama_config())
    tiny.save(tmp_path, tensors, tiny.llama_config(tie_word_embeddings=True))
    with pytest.warns(UserWarning, match="both are kept"):
        tiny.assert_same(wl.load(tmp_path), tensors)


def test_all_problems_are_listed_before_any_data_is_read(tmp_path, monkeypatch):
    config = tiny.llama_config()
    tensors = tiny.llama_tensors(config)
    tensors[f"{LAYER}.mlp.up_prj.weight"] = tensors.pop(f"{LAYER}.mlp.up_proj.weight")
    tensors["model.norm.weight"] = torch.zeros(31)
    del tensors[HEAD]
    tiny.save(tmp_path, tensors, config)
    monkeypatch.delattr(Reader, "read")
    monkeypatch.delattr(Reader, "read_alike")
    with pytest.raises(wl.WeightlibError) as caught:
        wl.load(tmp_path, tp_size=3, device="cuda:99")
    for part in (
        "cuda:99 is unavailable",
        "up_proj.weight is missing",
        f"did you mean '{LAYER}.mlp.up_prj.weight'",
        "up_prj.weight in",
        "lm_head.weight is missing",
        "model.norm.weight has shape [31], but the config implies [32]",
        "4 heads do not divide",
        "tp_size values that work for all of these weights: 1, 2, 4",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 2, "tp_rank": 2, "pp_rank": 1}, r"(?s)tp_rank=2 is outside tp_size=2.*pp_rank=1"),
        ({"tp_sise": 2}, "did you mean 'tp_size'"),
        ({"tp_size": 0}, "tp_size=0"),
        ({"tp_size": True}, "expected a number"),
        ({"dtype": torch.int8}, "use quantize"),
        ({"device": "gpu"}, "not a torch device"),
        ({"layout": "vllm"}, "'checkpoint' or 'fused'"),
        ({"expert_placement": [0, 1]}, "for each EP rank"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(wl.ConfigError, match=message):
        wl.load({}, **options)


def test_options_are_frozen_and_survive_json():
    config = wl.LoadConfig(dtype="bf16", tp_size=2, expert_placement={3: [[0, 1]]})
    assert (config.dtype, config.device) == (torch.bfloat16, torch.device("cpu"))
    assert wl.LoadConfig.model_validate_json(config.model_dump_json()) == config
    with pytest.raises(ValueError, match="frozen"):
        config.tp_size = 4


def test_an_unknown_family_loads_whole_and_only_whole():
    tensors = {
        "a.weight": torch.rand(2, 3),
        "ids": torch.arange(3),
        "{i}": torch.tensor(1.0),
        "none": torch.zeros(0, 2),
    }
    cast = {name: t.half() if t.is_floating_point() else t for name, t in tensors.items()}
    tiny.assert_same(wl.load(tensors, dtype="float16", dp_size=2), cast)
    for options in ({"tp_size": 2}, {"pp_size": 2}, {"layout": "fused"}):
        with pytest.raises(wl.DeclarationError, match="declare its family"):
            wl.load(tensors, **options)


def test_the_progress_bar_appears_only_on_a_terminal(tmp_path, monkeypatch):
    tiny.save_llama(tmp_path)
    for is_terminal, options, shown in ((True, {}, True), (False, {}, False), (True, {"progress": False}, False)):
        stream = io.StringIO()
        stream.isatty = lambda answer=is_terminal: answer
        monkeypatch.setattr(sys, "stderr", stream)
        wl.load(tmp_path, **options)
        assert ("Loading" in stream.getvalue()) == shown
