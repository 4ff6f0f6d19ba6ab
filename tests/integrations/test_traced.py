import pytest
import torch
from torch import nn

import weightlib as wl
from tests.integrations.engines import Engine, TensorParallelLlama, assert_traces_exactly, blank
from tests.support.samples import sample
from tests.support.tiny import llama_config, llama_tensors, save, save_llama
from weightlib.integrations import load_traced


def engine_for(tensors, rank=1, size=2, **more):
    return TensorParallelLlama({name: t.shape for name, t in tensors.items()}, rank, size, **more)


def test_only_the_share_is_read(tmp_path):
    tensors = save_llama(tmp_path, shards=3, vocab_size=4096)
    report = assert_traces_exactly(engine_for(tensors), tmp_path, tensors)
    assert (sorted(report.traced), report.fallbacks, report.unread) == (sorted(tensors), {}, ())
    assert 0.5 <= report.bytes_read / sum(t.nbytes for t in tensors.values()) < 0.52


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("adapter", ["lora-all-linear", "lora-dora"])
def test_an_adapter_is_merged_into_the_share(adapter, dtype):
    merged = wl.load(sample("base-llama"), lora=sample(adapter))
    engine = engine_for(merged, dtype=dtype)
    report = assert_traces_exactly(engine, sample("base-llama"), merged, lora=sample(adapter))
    assert not report.fallbacks


def test_packed_weights_are_dequantized_into_the_share():
    plain = wl.load(sample("gptq-int4-descact"), dequantize=True)
    engine = engine_for(plain, dtype=plain["model.layers.0.mlp.up_proj.weight"].dtype)
    assert not assert_traces_exactly(engine, sample("gptq-int4-descact"), plain, dequantize=True).fallbacks


def test_what_weightlib_does_not_know_loads_as_stored(tmp_path):
    tensors = {"x.codes": torch.arange(6, dtype=torch.int8), "mtp.weight": torch.ones(6)}
    save(tmp_path, tensors, llama_config(quantization_config={"quant_method": "next_year"}))
    engine = Engine(lambda e, w: (e.p.copy_(w["x.codes"]), e.q.copy_(w["mtp.weight"])), p=blank(6), q=blank(6))
    assert len(assert_traces_exactly(engine, tmp_path, tensors).traced) == 2


def half_filling():
    return Engine(lambda e, w: e.p[:32].copy_(w["model.norm.weight"]), p=blank(128), q=blank(3))


def test_every_unfilled_parameter_is_named(tmp_path):
    with pytest.raises(wl.CheckpointError) as error:
        load_traced(half_filling(), {"model.norm.weight": torch.ones(32)})
    first, second = error.value.problems
    assert first.startswith("only 25% of p was filled") and second.startswith("q was not filled")


def test_a_refused_load_leaves_the_module_as_it_was():
    engine = half_filling()
    with pytest.raises(wl.CheckpointError) as error:
        load_traced(engine, {"model.norm.weight": torch.ones(32)})
    assert not isinstance(error.value, wl.StaleWeightsError) and (engine.p == 7).all()


def test_a_repeated_write_does_not_count_twice():
    engine = Engine(lambda e, w: [e.p[:2].copy_(w["a"]) for _ in range(2)], p=blank(4))
    with pytest.raises(wl.CheckpointError, match="only 50% of p"):
        load_traced(engine, {"a": torch.ones(2)})


def test_a_parameter_left_on_meta_is_unfilled():
    engine = Engine(lambda e, w: e.p.copy_(w["a"]), p=torch.empty(2, device="meta"))
    with pytest.raises(wl.CheckpointError, match="p was not filled"):
        load_traced(engine, {"a": torch.ones(2)})


def test_unfilled_parameters_can_be_allowed():
    engine = half_filling()
    load_traced(engine, {"model.norm.weight": torch.ones(32)}, allow_unfilled="^[pq]")
    assert engine.p.tolist() == [1] * 32 + [7] * 96


def test_padding_is_allowed_only_if_the_family_finds_the_checkpoint_complete(tmp_path):
    config = llama_config()
    tensors = llama_tensors(config)
    assert_traces_exactly(half_filling(), save(tmp_path / "whole", tensors, config), tensors, allow_unfilled=["q"])
    del tensors["model.layers.1.self_attn.v_proj.weight"]
    with pytest.raises(wl.CheckpointError, match="only 25% of p"):
        load_traced(half_filling(), save(tmp_path / "short", tensors, config), allow_unfilled=["q"])


def test_the_engine_s_refusal_names_the_tensor(tmp_path):
    tensors = save_llama(tmp_path)
    del tensors["model.norm.weight"]
    with pytest.raises(wl.CheckpointError, match=r"refused the checkpoint at model\.norm\.weight"):
        load_traced(engine_for(tensors), tmp_path)


def test_any_function_can_be_the_loader():
    module, tensors = nn.Linear(3, 2), {"weight": torch.randn(2, 3), "bias": torch.randn(2)}
    report = load_traced(module, tensors, load_weights=lambda pairs: module.load_state_dict(dict(pairs)))
    assert len(report.traced) == 2 and torch.equal(module.weight, tensors["weight"])


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Linear(1, 1), {}, "no load_weights"),
        (half_filling(), {"device": "meta"}, "device does not apply"),
    ],
)
def test_bad_arguments(module, options, message):
    with pytest.raises(wl.ConfigError, match=message):
        load_traced(module, {"a": torch.ones(2)}, **options)


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize(
    "convert", [lambda t: t, lambda t: t + 1, lambda t: (t + 1).half()], ids=["as is", "sum", "cast"]
)
def test_an_overflow_in_the_engines_own_cast_is_refused(trace, convert):
    module = torch.nn.Linear(2, 1, bias=False, dtype=torch.float16)

    def load_weights(pairs):
        for _, tensor in pairs:
            module.weight.copy_(convert(tensor))

    load_traced(module, {"weight": torch.tensor([[6e4, -torch.inf]])}, load_weights=load_weights, trace=trace)
    with pytest.raises(wl.WeightlibError, match=r"weight.*overflows"):
        load_traced(module, {"weight": torch.tensor([[1e5, 0.0]])}, load_weights=load_weights, trace=trace)
