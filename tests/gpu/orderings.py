"""Programs whose result is wrong if some wait is missing. Each takes an empty folder, and runs on a side stream."""

from unittest import mock

import torch

import weightlib as wl
from tests.gpu import inputs
from tests.gpu.inputs import WIDE, keep_busy
from tests.support import tiny
from weightlib.integrations import iter_weights, iterator, load_traced
from weightlib.integrations.tracing import writes
from weightlib.lazy.tensor import Lazy
from weightlib.runtime.executor import Executor

CONFIG = tiny.llama_config(num_hidden_layers=1, **WIDE)


def tensors(seed=0):
    return tiny.llama_tensors(CONFIG, seed=seed)


def run(program, folder):
    tiny.save(folder, tensors(), CONFIG)
    torch.cuda.synchronize()
    with inputs.small_slots(), torch.cuda.stream(torch.cuda.Stream()):
        program(folder)


def assert_on_another_stream(found, expected):
    with torch.cuda.stream(torch.cuda.Stream()):
        tiny.assert_same(found, expected)


def doubled(_, module):
    keep_busy()
    return {name: tensor.clone().mul_(2) for name, tensor in module.items()}


def a_load_is_complete_on_every_stream(folder):
    keep_busy()
    assert_on_another_stream(wl.load(folder, device="cuda"), tensors())


def so_is_a_cast(folder):
    keep_busy()
    assert_on_another_stream(wl.load(folder, device="cuda", dtype="float64"), wl.load(folder, dtype="float64"))


def so_is_what_post_process_makes(folder):
    weights = wl.load(folder, device="cuda", post_process=doubled)
    assert_on_another_stream(weights, doubled(None, tensors()))
    weights.reload(tensors(1))
    assert_on_another_stream(weights, doubled(None, tensors(1)))


def a_cast_follows_its_upload(_):
    """One wave of one slot, so that no other wait can stand in for this one."""
    values = torch.arange(1000.0)
    keep_busy()
    (found,) = Executor().tensors([Lazy.constant(values).to(torch.float16)], torch.device("cuda"))
    assert torch.equal(found.cpu(), values.half())


def a_reload_follows_the_callers_use_of_the_weights(folder):
    weights = wl.load(folder, device="cuda")
    keep_busy()
    before = {name: tensor.clone() for name, tensor in weights.items()}
    weights.reload(tensors(1))
    tiny.assert_same(before, tensors())
    tiny.assert_same(weights, tensors(1))


def a_reload_follows_the_work_that_makes_its_source(folder):
    for options in ({}, {"quantize": "int8_channel", "compute": "cpu"}):
        weights, new = wl.load(folder, device="cuda", **options), inputs.on_gpu(tensors(1))
        keep_busy()
        weights.reload({name: tensor.clone() for name, tensor in new.items()})
        tiny.assert_same(weights, wl.load(wl.open_checkpoint(tensors(1), config=CONFIG), **options))


def so_does_a_copy_to_the_host(_):
    source = torch.ones(1000).cuda()
    keep_busy()
    (found,) = Executor().tensors([Lazy.constant(source.zero_())], torch.device("cpu"))
    assert not found.any()


def a_stream_may_reuse_its_buffer(folder):
    weights, buffer = wl.load(folder, device="cuda", layout="fused"), torch.empty(1 << 20, device="cuda")

    def arrivals():
        for name, tensor in inputs.on_gpu(tensors(1)).items():
            keep_busy()
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    weights.reload(arrivals())
    tiny.assert_same(weights, wl.load(wl.open_checkpoint(tensors(1), config=CONFIG), layout="fused"))


def an_iterator_spares_memory_that_the_caller_still_reads(folder):
    found = {}
    with mock.patch.object(iterator, "BATCH_BYTES", 1):
        for name, tensor in iter_weights(folder, device="cuda"):
            keep_busy()
            found[name] = tensor.clone()
    tiny.assert_same(found, tensors())


def a_traced_load_follows_the_engines_own_writes(folder):
    names = {name: name.replace(".", "_") for name in tensors()}
    engine = torch.nn.ParameterDict({names[name]: tensor for name, tensor in inputs.on_gpu(tensors(1)).items()})

    def load_weights(pairs):
        for name, tensor in pairs:
            engine[names[name]].data.copy_(tensor)

    keep_busy()
    for parameter in engine.parameters():
        parameter.data.zero_()
    with mock.patch.object(writes, "BATCH_BYTES", 1):
        load_traced(engine, folder, load_weights=load_weights)
    assert_on_another_stream({name: engine[own].data for name, own in names.items()}, tensors())


PROGRAMS = [
    a_load_is_complete_on_every_stream,
    so_is_a_cast,
    so_is_what_post_process_makes,
    a_cast_follows_its_upload,
    a_reload_follows_the_callers_use_of_the_weights,
    a_reload_follows_the_work_that_makes_its_source,
    so_does_a_copy_to_the_host,
    a_stream_may_reuse_its_buffer,
    an_iterator_spares_memory_that_the_caller_still_reads,
    a_traced_load_follows_the_engines_own_writes,
]
