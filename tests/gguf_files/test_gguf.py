"""GGUF files load as transformers' own GGUF loading has them, on every rank and through every entry point."""

import pickle
import random
import struct
import sys
from functools import cache

import gguf
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import weightlib as wl
from tests.gguf_files.writing import Type, converted, tiny_model, write
from tests.integrations.engines import TensorParallelLlama
from tests.lora.adapters import Q, assert_close, in_memory, pair
from tests.support.http_server import WebServer
from weightlib import tools
from weightlib.integrations import load_traced
from weightlib.testing import check_laws

ARCHITECTURES = {
    "llama": ("llama", {"attention_bias": True}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", {}),
}
VALUES = {"dequantize": True, "dtype": "float32"}
SHARE = {"tp_size": 2, "tp_rank": 1, "layout": "fused"}


@cache
def model_of(architecture):
    model_type, changes = ARCHITECTURES[architecture]
    return tiny_model(model_type, **changes)


def saved(path, architecture="llama", kind=Type.Q8_0, tensors=(), metadata=(), **options):
    own, keys = converted(model_of(architecture), architecture)
    own = {name: tensor for name, tensor in (own | dict(tensors)).items() if tensor is not None}
    return write(path, architecture, own, keys | dict(metadata), lambda name: kind, **options)


def same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize("kind", [Type.F16, Type.Q4_0], ids=["F16", "Q4_0"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_values_and_config_are_those_of_transformers(tmp_path, architecture, kind):
    model, path = model_of(architecture), saved(tmp_path / "model.gguf", architecture, kind)
    theirs = load_gguf_checkpoint(str(path), return_tensors=True, model_to_load=model)
    config = wl.open_checkpoint(tmp_path).config
    shared = theirs["config"].keys() & config.raw.keys()
    assert len(shared) >= 10 and {k: config.raw[k] for k in shared} == {k: theirs["config"][k] for k in shared}
    reference = wl.open_checkpoint(theirs["tensors"], config=model.config)
    for share in ({"layout": "fused"}, SHARE, {"layout": "fused", "tp_size": 4, "tp_rank": 2, "pp_size": 2}):
        same(wl.load(path, **share, **VALUES), wl.load(reference, **share))
    packed, expected = wl.load(path, **SHARE), wl.load(reference, **SHARE)
    assert bool(packed.quant) == (kind == Type.Q4_0)
    assert all(packed.dequantize(module).equal(expected.dequantize(module)) for module in packed.quant)


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_a_converted_file_is_the_model_that_from_pretrained_gives(tmp_path, architecture):
    path = saved(
        tmp_path / "model.gguf",
        architecture,
        tensors={f"blk.{n}.attn_{part}.bias": None for n in range(2) for part in ("q", "k", "v", "output")},
    )
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32).eval()
    tools.shard(path, tmp_path / "out", **VALUES)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    same(ours.state_dict(), theirs.state_dict())
    filled = AutoModelForCausalLM.from_config(ours.config)
    wl.load_into(filled, path, dequantize=True)
    tokens = torch.arange(9)[None]
    assert filled.eval()(tokens).logits.equal(ours(tokens).logits)


@pytest.mark.parametrize("kind", sorted(gguf.quants._type_traits.keys() - {Type.BF16}), ids=lambda kind: kind.name)
def test_every_block_format_is_cut_packed(tmp_path, kind):
    path = write(tmp_path / "w.gguf", "other", {"w.weight": torch.randn(6, 512)}, types=lambda name: kind)
    stored = gguf.GGUFReader(path).tensors[0].data
    whole = torch.from_numpy(gguf.dequantize(stored, kind))
    columns = wl.AtomicWeight("w.weight", [wl.CkptWeightInfo("w.weight")], split=(None, wl.splits.Even()))
    weight = wl.WeightModule.create(columns, wl.QuantConfig.from_checkpoint(path))
    rank = wl.LoadConfig(tp_size=2, tp_rank=1)
    assert weight.load(path, load_config=rank)["w.weight"].equal(torch.tensor(stored).chunk(2, 1)[1])
    assert weight.load(path, load_config=rank.replace(**VALUES))["w.weight"].equal(whole[:, 256:])


def test_a_cut_inside_a_block_or_a_fusion_of_two_types_needs_dequantizing(tmp_path):
    tensors, metadata = converted(model_of("qwen3"), "qwen3")
    path = write(tmp_path / "m.gguf", "qwen3", tensors, metadata, lambda n: Type.Q8_0 if "attn_v" in n else Type.Q4_1)
    with pytest.raises(wl.QuantError, match=r"Q4_1.*Q8_0.*dequantize=True"):
        wl.plan(path, layout="fused")
    with pytest.raises(wl.SplitError, match="dequantize=True"):
        wl.plan(path, ffn_tp_size=8, ffn_tp_rank=0)
    assert wl.load(path, tp_size=2).quant["model.layers.0.self_attn.v_proj"].params["type"] == "Q8_0"
    assert check_laws(path, dequantize=True, ffn_tp_size=8, ffn_tp_rank=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3moe"])
def test_the_other_entry_points(tmp_path, architecture):
    path, lora = saved(tmp_path / "model.gguf", architecture), in_memory(pair(Q, (128, 64)))
    plain = wl.open_checkpoint(dict(wl.load(path, **VALUES)), config=model_of(architecture).config)
    assert check_laws(path) and tools.verify(path).problems == () and tools.inspect(path)
    same(pickle.loads(pickle.dumps(wl.plan(path, **SHARE, **VALUES))).run(), wl.load(plain, **SHARE))
    same(wl.load(wl.open_checkpoint(path, config=plain.config), **VALUES), wl.load(plain))
    assert "model.gguf" in wl.plan(path).explain("model.norm.weight")
    tools.shard(path, tmp_path / "ranks", tp_size=2, layout="fused")
    module = "model.layers.1.self_attn.qkv_proj"
    assert wl.load(tmp_path / "ranks", **SHARE).dequantize(module).equal(wl.load(plain, **SHARE).dequantize(module))
    tools.shard(path, tmp_path / "packed")
    same(wl.load(tmp_path / "packed", **VALUES), wl.load(plain))
    held = wl.load(plain, ignore=["o_proj.bias"])  # The test's engine cannot take that one.
    engine = TensorParallelLlama({name: tensor.shape for name, tensor in held.items()}, 0, 1)
    load_traced(engine, path, ignore=["o_proj.bias"], **VALUES)
    same({name.replace("/", "."): tensor for name, tensor in engine.held.items()}, held)
    weights = wl.load(path, **SHARE, **VALUES)
    assert_close(weights.reload(lora=lora), wl.load(plain, lora=lora, **SHARE))

    floats = wl.load(saved(tmp_path / "floats.gguf", architecture, Type.F32), **SHARE)
    new = dict(wl.load(plain))
    new["model.norm.weight"] = new["model.norm.weight"] + 2
    same(floats.reload(iter(new.items())), wl.load(wl.open_checkpoint(new, config=plain.config), **SHARE))


def test_a_rank_reads_its_share_from_a_url(tmp_path):
    path = saved(tmp_path / "model.gguf")
    with WebServer() as server:
        server.put("model.gguf", path.read_bytes())
        same(wl.load(f"{server.url}/model.gguf", pp_size=2, pp_rank=1), wl.load(path, pp_size=2, pp_rank=1))
        assert server.bytes_sent() < 0.7 * path.stat().st_size


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"scaling.type": "none", "scaling.factor": 2.0}, None),
        ({"scale_linear": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        (
            {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        ),
    ],
)
def test_a_stated_rope_scaling(tmp_path, stated, expected):
    path = saved(tmp_path / "m.gguf", metadata={f"llama.rope.{key}": value for key, value in stated.items()})
    assert wl.open_checkpoint(path).config.get("rope_scaling") == expected


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files(tmp_path, small_first_shard):
    whole = wl.load(saved(tmp_path / "whole"))
    (folder := tmp_path / "split").mkdir()
    saved(folder / "m.gguf", split_max_tensors=12, small_first_shard=small_first_shard)
    parts = sorted(folder.iterdir())
    write(folder / "mmproj-f16.gguf", "clip", {"v.weight": torch.ones(2)})
    for source in (folder, parts[0], parts[-1]):
        same(wl.load(source), whole)
    saved(folder / "other.gguf")
    with pytest.raises(wl.CheckpointError, match=r"2 GGUF models.*other\.gguf"):
        wl.plan(folder)
    parts[0].rename(folder / "renamed.gguf")
    with pytest.raises(wl.CheckpointError, match=parts[0].name):
        wl.plan(parts[1])
    with pytest.raises(wl.CheckpointError, match="Keep all parts"):
        wl.plan(folder / "renamed.gguf")


@pytest.mark.parametrize(("architecture", "metadata"), [("phi3", {}), ("llama", {"llama.expert_count": 2})])
def test_other_architectures_load_whole_and_are_never_cut(tmp_path, architecture, metadata):
    tensors = {"blk.0.attn_q.weight": torch.randn(4, 64), "blk.0.ffn_up_exps.weight": torch.randn(2, 4, 32)}
    path = write(
        tmp_path / "m.gguf", architecture, tensors | {"n.weight": torch.ones(3)}, metadata, lambda _: Type.Q8_0
    )
    stored = gguf.GGUFReader(path).tensors
    same(wl.load(path), {t.name: torch.tensor(t.data) for t in stored})
    same(wl.load(path, **VALUES), {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in stored})
    for options in ({"tp_size": 2}, {"layout": "fused"}, {"pp_size": 2}):
        with pytest.raises(wl.DeclarationError, match="unverified GGUF"):
            wl.plan(path, **options)


@pytest.mark.parametrize("original", [8192, 2048])
def test_stored_rope_factors_become_the_config(tmp_path, original):
    def frequencies(config):
        return ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, "cpu")

    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"original_max_position_embeddings": original, "rope_theta": 500000.0}
    expected = frequencies(
        AutoConfig.for_model("llama", head_dim=32, max_position_embeddings=131072, rope_parameters=scaling)
    )
    factors = 500000.0 ** -(torch.arange(16) / 16) / expected[0]
    raw = wl.plan(
        saved(tmp_path / "m.gguf", kind=Type.F32, tensors={"rope_freqs.weight": factors})
    ).checkpoint.config.raw
    assert raw["rope_scaling"]["rope_type"] == ("llama3" if original == 8192 else "longrope")
    torch.testing.assert_close(frequencies(AutoConfig.for_model(**raw)), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tensors": {"blk.0.attn_gate.weight": torch.ones(32)}}, r"attn_gate\.weight.* is unexpected"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, r"layers\.1\.mlp\.up_proj\.weight is missing"),
        ({"metadata": {"llama.attention.head_count_kv": 4}}, "not 4 rotary heads"),
        ({"metadata": {"llama.rope.dimension_count": 16}}, "heads are 32 wide"),
        ({"metadata": {"llama.block_count": 1 << 30}}, "block_count"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, changes, words):
    with pytest.raises(wl.CheckpointError, match=words):
        wl.plan(saved(tmp_path / "m.gguf", **changes))


def test_a_damaged_file_raises_only_our_errors(tmp_path):
    metadata = {"tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.scores": [0.5]}
    path = saved(tmp_path / "m.gguf", metadata=metadata)
    data, header, draw = path.read_bytes(), gguf.GGUFReader(path).data_offset, random.Random(0)
    for size in (0, 3, 10, 30, 500, header - 40, header + 100, len(data) - 40):
        path.write_bytes(data[:size])
        with pytest.raises(wl.CheckpointError, match="again"):
            wl.plan(path)
    refused = 0
    for _ in range(150):
        at, value = draw.randrange(900), draw.choice([0, 1, 9, 8, 255, 1 << 31, (1 << 32) - 1])
        path.write_bytes(data[:at] + struct.pack("<I", value) + data[at + 4 :])
        try:
            wl.open_checkpoint(path)
        except wl.WeightlibError:
            refused += 1
    assert refused > 30


def test_without_the_package_the_error_names_the_extra(tmp_path, monkeypatch):
    path = saved(tmp_path / "m.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(wl.CheckpointError, match=r"weightlib\[gguf\]"):
        wl.plan(path)


@pytest.mark.parametrize("share", [{}, SHARE], ids=["whole", "share"])
def test_a_packed_embedding_stays_tied_when_dequantized(tmp_path, share):
    packed, plain = (saved(tmp_path / f"{kind.name}.gguf", "gemma3", kind) for kind in (Type.Q8_0, Type.F32))
    found, expected = wl.load(packed, **share, **VALUES), wl.load(plain, **share)
    assert found.keys() == expected.keys() and found.stats.bytes_kept == expected.stats.bytes_kept
    adapter = in_memory(pair("lm_head", (70, 64)))
    found, expected = (wl.load(path, **share, **VALUES, lora=adapter) for path in (packed, plain))
    assert_close(found, expected, tolerance=0.02)
    assert not found["lm_head.weight"].equal(found["model.embed_tokens.weight"])


def test_a_float_module_is_told_to_dequantize(tmp_path):
    with pytest.raises(wl.CheckpointError, match="pass dequantize=True"):
        wl.load_into(tiny_model("qwen3"), saved(tmp_path / "m.gguf", "qwen3"))
