"""What crosses the bus, what is allocated and who waits, as the simulator counts them."""

import gc
import itertools
import os
import threading
from unittest import mock

import pytest
import torch

import weightlib as wl
from tests.gpu import inputs
from tests.gpu.inputs import WIDE
from tests.runtime.files import need_disk
from tests.support import tiny
from tests.support.samples import sample
from weightlib.integrations import iter_weights
from weightlib.runtime import devices, lanes, pipeline, reader, waves

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

WORK = {
    "plain": {},
    "cast": {"dtype": "float16"},
    "quantize": {"quantize": "fp8_block"},
    "merge": {"lora": True},
    "all": {"lora": True, "quantize": "int4_group", "layout": "fused", "tp_size": 2},
}


@pytest.fixture(params=WORK)
def options(request, tmp_path):
    tensors = tiny.save_llama(tmp_path, torch.bfloat16, **WIDE)
    return WORK[request.param] | ({"lora": inputs.adapter(tensors)} if "lora" in WORK[request.param] else {})


def test_only_stored_bytes_cross_the_bus_and_flags_are_read_once(tmp_path, options, state):
    weights = wl.load(tmp_path, device="cuda", **options)
    assert weights.stats.bytes_read <= state.uploaded_bytes < 1.02 * weights.stats.bytes_read
    assert (state.pageable_bytes, state.device_syncs) == (0, 0)
    assert state.downloads == bool(options)


@pytest.mark.parametrize("name", ["gptq-int4-descact-small", "ct-nvfp4-small", "bnb-nf4-dq-small"])
def test_packed_bytes_are_expanded_on_the_device(name, state):
    weights = wl.load(sample(f"quant/{name}"), device="cuda", dequantize=True, dtype="float32", reader="pread")
    assert state.uploaded_bytes < 1.1 * weights.stats.bytes_read < 0.5 * weights.stats.bytes_kept


def test_small_copies_share_a_send(tmp_path, state):
    assert len(inputs.save_moe(tmp_path, experts=64)) > 400
    wl.load(tmp_path, device="cuda", layout="fused", tp_size=2)
    assert state.uploads == state.kernels == 2  # One for each file.


def test_o_direct_reads_into_the_slot(tmp_path, monkeypatch):
    expected = tiny.save_llama(tmp_path, **WIDE)
    checkpoint = wl.open_checkpoint(tmp_path)
    need_disk(checkpoint.files[0])
    preadv, reads = os.preadv, []

    def watched(fd, buffers, offset):
        is_pinned = torch.frombuffer(buffers[0], dtype=torch.uint8).is_pinned()
        reads.append((is_pinned, offset % 4096, len(buffers[0]) % 4096))
        return preadv(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", watched)
    tiny.assert_same(wl.load(checkpoint, device="cuda", reader="direct"), expected)
    assert set(reads) == {(True, 0, 0)}


def test_every_worker_can_have_a_read_in_flight(tmp_path, monkeypatch, small_slots):
    tiny.save_llama(tmp_path, **WIDE)
    everyone, waited, read = threading.Barrier(reader.MAX_THREADS, timeout=60), set(), reader.Reader.read_ranges

    def meet(*arguments):
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            everyone.wait()
        read(*arguments)

    monkeypatch.setattr(reader.Reader, "read_ranges", meet)
    wl.load(tmp_path, device="cuda", reader="direct")
    assert len(waited) == reader.MAX_THREADS


def test_a_streamed_reload_keeps_one_pipeline(tmp_path, state):
    tensors = tiny.save_llama(tmp_path, num_hidden_layers=4)
    weights = wl.load(tmp_path, device="cuda", layout="fused")
    state.reset()
    weights.reload(iter(tensors.items()))
    assert (len(tensors), state.device_syncs, state.streams, state.pinned_allocations) == (39, 0, 1, 2)
    assert state.pinned == 0


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"quantize": "fp8_channel"}])
@pytest.mark.parametrize("tied", [False, True])
def test_a_reload_from_the_gpu_never_visits_the_host(tmp_path, state, options, streamed, tied):
    tiny.save_llama(tmp_path, torch.bfloat16, tie_word_embeddings=tied)
    weights, expected = (wl.load(tmp_path, device=device, layout="fused", **options) for device in ("cuda", "cpu"))
    new = tiny.llama_tensors(tiny.llama_config(tie_word_embeddings=tied), seed=1)
    new.setdefault("lm_head.weight", new["model.embed_tokens.weight"].clone())
    source = inputs.on_gpu(new)
    state.reset()
    weights.reload(iter(source.items()) if streamed else source)
    assert (state.pinned_allocations, state.device_syncs) == (0, 0)
    assert state.uploaded_bytes in (0, 8192)  # The checksum's constants, once in a process.
    assert state.downloaded_bytes <= 32 * len(new)  # A checksum and a flag for each.
    expected.reload(new)
    tiny.assert_same(weights, expected)


def test_a_load_on_gpu_1_leaves_gpu_0_alone(tmp_path, options, state):
    for compute in ("auto", "cpu"):
        weights = wl.load(tmp_path, device="cuda:1", compute=compute, **options)
        weights.reload(tmp_path)
    assert (state.contexts, torch.cuda.current_device()) == (0b10, 0)


def test_plain_cuda_is_the_callers_device(tmp_path, state):
    tiny.save_llama(tmp_path)
    with torch.cuda.device(1):
        weights, pairs = wl.load(tmp_path, device="cuda"), iter_weights(tmp_path, device="cuda")
    found = [*weights.values(), *dict(pairs).values()]
    assert ({tensor.device.index for tensor in found}, state.contexts) == ({1}, 0b10)


def test_tensors_move_between_gpus(tmp_path):
    tensors = tiny.save_llama(tmp_path, seed=1)
    weights = wl.load(tmp_path, device="cuda:1", dtype="bfloat16")
    with torch.cuda.stream(torch.cuda.Stream()):
        weights.reload({name: (tensor * 2).cuda().clone() for name, tensor in tensors.items()})
    tiny.assert_same(weights, {name: (tensor * 2).bfloat16() for name, tensor in tensors.items()})


def test_a_reload_checks_sources_that_lie_on_several_devices(tmp_path):
    tensors = tiny.save_llama(tmp_path, seed=1)
    weights = wl.load(tmp_path, device="cuda:1", dtype="float16")
    places = itertools.cycle(["cuda:0", "cuda:1", "cpu"])
    new = {name: (tensor * 2).to(next(places)) for name, tensor in tensors.items()}
    tiny.assert_same(weights.reload(new), {name: (tensor * 2).half() for name, tensor in tensors.items()})
    with pytest.raises(wl.ReadError, match="overflows"):
        weights.reload(new | {"lm_head.weight": (tensors["lm_head.weight"] * 1e9).to("cuda:0")})


@pytest.mark.parametrize("call", ["empty", "Stream", "_foreach_copy_"])
def test_so_little_memory_that_the_driver_fails_is_a_device_error(tmp_path, monkeypatch, call):
    tiny.save_llama(tmp_path)
    plan = wl.plan(tmp_path, device="cuda")
    monkeypatch.setattr(torch, call, mock.Mock(side_effect=torch.AcceleratorError("CUDA error: out of memory")))
    with pytest.raises(wl.DeviceError, match="out of memory"):
        plan.run()


def test_memory_is_bounded_and_returned(tmp_path, options, small_slots, state):
    before = state.allocated
    weights = wl.load(tmp_path, device="cuda", reader="direct", **options)
    slots, tile = reader.MAX_THREADS * pipeline.SLOT_BYTES, 16 * 40_000
    assert state.pinned_peak <= 2 * slots
    assert state.peak - state.allocated <= slots + waves.STAGED_BYTES + tile
    del weights
    assert (state.allocated, state.pinned) == (before, 0)


@pytest.mark.parametrize(
    ("limit", "spare", "problem"),
    [
        ("pinned_capacity", 1, "pinned host memory for cuda:0"),
        ("capacity", 1 << 20, "memory on cuda:0"),
        ("capacity", 2 << 20, "memory on cuda:0 for casts"),
    ],
)
def test_running_out_is_a_device_error_that_leaves_nothing(tmp_path, monkeypatch, state, limit, spare, problem):
    monkeypatch.setattr(reader, "MAX_THREADS", 1)
    tiny.save_llama(tmp_path, **WIDE)
    plan, before = wl.plan(tmp_path, device="cuda", quantize="fp8_channel"), state.allocated
    setattr(state, limit, spare + (before + plan.nbytes + (64 << 10)) * (limit == "capacity"))
    gc.disable()
    try:
        with pytest.raises(wl.DeviceError, match=problem) as kept:
            plan.run()
        assert kept.value.__traceback__ is not None
        assert (state.allocated, state.pinned) == (before, 0)
    finally:
        gc.enable()


def test_a_reload_makes_do_with_one_landing_buffer(tmp_path, small_slots, state):
    tiny.save_llama(tmp_path / "old", **WIDE)
    new = tiny.save_llama(tmp_path / "new", seed=1, **WIDE)
    weights = wl.load(tmp_path / "old", device="cuda")
    state.capacity = state.allocated + pipeline.SLOT_BYTES
    tiny.assert_same(weights.reload(tmp_path / "new"), new)


def test_a_failed_read_waits_for_the_copies_in_flight(tmp_path, monkeypatch, small_slots):
    tiny.save_llama(tmp_path, **WIDE)
    streams, read = [], reader.Reader.read_ranges

    def failing(*arguments):
        streams.append(torch.cuda.current_stream())
        if len(streams) > 9:
            raise wl.ReadError("the disk failed")
        read(*arguments)

    monkeypatch.setattr(reader.Reader, "read_ranges", failing)
    with pytest.raises(wl.ReadError, match="the disk failed"):
        wl.load(tmp_path, device="cuda")
    assert all(stream.query() for stream in streams)


def test_a_step_that_the_device_lacks_runs_on_the_cpu(tmp_path, small_slots, state, caplog):
    caplog.set_level("INFO", "weightlib")
    tiny.save_llama(tmp_path, **WIDE)
    state.missing_operator = b"aten::amax"
    found, expected = (wl.load(tmp_path, device=device, quantize="fp8_channel") for device in ("cuda", "cpu"))
    tiny.assert_same(found, expected)
    assert "aten::amax is not implemented" in caplog.text
    assert found.stats.bytes_read < 1.5 * expected.stats.bytes_read


@pytest.mark.parametrize("compute", ["auto", "device"])
def test_a_device_without_streams_is_used_from_one_thread(tmp_path, options, monkeypatch, small_slots, state, compute):
    """As MPS is."""
    threads, send, run = set(), lanes.Lane.send, waves.Waves._compute
    monkeypatch.setattr(devices, "has_streams", lambda device: False)
    monkeypatch.setattr(lanes.Lane, "send", lambda *a: (threads.add(threading.get_ident()), send(*a)))
    monkeypatch.setattr(waves.Waves, "_compute", lambda *a: (threads.add(threading.get_ident()), run(*a)))
    found = wl.load(tmp_path, device="cuda", compute=compute, **options)
    assert (len(threads), state.streams, state.pinned_allocations) == (1, 0, 0)
    assert state.downloads == (bool(options) and compute == "device")
    tiny.assert_same(found, wl.load(tmp_path, **options))
