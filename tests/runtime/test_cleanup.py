"""A load that fails or is interrupted leaves nothing behind."""

import gc
import os
import signal
import sys
import threading
import time
import weakref

import pytest

import weightlib as wl
from tests.support import tiny
from weightlib.lazy.local_handle import LocalHandle
from weightlib.loading import new_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")


def fail():
    raise wl.ReadError("the disk failed")


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(("trouble", "error"), [(fail, wl.ReadError), (interrupt, KeyboardInterrupt)])
def test_no_thread_descriptor_or_buffer_is_left(tmp_path, monkeypatch, trouble, error):
    tensors = tiny.save_llama(tmp_path, shards=3, num_hidden_layers=30)
    plan = wl.plan(tmp_path)
    plan.run()
    outputs, reads = [], iter(range(10**6))
    allocate, read = new_tensors.allocate, LocalHandle.read_into

    def watched_allocate(*args):
        tensor = allocate(*args)
        outputs.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def troubled_read(self, offset, buffer):
        read(self, offset, buffer)
        if next(reads) == 5:
            trouble()
        time.sleep(0.02)

    monkeypatch.setattr(new_tensors, "allocate", watched_allocate)
    monkeypatch.setattr(LocalHandle, "read_into", troubled_read)
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    try:
        with pytest.raises(error) as kept:
            plan.run()
        assert kept.value.__traceback__ is not None
        assert len(outputs) == len(tensors) > next(reads)
        assert not any(output() is not None for output in outputs)
        assert set(threading.enumerate()) <= threads
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, handler)
