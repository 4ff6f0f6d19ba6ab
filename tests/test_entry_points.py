"""Every entry point, with every kind of source, gives what `load` gives for the tidy folder."""

import json
import pickle
import re

import pytest
import torch
from torch import nn

import weightlib as wl
from tests.integrations.engines import TensorParallelLlama
from tests.lora.adapters import in_memory, pair
from tests.support import tiny
from weightlib.integrations import iter_weights, load_traced
from weightlib.lazy.tensor import Lazy, concat, patchwork
from weightlib.splits import Even
from weightlib.tools import shard

CONFIG = tiny.llama_config()
TENSORS = tiny.llama_tensors(CONFIG, seed=1)
Q, DOWN = "model.layers.1.self_attn.q_proj", "model.layers.0.mlp.down_proj"
SHARE = {"tp_size": 2, "tp_rank": 1}
FUSED = SHARE | {"layout": "fused"}


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in TENSORS.items()}


def pickled(folder, contents):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    torch.save(contents, folder / "pytorch_model.bin")
    return folder


def in_many_places(folder):
    """Each tensor's rows are in two places, and a matrix's second half is stored transposed."""
    halves = {f"{name}.{n}": half for name, t in TENSORS.items() for n, half in enumerate(t.tensor_split([5]))}
    stored = wl.open_checkpoint(
        tiny.save(folder, {k: (t.t() if k[-1] == "1" else t).contiguous() for k, t in halves.items()})
    )
    whole = wl.open_checkpoint(TENSORS, config=CONFIG)
    for name, tensor in TENSORS.items():
        first, second = (Lazy.stored(stored[f"{name}.{n}"]) for n in range(2))
        whole.tensors[name] = patchwork(name, concat([first, second.transposed() if tensor.ndim == 2 else second]))
    return whole


SOURCES = {
    "folder": lambda folder: tiny.save(folder, TENSORS, CONFIG),
    "shards": lambda folder: tiny.save(folder, TENSORS, CONFIG, shards=3),
    "file": lambda folder: tiny.save(folder, TENSORS, CONFIG) / "model.safetensors",
    "url": lambda folder: f"local://{tiny.save(folder, TENSORS, CONFIG)}",
    "training state": lambda folder: pickled(folder, {"state_dict": prefixed("module._orig_mod."), "epoch": 3}),
    "a trainer's attribute": lambda folder: tiny.save(folder, prefixed("net."), CONFIG),
    "a repeated root": lambda folder: tiny.save(folder, prefixed("model."), CONFIG),
    "memory": lambda folder: wl.open_checkpoint(TENSORS, config=CONFIG),
    "memory, under an attribute": lambda folder: wl.open_checkpoint(prefixed("net.module."), config=CONFIG),
    "many places": in_many_places,
}


@pytest.fixture(scope="module")
def tidy(tmp_path_factory):
    return SOURCES["folder"](tmp_path_factory.mktemp("tidy"))


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    folder = tmp_path_factory.mktemp("older")
    tiny.save_llama(folder, seed=2)
    return folder


@pytest.fixture(params=SOURCES)
def source(request, tmp_path):
    return SOURCES[request.param](tmp_path / "source")


@pytest.fixture
def adapter():
    return in_memory(pair(Q, (32, 32)) | pair(DOWN, (32, 48)))


def module_like(tensors):
    root = nn.Module()
    for name, tensor in tensors.items():
        owner = root
        for part in name.split(".")[:-1]:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(name.rpartition(".")[2], nn.Parameter(torch.full_like(tensor, torch.nan)))
    return root


def test_the_tidy_folder_gives_the_stored_tensors(tidy):
    tiny.assert_same(wl.load(tidy), TENSORS)


@pytest.mark.parametrize("options", [{}, FUSED | {"dtype": "bfloat16"}, FUSED | {"quantize": "int8_channel"}])
def test_load_and_a_pickled_plan(source, tidy, adapter, options):
    expected = wl.load(tidy, lora=adapter, **options)
    tiny.assert_same(wl.load(source, lora=adapter, **options), expected)
    plan = pickle.loads(pickle.dumps(wl.plan(source, lora=adapter, **options)))
    tiny.assert_same(plan.run(), expected)


def test_load_into(source, tidy, adapter):
    expected = wl.load(tidy, lora=adapter, **FUSED)
    module = module_like(expected)
    wl.load_into(module, source, lora=adapter, **FUSED)
    tiny.assert_same(module.state_dict(), expected)


def test_load_lora(source, tidy, adapter):
    found, expected = (wl.load_lora(base, {"a": adapter}, **FUSED)["a"] for base in (source, tidy))
    assert len(found) == 2
    for module, segments in expected.items():
        for segment, factors in segments.items():
            assert torch.equal(found[module][segment].b @ found[module][segment].a, factors.b @ factors.a)


@pytest.mark.parametrize("partial", [False, True])
def test_reload_from_it(source, tidy, older, adapter, partial):
    weights = wl.load(older, lora=adapter, **FUSED).reload(source, partial=partial)
    tiny.assert_same(weights, wl.load(tidy, lora=adapter, **FUSED))
    tiny.assert_same(weights.reload(lora=None), wl.load(tidy, **FUSED))


@pytest.mark.parametrize("prefix", ["", "net."])
@pytest.mark.parametrize("form", ["adapter", "stream", "partial stream", "partial mapping"])
def test_reload_after_it(source, tidy, adapter, form, prefix):
    weights, tensors = wl.load(source, **FUSED), TENSORS
    new = tiny.llama_tensors(CONFIG, seed=3)
    if form != "adapter":
        changed = new if form == "stream" else {f"{Q}.weight": new[f"{Q}.weight"]}
        given, tensors = {prefix + name: tensor for name, tensor in changed.items()}, TENSORS | changed
    if form == "adapter":
        weights.reload(lora=adapter)
    else:
        weights.reload(given if form == "partial mapping" else given.items(), partial=form != "stream", lora=adapter)
    tiny.assert_same(weights, wl.load(wl.open_checkpoint(tensors, config=CONFIG), lora=adapter, **FUSED))


@pytest.mark.parametrize("trace", [False, True])
def test_load_traced(source, tidy, trace):
    engine = TensorParallelLlama({name: tensor.shape for name, tensor in TENSORS.items()}, rank=1, size=2)
    load_traced(engine, source, trace=trace)
    tiny.assert_same({name.replace("/", "."): t for name, t in engine.held.items()}, wl.load(tidy, **SHARE))


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, FUSED])
def test_iter_weights(source, tidy, options):
    tiny.assert_same(dict(iter_weights(source, **options)), wl.load(tidy, **options))


def test_a_declared_weight(source):
    weight = wl.AtomicWeight("down", [wl.CkptWeightInfo("model.layers.{i}.mlp.down_proj.weight")], split=(None, Even()))
    tiny.assert_same(weight.load(source, 0, "cpu", wl.LoadConfig(**SHARE)), {"down": TENSORS[f"{DOWN}.weight"][:, 24:]})


def test_a_declared_weight_may_keep_the_trainers_prefix(tmp_path):
    weight = wl.AtomicWeight("norm", [wl.CkptWeightInfo("net.model.norm.weight")])
    tiny.assert_same(weight.load(SOURCES["a trainer's attribute"](tmp_path)), {"norm": TENSORS["model.norm.weight"]})


@pytest.mark.parametrize("options", [{}, {"tp_size": 2, "layout": "fused"}])
def test_shard(source, tidy, tmp_path, options):
    shard(source, tmp_path / "out", **options)
    own = options and FUSED
    tiny.assert_same(wl.load(tmp_path / "out", **own), wl.load(tidy, **own))


def test_a_presharded_folder_serves_every_entry_point_that_needs_only_a_share(tidy, older, tmp_path):
    shard(tidy, out := tmp_path / "out", tp_size=2, layout="fused")
    expected = wl.load(tidy, **FUSED)
    tiny.assert_same(pickle.loads(pickle.dumps(wl.plan(out, **SHARE))).run(), expected)
    tiny.assert_same(dict(iter_weights(out, **SHARE)), expected)
    tiny.assert_same(wl.load(older, **FUSED).reload(out), expected)
    tiny.assert_same(wl.load(out, mmap=True, **SHARE).reload(older), wl.load(older, **FUSED))
    tiny.assert_same(wl.load(out, **SHARE), expected)
    wl.load_into(module := module_like(expected), out, **SHARE)
    tiny.assert_same(module.state_dict(), expected)
    with pytest.raises(wl.CheckpointError, match="pre-sharded, so it is not one checkpoint"):
        shard(out, tmp_path / "again")


def results_of_every_entry_point(source, older, out, **options):
    """What each makes of the whole model, in the checkpoint layout."""
    loaded = wl.load(source, **options)
    yield loaded
    yield wl.plan(source, **options).run()
    yield dict(iter_weights(source, **options))
    yield wl.load(older, **options).reload(source)
    yield wl.load(older, **options).reload(source, partial=True)
    wl.load_into(module := module_like(loaded), source, **options)
    yield module.state_dict()
    load_traced(engine := TensorParallelLlama({name: t.shape for name, t in loaded.items()}, 0, 1), source, **options)
    yield {name.replace("/", "."): tensor for name, tensor in engine.held.items()}
    shard(source, out, **options)
    yield wl.load(out, family="none")


@pytest.mark.parametrize(
    "left_out", [r"^v_stray\.", [r"v_stray", "lm_head"], ["v_stray", r"layers\.1\."], ["v_st", "0.self_attn.k"]]
)
def test_ignore_leaves_tensors_out_everywhere(older, tmp_path, left_out):
    source = tiny.save(tmp_path / "source", TENSORS | {"v_stray.weight": torch.ones(1, 32)}, CONFIG)
    with pytest.raises(wl.CheckpointError, match=r"v_stray\.weight .* is unexpected.*ignore="):
        wl.plan(source)
    patterns = wl.LoadConfig(ignore=left_out).ignore
    expected = {name: t for name, t in TENSORS.items() if not any(re.search(p, name) for p in patterns)}
    for found in results_of_every_entry_point(source, older, tmp_path / "out", ignore=left_out):
        tiny.assert_same(found, expected)


@pytest.mark.parametrize("family", ["llama", "none"])
def test_family_overrules_the_config_everywhere(tmp_path, family):
    config = CONFIG | {"model_type": "qwen3"}
    source, older = (tiny.save(tmp_path / str(n), tiny.llama_tensors(CONFIG, seed=n), config) for n in (1, 2))
    with pytest.raises(wl.CheckpointError, match="q_norm"):
        wl.plan(source)
    for found in results_of_every_entry_point(source, older, tmp_path / "out", family=family):
        tiny.assert_same(found, TENSORS)


def test_an_overflow_in_a_cast_is_the_same_error_everywhere(older, tmp_path):
    name, half = f"{DOWN}.weight", {"dtype": "float16"}
    tensors = TENSORS | {name: TENSORS[name].index_fill(0, torch.tensor(3), 70000)}
    source, loaded = tiny.save(tmp_path / "source", tensors, CONFIG), wl.load(older, **half)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    declared = wl.AtomicWeight("down", [wl.CkptWeightInfo(name)])
    calls = [
        lambda: wl.load(source, **half),
        lambda: wl.load(source, quantize="int8_channel").dequantize(DOWN, "float16"),
        lambda: wl.load(source).dequantize(DOWN, "float16"),
        lambda: dict(iter_weights(source, **half)),
        lambda: wl.load(older, **half).reload(source),
        lambda: wl.load(older, **half).reload(iter(tensors.items())),
        lambda: wl.load(older, **half).reload({name: tensors[name]}, partial=True),
        lambda: wl.load(older, post_process=lambda _, module: module, **half).reload(source),
        lambda: wl.load_into(module_like(loaded), source),
        lambda: load_traced(TensorParallelLlama(shapes, 0, 1, torch.float16), source),
        lambda: load_traced(TensorParallelLlama(shapes, 0, 1, torch.float16), source, trace=False, **half),
        lambda: declared.load(source, 0, "cpu", wl.LoadConfig(**half)),
        lambda: shard(source, tmp_path / "out", **half),
    ]
    for call in calls:
        with pytest.raises(wl.ReadError, match=rf"{name}: the value \d+(\.\d+)? overflows torch\.float16; load with"):
            call()
