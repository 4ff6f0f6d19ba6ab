import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import weightlib as wl
from tests.support.models import MODELS, tiny_config
from tests.support.tiny import assert_same, llama_config
from tests.tools.helpers import contents
from weightlib.tools import synth, synthesis, verify
from weightlib.tools.tensorfile import Spec, parse_size, standard_files

WIDE = llama_config(hidden_size=256, intermediate_size=1024, head_dim=64)


def assert_transformers_loads(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not (report["missing_keys"] or report["unexpected_keys"] or report["mismatched_keys"]), report
    return model


@pytest.mark.parametrize("name", MODELS)
def test_transformers_and_weightlib_load_every_family(tmp_path, name):
    done = synth(tmp_path, AutoConfig.for_model(**tiny_config(name)), shards=2, dtype="float32")
    model = assert_transformers_loads(tmp_path)
    buffers = sum(b.numel() for n, b in model.named_buffers() if n in model.state_dict())
    assert done.parameters == model.num_parameters() + buffers
    assert wl.load(tmp_path, layout="fused").stats.bytes_read == done.nbytes
    assert verify(tmp_path).problems == ()


@pytest.mark.parametrize(
    "kind", ["qwen2", "qwen3", "gemma", "gemma3", "gpt2", "falcon", "gpt_oss", "glm4_moe", "deepseek_v2", "qwen3_moe"]
)
def test_a_few_sizes_give_a_model_that_transformers_loads(tmp_path, kind):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 64, "max_position_embeddings": 16}
    if kind in ("gpt_oss", "glm4_moe", "deepseek_v2", "qwen3_moe"):
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    done = synth(tmp_path, model={"model_type": kind, **sizes})
    assert_transformers_loads(tmp_path)
    assert wl.load(tmp_path, layout="fused").stats.bytes_read == done.nbytes


def test_a_multimodal_config_gives_its_language_model_only_on_request(tmp_path):
    config = AutoConfig.for_model("gemma3", text_config=tiny_config("gemma3_text"))
    with pytest.raises(wl.ConfigError, match="--text-only"):
        synth(tmp_path, config)
    assert synth(tmp_path, config, text_only=True).model_type == "gemma3_text"
    assert_transformers_loads(tmp_path)


def test_a_text_config_may_leave_out_the_basic_sizes(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    done = synth(tmp_path, {"model_type": "gemma3", "text_config": text}, text_only=True, dry_run=True)
    with torch.device("meta"):
        assert done.parameters == AutoModelForCausalLM.from_config(AutoConfig.for_model(**text)).num_parameters()


@pytest.mark.parametrize("layers", [1, 5])
def test_lists_by_layer_follow_a_changed_depth(tmp_path, layers):
    synth(tmp_path, AutoConfig.for_model(**tiny_config("gpt_oss")), model={"num_hidden_layers": layers})
    assert len(assert_transformers_loads(tmp_path).config.layer_types) == layers


def test_values_depend_on_the_seed_and_not_on_threads_batches_or_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(synthesis, "_PIECE", 1000)
    synth(tmp_path / "one", WIDE, threads=1)
    monkeypatch.setattr(synthesis, "_BATCH_BYTES", 70_000)
    synth(tmp_path / "five", WIDE, threads=5)
    synth(tmp_path / "split", WIDE, shard_size="600KB")
    synth(tmp_path / "other", WIDE, seed=1)
    assert contents(tmp_path / "one")["model.safetensors"] == contents(tmp_path / "five")["model.safetensors"]
    tensors = load_file(tmp_path / "one/model.safetensors")
    assert_same(wl.load(tmp_path / "split"), tensors)
    assert not any(torch.equal(tensor, tensors[name]) for name, tensor in wl.load(tmp_path / "other").items())
    starts = [tuple(piece[:8].tolist()) for t in tensors.values() if t.ndim == 2 for piece in t.flatten().split(1000)]
    assert len(set(starts)) == len(starts)


@pytest.mark.parametrize("init", ["normal", "xavier", "kaiming"])
def test_each_init_has_the_deviation_of_torchs(tmp_path, init):
    synth(tmp_path, WIDE, init=init, dtype=torch.float32)
    draw = {
        "normal": lambda tensor: torch.nn.init.normal_(tensor, std=0.02),
        "xavier": torch.nn.init.xavier_normal_,
        "kaiming": torch.nn.init.kaiming_normal_,
    }[init]
    for name in ("up_proj", "down_proj"):
        weight = wl.load(tmp_path)[f"model.layers.0.mlp.{name}.weight"]
        assert weight.std().item() == pytest.approx(draw(torch.empty_like(weight)).std().item(), rel=0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_float_dtype(tmp_path, dtype):
    synth(tmp_path, llama_config(quantization_config={"quant_method": "gptq"}, torch_dtype="float32"), dtype=dtype)
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {dtype}
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert_transformers_loads(tmp_path)


def test_a_dry_run_counts_deepseek_v3_and_writes_nothing(tmp_path):
    config = AutoConfig.for_model("deepseek_v3")
    done = synth(tmp_path / "out", config, dry_run=True)
    assert round(done.parameters / 1e9) == 671
    assert not (done.written or (tmp_path / "out").exists())


def test_sparse_files_can_be_planned_and_fail_verification(tmp_path):
    done = synth(tmp_path, WIDE, sparse=True)
    assert wl.plan(tmp_path).nbytes == done.nbytes
    assert "zero-filled" in verify(tmp_path).problems[0]


def test_a_changed_size_replaces_the_configs_own_spelling(tmp_path):
    (tmp_path / "gpt2.yaml").write_text("model_type: gpt2\nn_embd: 768\nn_head: 4\nn_layer: 1\nn_positions: 8\n")
    synth(tmp_path / "out", tmp_path / "gpt2.yaml", model={"hidden_size": 16, "vocab_size": 10})
    assert assert_transformers_loads(tmp_path / "out").config.n_embd == 16
    assert synth(tmp_path / "again", tmp_path / "out").parameters == wl.plan(tmp_path / "out").nbytes // 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": {"hiden_size": 8}}, "did you mean 'hidden_size'"),
        ({"model": {"model_type": "lama"}}, "did you mean 'llama'"),
        ({"model": {"hidden_size": -1}}, "hidden_size"),
        ({"dtype": "int8"}, "is not bfloat16"),
        ({"dtype": torch.float8_e4m3fn}, "need scales"),
        ({"seed": "1"}, "whole number"),
        ({"shards": 1.5}, "whole number"),
        ({"model": {"vision_config": {}}}, "names a tower"),
        ({"init": "uniform"}, "kaiming"),
        ({"shards": 500}, "from 1 to 21 shards"),
        ({"shards": 2, "shard_size": "1GB"}, "exclude each other"),
        ({"shard_size": "big"}, "is not a size"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, message):
    with pytest.raises(wl.WeightlibError, match=message):
        synth(tmp_path / "out", llama_config(), **options)
    assert not (tmp_path / "out").exists()


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=20), st.data())
def test_shards_hold_every_tensor_once(sizes, data):
    specs = [Spec(str(n), torch.uint8, (size,)) for n, size in enumerate(sizes)]
    count, limit = data.draw(st.integers(1, len(sizes))), data.draw(st.integers(1, 3000))
    by_count, by_size = standard_files(specs, shards=count), standard_files(specs, shard_size=limit)
    assert len(by_count) == count and all(by_count.values())
    assert all(len(held) == 1 or sum(math.prod(s.shape) for s in held) <= limit for held in by_size.values())
    for files in (by_count, by_size):
        assert [spec for held in files.values() for spec in held] == specs


def test_sizes():
    assert [parse_size(s) for s in (12, "12", "5GB", "1.5 GiB", "80g")] == [12, 12, 5 * 10**9, 3 << 29, 80 * 10**9]
