"""The Python side of the simulator: the parts of `torch.cuda` that a CPU build lacks, and what it has counted."""

import contextlib
import ctypes
import os

import torch

from tests import simcuda

NAME = "a simulated CUDA device"
_COUNTS = (
    "device_syncs",
    "uploads",
    "uploaded_bytes",
    "pageable_bytes",  # The part of the uploads that was not pinned.
    "downloads",  # With each `item()`.
    "downloaded_bytes",
    "kernels",
    "allocated",
    "peak",
    "pinned",
    "pinned_peak",
    "pinned_allocations",
    "streams",
    "contexts",  # A bit for each device.
)
#: Zero is no limit. With `drops_copies`, copies are counted and never made.
_SETTINGS = ("capacity", "pinned_capacity", "drops_copies")
_TRAFFIC = _COUNTS[1:6]


class State(ctypes.Structure):
    """`Shared` in state.h."""

    _fields_ = (*((name, ctypes.c_int64) for name in _COUNTS + _SETTINGS), ("missing_operator", ctypes.c_char * 64))

    def reset(self):
        allocated, pinned = self.allocated, self.pinned
        ctypes.memset(ctypes.byref(self), 0, ctypes.sizeof(self))
        self.allocated = self.peak = allocated
        self.pinned = self.pinned_peak = pinned

    @contextlib.contextmanager
    def uncounted(self):
        """For copies that stand in for something else. No other thread may copy meanwhile."""
        before = {name: getattr(self, name) for name in _TRAFFIC}
        yield
        for name, value in before.items():
            setattr(self, name, value)


_library = ctypes.PyDLL(os.environ[simcuda.VARIABLE])
_library.simcuda_shared.restype = ctypes.POINTER(State)
state = _library.simcuda_shared().contents


def _index(device=None):
    return torch.cuda._get_device_index(device, optional=True)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", _index(device)))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False):
        return super().__new__(cls, "cuda")


def install():
    """`torch.cuda.device`, `torch.cuda.stream` and all of `torch.accelerator` stay torch's own."""
    cuda, accelerator = torch.cuda, torch.accelerator
    cuda._initialized, cuda._lazy_init = True, lambda: None
    cuda.is_available, cuda.device_count = lambda: True, lambda: 2
    cuda.current_device = accelerator.current_device_index
    cuda.set_device = lambda device: accelerator.set_device_index(_index(device))
    cuda._exchange_device = cuda._maybe_exchange_device = _library.simcuda_exchange_device
    cuda.current_stream = lambda device=None: accelerator.current_stream(_index(device))
    cuda.set_stream = accelerator.set_stream
    cuda.synchronize = lambda device=None: accelerator.synchronize(_index(device))
    cuda.memory_allocated = lambda device=None: state.allocated
    cuda.get_device_name = lambda device=None: NAME
    cuda.get_device_capability = lambda device=None: (9, 0)
    cuda.manual_seed = cuda.manual_seed_all = lambda seed: None
    cuda.is_current_stream_capturing = lambda: False
    cuda.Stream, cuda.Event = Stream, Event
