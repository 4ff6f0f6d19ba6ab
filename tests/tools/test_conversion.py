"""With no mesh, shard writes a checkpoint that transformers loads."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

import weightlib as wl
from tests.models.test_meta_llama import save_meta
from tests.support.models import save_tiny, tiny_config
from tests.support.samples import sample
from tests.support.tiny import assert_same, llama_config, llama_tensors, save
from tests.tools.helpers import save_adapter
from tests.tools.test_synthesis import assert_transformers_loads
from weightlib.tools import shard, verify

TOKENS = torch.tensor([[1, 5, 9, 30]])


def test_pickles_become_safetensors_with_the_tokenizer_beside_them(tmp_path):
    source, out, config = tmp_path / "model", tmp_path / "out", llama_config(torch_dtype="float32")
    source.mkdir()
    tensors = llama_tensors(config)
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save({f"module.{name}": tensor for name, tensor in (tensors | buffer).items()}, source / "pytorch_model.bin")
    (source / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "optimizer.pt", ".env"):
        (source / name).write_text("{}")
    done = shard(source, out, dtype="bfloat16", shard_size="15KB")
    assert done.left_out == tuple(buffer)
    assert done.kind == "standard" and len(list(out.glob("model-*.safetensors"))) == 3
    others = {path.name for path in out.iterdir() if path.suffix != ".safetensors"}
    assert others == {"config.json", "tokenizer.json", "model.safetensors.index.json", "weightlib-checksums.json"}
    assert_same(assert_transformers_loads(out).state_dict(), {n: t.bfloat16() for n, t in tensors.items()})
    assert len(verify(out).checksummed) == 6 and verify(out).ok


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("targets", "stays_tied"), [({"model.layers.1.mlp.down_proj": (32, 48)}, True), ({"lm_head": (66, 32)}, False)]
)
def test_a_merged_adapter_gives_pefts_logits(tmp_path, targets, stays_tied):
    base = save_tiny(tmp_path / "model", "qwen2")
    adapter = save_adapter(tmp_path / "adapter", targets)
    shard(tmp_path / "model", tmp_path / "out", lora=adapter)
    merged = assert_transformers_loads(tmp_path / "out")
    assert merged.config.tie_word_embeddings == stays_tied
    expected = PeftModel.from_pretrained(base, adapter)(TOKENS).logits
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


def test_dequantizing_drops_the_quantization_config(tmp_path):
    source = sample("gptq-int4-descact")
    shard(source, tmp_path, dequantize=True, dtype="float32")
    assert not (tmp_path / "quantize_config.json").exists()
    assert_same(assert_transformers_loads(tmp_path).state_dict(), wl.load(source, dequantize=True, dtype="float32"))


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("mistral", "int8_channel"), ("mistral", "int4_group32"), ("mixtral", "fp8_channel"), ("gpt_neox", "fp8_channel")],
)
def test_quantizing_writes_a_config_that_reads_it_back(tmp_path, name, scheme):
    reference = save_tiny(tmp_path / "model", name, hidden_size=64, intermediate_size=96)
    shard(tmp_path / "model", tmp_path / "out", quantize=scheme)
    expected = wl.load(tmp_path / "model", quantize=scheme)
    assert_same(wl.load(tmp_path / "out"), expected)
    logits = assert_transformers_loads(tmp_path / "out")(TOKENS).logits
    assert torch.cosine_similarity(logits.flatten(), reference(TOKENS).logits.flatten(), dim=0) > 0.9


def test_quantizing_leaves_a_tower_as_it_is(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=tiny_config("gemma3_text"), vision_config=vision)
    reference = AutoModelForCausalLM.from_config(config)
    reference.save_pretrained(tmp_path / "model")
    shard(tmp_path / "model", tmp_path / "out", quantize="int8_channel")
    assert_same(wl.load(tmp_path / "out"), wl.load(tmp_path / "model", quantize="int8_channel"))
    tower = assert_transformers_loads(tmp_path / "out").model.vision_tower
    assert_same(tower.state_dict(), reference.model.vision_tower.state_dict())


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_scales_that_transformers_would_pass_over_are_refused(tmp_path, name):
    save_tiny(tmp_path / "model", name)
    with pytest.raises(wl.ConfigError, match="pass over its scales"):
        shard(tmp_path / "model", tmp_path / "out", quantize="int8_channel")
    assert shard(tmp_path / "model", tmp_path / "out", quantize="int8_channel", layout="fused").complete


def test_any_tensors_at_all_pass_through(tmp_path):
    tensors = {"odd": torch.ones(3, dtype=torch.bool), "scalar": torch.tensor(2.0).double(), "none": torch.ones(0, 2)}
    shard(tensors, tmp_path)
    assert_same(wl.load(tmp_path), tensors)
    with pytest.raises(wl.ConfigError, match="another source"):
        shard(tensors | {"scalar": torch.tensor(3.0).double()}, tmp_path)


def test_metas_layout_can_only_be_presharded(tmp_path):
    (source := tmp_path / "model").mkdir()
    save_meta(source, 2)
    with pytest.raises(wl.ConfigError, match=r"Meta's layout.*layout='fused'"):
        shard(source, tmp_path / "out")
    shard(source, tmp_path / "out", layout="fused")
    assert_same(wl.load(tmp_path / "out"), wl.load(source, layout="fused"))


def test_a_standard_checkpoint_keeps_its_towers(tmp_path):
    text = llama_config()
    tensors = {f"language_model.{name}": tensor for name, tensor in llama_tensors(text).items()}
    config = {"model_type": "llava", "text_config": text, "vision_config": {}}
    source = save(tmp_path / "model", tensors | {"vision_tower.patch.weight": torch.ones(2, 2)}, config)
    with pytest.raises(wl.ConfigError, match="leave vision out"):
        shard(source, tmp_path / "out", vision=False)
    shard(source, tmp_path / "out")
    assert_same(wl.load(tmp_path / "out"), wl.load(source))
