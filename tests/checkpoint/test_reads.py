"""Reading local files: awkward filesystems, few descriptors, and files that change."""

import errno
import fcntl
import itertools
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import weightlib as wl
from tests.checkpoint.files import (
    SHARD,
    assert_same,
    llama_tensors,
    read_tensor,
    refused,
    safetensors_bytes,
    write_model,
)
from weightlib.checkpoint.places.local import LocalFile
from weightlib.errors import ReadError


def _open_descriptors():
    return len(os.listdir("/dev/fd"))


def test_short_and_interrupted_reads(model, tensors, monkeypatch):
    preadv, calls = os.preadv, itertools.count()

    def grudging(fd, buffers, offset):
        if next(calls) % 3 == 0:
            raise InterruptedError
        return preadv(fd, [memoryview(buffers[0])[:101]], offset)

    monkeypatch.setattr(os, "preadv", grudging)
    assert_same(wl.load(model), tensors)
    assert next(calls) > sum(tensor.nbytes for tensor in tensors.values()) // 101


def test_a_platform_without_preadv(model, tensors, monkeypatch):
    monkeypatch.delattr(os, "preadv")
    assert_same(wl.load(model), tensors)


def test_no_single_read_reaches_2_gib(model, monkeypatch):
    """macOS refuses such a read. The buffer is never touched, so it takes no memory."""
    reads = []
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: reads.append((at, len(buffers[0]))) or len(buffers[0]))
    size = 2**31 + 5
    with closing(LocalFile(model / SHARD).open()) as handle:
        handle.read_into(7, memoryview(torch.empty(size, dtype=torch.uint8).numpy()))
    assert all(count < 2**31 - 4096 for _, count in reads)
    assert [at for at, _ in reads] + [7 + size] == list(itertools.accumulate([7, *(count for _, count in reads)]))


def test_data_beyond_4_gib(tmp_path):
    gap = 2**32 + 1
    header = {
        "gap": {"dtype": "U8", "shape": [gap], "data_offsets": [0, gap]},
        "w": {"dtype": "U8", "shape": [3], "data_offsets": [gap, gap + 3]},
    }
    with open(tmp_path / "sparse.safetensors", "wb") as file:
        file.write(safetensors_bytes(header))
        file.seek(gap, os.SEEK_CUR)
        file.write(b"\1\2\3")
    assert read_tensor(wl.open_checkpoint(file.name)["w"]).tolist() == [1, 2, 3]


def test_more_shards_than_descriptors(tmp_path):
    tensors = {f"w{n}": torch.full((3,), n) for n in range(200)}
    write_model(tmp_path, tensors, shards=200, config=None)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 48, limits[1]))
    try:
        weights = wl.load(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(weights, tensors)


def test_a_filesystem_that_refuses_direct_io(model, tensors, monkeypatch):
    real_open, real_fcntl, direct = os.open, fcntl.fcntl, getattr(os, "O_DIRECT", 0)

    def refuse_open(path, flags, *rest, **options):
        if flags & direct:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest, **options)

    def refuse_flag(fd, command, flags=0):
        if command == fcntl.F_SETFL and flags & direct:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_fcntl(fd, command, flags)

    monkeypatch.setattr(os, "open", refuse_open)
    monkeypatch.setattr(fcntl, "fcntl", refuse_flag)
    assert_same(wl.load(model, reader="direct"), tensors)


def test_a_failing_disk(model, monkeypatch):
    plan, before = wl.plan(model), _open_descriptors()

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with refused(".safetensors", "Input/output error", error=ReadError):
        plan.run()
    assert _open_descriptors() == before


def _rewrite(path):
    """In place, with the same size. The time is set since a fast test may stay within one clock tick."""
    modified = path.stat().st_mtime_ns
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    os.utime(path, ns=(modified, modified + 10**9))


def _replace(path):
    """By another file of the same size and date, as rsync would."""
    shutil.copy2(path, path.with_suffix(".new")).replace(path)


_CHANGES = [_rewrite, _replace, lambda path: os.truncate(path, 2000), lambda path: path.unlink()]


@pytest.mark.parametrize("change", _CHANGES)
def test_a_change_between_plan_and_run(model, change):
    before = _open_descriptors()
    plan = wl.plan(model)
    assert _open_descriptors() == before
    change(model / SHARD)
    with refused(SHARD, error=ReadError):
        plan.run()
    assert _open_descriptors() == before


@pytest.mark.parametrize("change", _CHANGES)
def test_a_change_during_the_load(model, change, monkeypatch):
    plan, preadv, pending = wl.plan(model), os.preadv, {(model / SHARD).stat().st_ino: change}

    def change_then_read(fd, buffers, offset):
        pending.pop(os.fstat(fd).st_ino, lambda path: None)(model / SHARD)
        return preadv(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", change_then_read)
    with refused(SHARD, error=ReadError):
        plan.run()


@pytest.mark.parametrize("change", _CHANGES)
def test_a_change_after_the_load(model, tensors, change):
    weights = wl.load(model)
    change(model / SHARD)
    assert_same(weights, tensors)


def test_loads_at_once(tmp_path):
    models = [llama_tensors(seed) for seed in range(2)]
    folders = [write_model(tmp_path / str(n), tensors, shards=3) for n, tensors in enumerate(models)]
    shared = wl.plan(folders[0])
    with ThreadPoolExecutor(4) as pool:
        loads = [(pool.submit(wl.load, folders[n % 2]), models[n % 2]) for n in range(8)]
        loads += [(pool.submit(shared.run), models[0]) for _ in range(4)]
    for load, expected in loads:
        assert_same(load.result(), expected)
