"""The protocol for writing into live tensors, on every entry point that does."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, prune
from torch.testing._internal.two_tensor import TwoTensor

import weightlib as wl
from tests.integrations.engines import TensorParallelLlama
from tests.lora.adapters import in_memory, pair, save
from tests.support import tiny
from tests.support.samples import sample
from tests.test_entry_points import module_like
from weightlib.integrations import load_traced
from weightlib.loading.borrowed import checksum
from weightlib.planner.planner import Planner
from weightlib.runtime.executor import Executor

CONFIG = tiny.llama_config()
OLD, NEW, NEWER = (tiny.llama_tensors(CONFIG, seed=seed) for seed in range(3))
Q, NORM = "model.layers.0.self_attn.q_proj", "model.norm.weight"
ONES = {"0.weight": torch.ones(8, 8), "0.bias": torch.zeros(8)}


def opened(tensors):
    return wl.open_checkpoint(tensors, config=CONFIG)


def live_weights(dtype):
    weights = wl.load(opened(OLD), dtype=dtype)
    return weights, weights.reload


def live_module(dtype):
    wl.load_into(module := module_like(OLD).to(dtype), opened(OLD))
    return dict(module.named_parameters()), lambda source: wl.load_into(module, source)


def live_engine(dtype):
    load_traced(engine := TensorParallelLlama({n: t.shape for n, t in OLD.items()}, 0, 1, dtype), opened(OLD))
    return {name.replace("/", "."): t for name, t in engine.held.items()}, lambda source: load_traced(engine, source)


every_destination = pytest.mark.parametrize("live", [live_weights, live_module, live_engine])


@every_destination
def test_a_failure_in_mid_write_names_what_is_stale(live):
    tensors, write = live(torch.float16)
    with pytest.raises(wl.StaleWeightsError, match=r"(?s)overflows.*now stale") as caught:
        write(opened(NEW | {NORM: torch.full((32,), 1e6)}))
    stale = {name.removeprefix("held.").replace("/", ".") for name in pickle.loads(pickle.dumps(caught.value)).stale}
    assert {name for name, tensor in tensors.items() if not torch.equal(tensor, OLD[name].half())} <= stale
    assert NORM in stale


@every_destination
def test_a_vanished_file_is_found_before_the_first_write(live, tmp_path):
    tensors, write = live(torch.float32)
    source = wl.open_checkpoint(tiny.save(tmp_path, NEW, CONFIG, shards=3))
    max(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(wl.ReadError, match="missing") as caught:
        write(source)
    assert not isinstance(caught.value, wl.StaleWeightsError)
    tiny.assert_same({name: tensor.detach() for name, tensor in tensors.items()}, OLD)


@every_destination
def test_versions_are_bumped(live, tmp_path):
    tensors, write = live(torch.float32)
    before = {name: tensor._version for name, tensor in tensors.items()}
    write(tiny.save(tmp_path, NEW, CONFIG))
    assert all(tensor._version > before[name] for name, tensor in tensors.items())


@every_destination
def test_two_writers_take_turns(live, monkeypatch):
    tensors, write = live(torch.float32)
    inside, overlapped, run = set(), threading.Event(), Executor.run

    def lingering(executor, tasks):
        inside.add(executor)
        if len(inside) > 1:
            overlapped.set()
        overlapped.wait(0.05)
        run(executor, tasks)
        inside.discard(executor)

    monkeypatch.setattr(Executor, "run", lingering)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [opened(NEW), opened(NEWER)]))
    assert not overlapped.is_set()
    last = NEW if torch.equal(tensors[NORM], NEW[NORM]) else NEWER
    tiny.assert_same({name: tensor.detach() for name, tensor in tensors.items()}, last)


def test_a_stream_cannot_reload_the_weights_that_it_feeds():
    weights = wl.load(opened(OLD))

    def stream():
        weights.reload(NEWER)
        yield from NEW.items()

    with pytest.raises(wl.ConfigError, match="being updated"):
        weights.reload(stream())
    tiny.assert_same(weights, OLD)


def test_a_stale_error_is_also_of_its_causes_class():
    broken = pair(Q, (32, 32))
    broken[f"{Q}.lora_A.weight"][0, 0] = torch.nan
    with pytest.raises(wl.AdapterError) as caught:
        wl.load_into(module_like(OLD), opened(NEW), lora=in_memory(broken))
    copied = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copied, wl.StaleWeightsError) and isinstance(copied, wl.AdapterError)
    assert f"{Q}.weight" in copied.stale


def linear():
    return nn.Sequential(nn.Linear(8, 8))


def test_an_offloaded_module_is_refused_and_the_remedy_works(tmp_path):
    for offload in (accelerate.cpu_offload, lambda model, **how: accelerate.disk_offload(model, tmp_path, **how)):
        model = offload(linear(), execution_device=torch.device("cpu"))
        with pytest.raises(wl.ConfigError, match="remove_hook_from_submodules"):
            wl.load_into(model, ONES)
        accelerate.hooks.remove_hook_from_submodules(model)
        wl.load_into(model, ONES)
        assert model(torch.ones(1, 8))[0, 0] == 8


def test_a_module_that_fsdp_has_gathered_keeps_its_new_weights():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(linear(), mesh=dist.device_mesh.init_device_mesh("cpu", (1,)), reshard_after_forward=False)
        model(torch.ones(1, 8))
        wl.load_into(model, ONES)
        model.reshard()
        assert model(torch.ones(1, 8))[0, 0] == 8
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda part: prune.l1_unstructured(part, "weight", 8),
    ],
)
def test_a_computed_weight_is_filled_from_its_own_state_or_refused(change):
    model, other = linear().eval(), linear().eval()
    change(model[0]), change(other[0])
    with pytest.raises(wl.CheckpointError, match=r"0\.weight has no place"):
        wl.load_into(model, ONES)
    wl.load_into(model, other.state_dict())
    assert torch.equal(model(torch.ones(1, 8)), other(torch.ones(1, 8)))


def test_a_tensor_subclass_that_wraps_its_values_is_refused():
    model = linear()
    model[0].weight = nn.Parameter(TwoTensor(torch.zeros(8, 8), torch.zeros(8, 8)))
    with pytest.raises(wl.ConfigError, match="TwoTensor that keeps its values in another form"):
        wl.load_into(model, ONES)


def test_a_complete_reload_never_takes_a_newer_adapter_unasked(tmp_path):
    first = save(tmp_path / "live", pair(Q, (32, 32)))
    weights = wl.load(opened(OLD), lora=first)
    before = copy.deepcopy(weights)
    (save(tmp_path / "b", pair(Q, (32, 32), seed=1)) / "adapter_model.safetensors").replace(
        first / "adapter_model.safetensors"
    )
    with pytest.raises(wl.ReadError, match=r"changed.*pass lora="):
        weights.reload(NEW)
    tiny.assert_same(weights, before)
    tiny.assert_same(weights.reload(NEW, lora=first), wl.load(opened(NEW), lora=first))


def test_an_adapter_in_memory_stays_as_it_was_given():
    factors = pair(Q, (32, 32))
    weights, expected = (wl.load(opened(tensors), lora=in_memory(factors)) for tensors in (OLD, NEW))
    factors[f"{Q}.lora_A.weight"].add_(1)
    tiny.assert_same(weights.reload(NEW), expected)


def test_side_files_that_are_gone_still_count(tmp_path):
    """Without it, GPTQ's second version would be decoded as its first."""
    stored = wl.open_checkpoint(sample("quant/autoround-gptqmodel"))
    tensors, settings = dict(wl.load(stored, family="none")), stored.config.quantization_config
    stated = {"quant_method": "gptq"} | {key: settings[key] for key in ("bits", "group_size", "sym")}
    tiny.save(tmp_path, tensors, stored.config.raw | {"quantization_config": stated})
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    weights = wl.load(tmp_path, dequantize=True)
    (tmp_path / "quantize_config.json").unlink()
    for source in (tensors.items(), tensors):
        tiny.assert_same(weights.reload(source), wl.load(stored, dequantize=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.copy_(t[[1, 0, *range(2, 64)]]),
        lambda t: t.copy_(t.flip(1)),
        lambda t: t.copy_(t.roll(4, 0)),
        lambda t: t[:2, 1].neg_(),
        lambda t: t.view(torch.int32).bitwise_not_(),
        lambda t: (t.view(torch.int32)[0, 0].add_(1), t.view(torch.int32)[0, 2].sub_(1)),
    ],
)
def test_a_checksum_notices_values_that_only_move_or_cancel(change):
    tensor = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    before = checksum(tensor)
    assert checksum(tensor.clone()) == before
    change(tensor)
    assert checksum(tensor) != before


def test_buckets_are_planned_once(monkeypatch):
    weights, plans, plan = wl.load(opened(OLD), layout="fused"), [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda planner: plans.append(planner) or plan(planner))
    for name, tensor in NEW.items():
        weights.reload({name: tensor}, partial=True)
    assert len(plans) == 1
    tiny.assert_same(weights, wl.load(opened(NEW), layout="fused"))


def test_weights_pickle_whatever_their_history(tmp_path):
    adapter, options = in_memory(pair(Q, (32, 32))), {"layout": "fused", "quantize": "fp8_channel"}
    weights = wl.load(tiny.save(tmp_path, OLD, CONFIG), lora=adapter, **options)
    for step in (lambda: weights.quant, lambda: weights.reload(NEW), lambda: weights.reload(NEWER.items())):
        step()
        copied = pickle.loads(pickle.dumps(weights))
        tiny.assert_same(copied, weights)
        assert copied.quant == weights.quant
        tiny.assert_same(copied.reload(tmp_path), wl.load(tmp_path, lora=adapter, **options))


def test_a_hook_that_cannot_be_pickled_is_missed_only_by_reload():
    weights = wl.load(opened(OLD), post_process=lambda module, tensors: tensors)
    tiny.assert_same(copy.deepcopy(weights).reload(NEW), NEW)
    copied = pickle.loads(pickle.dumps(weights))
    with pytest.raises(wl.ConfigError, match="pickled without their post_process"):
        copied.reload(NEW)
    tiny.assert_same(copied, OLD)


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_peft_models_state_is_refused_by_its_prefix(as_stream):
    state = {f"base_model.model.{name}".replace("q_proj", "q_proj.base_layer"): t for name, t in NEW.items()}
    with pytest.raises(wl.CheckpointError, match=r"prefix 'base_model\.model\.'.*merge_and_unload"):
        wl.load(opened(OLD)).reload(state.items() if as_stream else state)


def test_a_prefix_on_only_some_tensors_is_named():
    with pytest.raises(wl.CheckpointError, match=r"without the prefix 'draft\.'"):
        wl.load(opened(OLD)).reload({NORM: NEW[NORM], f"draft.{Q}.weight": NEW[f"{Q}.weight"]}, partial=True)


def test_metas_files_can_be_followed_by_a_stream(tmp_path):
    from tests.models.test_meta_llama import meta_tensors, save_meta

    weights = wl.load(save_meta(tmp_path, 2), tp_size=2)
    doubled = {name: 2 * tensor for name, tensor in weights.items()}
    tiny.assert_same(weights.reload((name, 2 * tensor) for name, tensor in meta_tensors().items()), doubled)
