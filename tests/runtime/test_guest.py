"""A load leaves no mark on its process, and meets the process's limits with an error of its own."""

import errno
import gc
import os
import resource
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import torch

import weightlib as wl
from tests.runtime.files import need_disk, noise_file
from tests.support import tiny
from weightlib.collector import collector_paused
from weightlib.runtime import linux
from weightlib.runtime.disk import open_storage
from weightlib.runtime.memory import allocate
from weightlib.runtime.reader import Reader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc, and forks")


def collector_state():
    return gc.isenabled(), gc.get_threshold()


def test_a_child_forked_in_mid_load_has_its_collector():
    before = collector_state()
    with collector_paused(), collector_paused():
        assert collector_state() != before
        if not (child := os.fork()):
            os._exit(collector_state() != before)
    assert os.waitpid(child, 0)[1] == 0
    assert collector_state() == before


def test_what_the_host_sets_in_mid_load_stays():
    before = gc.get_threshold()
    try:
        with collector_paused():
            gc.disable()
            gc.set_threshold(1234)
        assert collector_state() == (False, (1234, *before[1:]))
    finally:
        gc.enable()
        gc.set_threshold(*before)


def test_large_tensors_do_not_use_up_mappings():
    def mappings():
        with open("/proc/self/maps") as lines:
            return sum(1 for _ in lines)

    before = mappings()
    tensors = [allocate((nbytes,), torch.uint8, torch.device("cpu")) for nbytes in [14 << 20, (9 << 20) + 6] * 200]
    assert mappings() - before <= len(tensors) + 20


_MERGE_THEN_ALLOCATE = """
import ctypes, sys, torch, weightlib as wl
n = int(sys.argv[1])
factors = {"a.lora_A.weight": torch.ones(4, n), "a.lora_B.weight": torch.ones(n, 4)}
base = {"a.weight": torch.ones(n, n, dtype=torch.bfloat16)}
wl.load(base, lora=wl.Adapter(factors, config={"r": 4, "lora_alpha": 4}))
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_size_t
print([ctypes.c_size_t.from_address(malloc(4 << 20) - 8).value & 2 for _ in range(8)][-1])
"""


@pytest.mark.skipif("CS_GNU_LIBC_VERSION" not in getattr(os, "confstr_names", ()), reason="is about glibc")
@pytest.mark.parametrize("width", ["96", "512"])
def test_the_hosts_large_blocks_are_still_mapped_after_a_merge(width):
    """Bit 1 of a block's size says that it has a mapping of its own, which freeing it returns."""
    assert subprocess.check_output([sys.executable, "-c", _MERGE_THEN_ALLOCATE, width]).strip() == b"2"


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_limit_on_threads(tmp_path, monkeypatch, allowed):
    tensors = tiny.save_llama(tmp_path, shards=10)
    start, usual = threading.Thread.start, threading.active_count()

    def limited(thread):
        if threading.active_count() >= usual + allowed:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    plan = wl.plan(tmp_path, reader="direct")
    if allowed:
        tiny.assert_same(plan.run(), tensors)
    else:
        with pytest.raises(wl.DeviceError, match="ulimit -u"):
            plan.run()


@pytest.mark.parametrize(
    ("exhaust", "words"),
    [
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "out of memory"),
        (lambda: bytearray(1 << 60), "out of memory"),
        (lambda: (_ for _ in ()).throw(OSError(errno.EMFILE, "Too many open files")), "ulimit -n"),
        (lambda: (_ for _ in ()).throw(RecursionError()), "recursion limit"),
    ],
)
def test_a_limit_that_a_worker_meets(tmp_path, monkeypatch, exhaust, words):
    tiny.save_llama(tmp_path)
    for method in ("read", "read_alike"):
        monkeypatch.setattr(Reader, method, lambda *_: exhaust())
    with pytest.raises(wl.WeightlibError, match=words):
        wl.load(tmp_path)


def test_another_users_cold_file_is_not_taken_for_cached(tmp_path, monkeypatch):
    file, _ = noise_file(tmp_path / "noise", 16 << 20)
    need_disk(file)
    monkeypatch.setattr(linux, "is_resident", lambda address: True)  # As Linux answers for such a file.
    with open(file.path, "rb") as raw, closing(open_storage(file)) as handle:
        os.fsync(raw.fileno())
        os.posix_fadvise(raw.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        seemed_cached = [handle.is_cached(0, file.size, samples=8) for _ in range(10)]
        raw.read()
        if not resource.getrusage(resource.RUSAGE_SELF).ru_inblock:
            pytest.skip("this kernel does not count blocks")
        assert not any(seemed_cached)
        assert handle.is_cached(0, file.size, samples=8)
