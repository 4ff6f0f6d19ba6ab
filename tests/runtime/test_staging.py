"""The ring of host buffers, driven by a link whose copies are slow and finish out of order."""

import random
import threading

import pytest
import torch

import weightlib as wl
from tests.support import tiny
from weightlib.runtime import staging

OPTIONS = [
    {},
    {"layout": "fused", "tp_size": 2, "tp_rank": 1, "dtype": "bfloat16"},
    {"layout": "fused", "quantize": "fp8_channel"},
]


class SlowLink:
    """Reads a host buffer only when its copy completes, so a buffer that is reused too early corrupts the result."""

    def __init__(self, fail_after=None):
        self.buffers, self.timers, self.finished = [], [], []
        self._random = random.Random(0)
        self._fail_after = fail_after
        self._lock = threading.Lock()

    def buffer(self, nbytes):
        self.buffers.append(torch.empty(nbytes, dtype=torch.uint8))
        return self.buffers[-1]

    def send(self, host, target):
        if target.is_inference():
            # A step's scratch tensor, which would be on the host and so never be sent.
            target.copy_(host)
            return lambda: None

        def complete():
            with torch.inference_mode():
                target.copy_(host)
            self.finished.append(number)

        with self._lock:
            number = len(self.timers)
            if number == self._fail_after:
                raise RuntimeError("the link broke")
            timer = threading.Timer(self._random.uniform(0, 0.004), complete)
            self.timers.append(timer)
        timer.start()
        return timer.join


def use(link, monkeypatch):
    monkeypatch.setattr(staging, "link_to", lambda device: link)
    monkeypatch.setattr(staging, "SLOT_BYTES", 520)
    monkeypatch.setattr(staging, "SLOTS", 3)
    return link


@pytest.mark.parametrize("options", OPTIONS)
def test_tensors_larger_than_a_buffer_arrive_whole(tmp_path, monkeypatch, options):
    tiny.save_llama(tmp_path)
    expected = wl.load(tmp_path, **options)
    link = use(SlowLink(), monkeypatch)
    found = wl.load(tmp_path, **options)
    assert len(link.finished) == len(link.timers) > 2 * len(expected)
    assert link.finished != sorted(link.finished)
    assert len(link.buffers) == 3
    tiny.assert_same(found, expected)


def test_a_failure_waits_for_the_copies_in_flight(tmp_path, monkeypatch):
    tiny.save_llama(tmp_path)
    link = use(SlowLink(fail_after=20), monkeypatch)
    with pytest.raises(RuntimeError, match="the link broke"):
        wl.load(tmp_path)
    assert len(link.finished) == len(link.timers) == 20


@pytest.mark.gpu
@pytest.mark.parametrize("slot_bytes", [4096, staging.SLOT_BYTES])
@pytest.mark.parametrize("options", OPTIONS)
def test_the_gpu_gets_the_same_bits_as_the_cpu(tmp_path, monkeypatch, options, slot_bytes):
    tiny.save_llama(tmp_path, hidden_size=512, intermediate_size=6144, head_dim=64)
    monkeypatch.setattr(staging, "SLOT_BYTES", slot_bytes)
    with torch.cuda.stream(torch.cuda.Stream()):
        found = {name: tensor.clone() for name, tensor in wl.load(tmp_path, device="cuda", **options).items()}
        assert all(tensor.is_cuda for tensor in found.values())
        tiny.assert_same(found, wl.load(tmp_path, **options))


@pytest.mark.gpu
def test_a_reload_from_the_gpu_keeps_a_cuda_graph_valid(tmp_path):
    tiny.save_llama(tmp_path)
    weights = wl.load(tmp_path, device="cuda", layout="fused")
    graph, norm = torch.cuda.CUDAGraph(), weights["model.norm.weight"]
    with torch.cuda.graph(graph):
        doubled = norm * 2
    new = tiny.llama_tensors(tiny.llama_config(), seed=1)
    weights.reload({name: tensor.cuda() for name, tensor in new.items()})
    graph.replay()
    assert torch.equal(doubled.cpu(), new["model.norm.weight"] * 2)
