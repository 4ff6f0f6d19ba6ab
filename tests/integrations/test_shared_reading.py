"""`load_traced` with a group, and reading while the engine goes on."""

import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch

import weightlib as wl
from tests.cluster.job import Job
from tests.integrations.engines import Engine, TensorParallelLlama, assert_traces_exactly, blank
from tests.integrations.test_tracing import LOADERS, TENSORS
from tests.support.tiny import save, save_llama
from weightlib.integrations import load_traced
from weightlib.integrations.tracing import writes
from weightlib.runtime.executor import Executor


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with closing(Job(2, tmp_path_factory.mktemp("job"))) as job:
        yield job


def llama_share(group, folder, size):
    tensors = dict(wl.load(folder))
    engine = TensorParallelLlama({name: t.shape for name, t in tensors.items()}, group.rank() % size, size)
    return assert_traces_exactly(engine, folder, tensors, group=group).bytes_read


@pytest.mark.parametrize("size", [1, 2], ids=["replicas", "tensor_parallel"])
def test_the_ranks_read_each_byte_once(job, tmp_path, size):
    tensors = save_llama(tmp_path, shards=2)
    assert sum(job.run(llama_share, tmp_path, size)) == sum(tensor.nbytes for tensor in tensors.values())


def one_loader_each(group, folder, first):
    loader = LOADERS[(first + group.rank()) % len(LOADERS)]
    assert_traces_exactly(Engine(loader, p=blank(24, 6)), folder, TENSORS, group=group)


def test_ranks_may_load_quite_differently(job, tmp_path):
    save(tmp_path, TENSORS)
    for first in range(len(LOADERS)):
        job.run(one_loader_each, tmp_path, first)


def short_on_rank_1(group, folder):
    engine = Engine(lambda e, w: e.p[:24].copy_(w["a"]), p=blank(24 + group.rank(), 6))
    with pytest.raises(wl.CheckpointError, match="rank 1: only 96% of p") as error:
        load_traced(engine, folder, group=group)
    assert not isinstance(error.value, wl.StaleWeightsError) and (engine.p == 7).all()


def test_one_rank_s_refusal_leaves_all_unchanged(job, tmp_path):
    job.run(short_on_rank_1, save(tmp_path, TENSORS))


def untraced(group, folder):
    load_traced(Engine(None), folder, group=group, trace=False)


def test_a_group_needs_tracing(job, tmp_path):
    with pytest.raises(wl.ConfigError, match="only a traced load"):
        job.run(untraced, save(tmp_path, TENSORS))


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(writes, "BATCH_WRITES", 1)


@pytest.mark.usefixtures("small_batches")
def test_reading_starts_while_the_engine_goes_on(tmp_path, monkeypatch):
    has_read, fill = threading.Event(), Executor.fill

    def noted(executor, fills):
        fills = list(fills)
        fill(executor, fills)
        if fills:
            has_read.set()

    def loader(e, w):
        e.p.copy_(w["a"])
        assert has_read.wait(60)
        e.q.copy_(w["b"])

    monkeypatch.setattr(Executor, "fill", noted)
    engine = Engine(loader, p=blank(24, 6), q=blank(24, 6))
    load_traced(engine, save(tmp_path, TENSORS))
    assert torch.equal(engine.p, TENSORS["a"]) and torch.equal(engine.q, TENSORS["b"])


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("loader", LOADERS)
def test_order_is_kept_while_reading_in_the_background(tmp_path, loader):
    assert_traces_exactly(Engine(loader, p=blank(24, 6)), save(tmp_path, TENSORS), TENSORS)


@pytest.mark.usefixtures("small_batches")
def test_a_refusal_after_reading_has_begun_names_what_is_stale(tmp_path):
    engine = Engine(lambda e, w: e.p.copy_(w["a"]), p=blank(24, 6), q=blank(3))
    with pytest.raises(wl.CheckpointError, match="q was not filled") as error:
        load_traced(engine, save(tmp_path, TENSORS))
    assert error.value.stale == ("p",)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("weightlib")]


@pytest.mark.usefixtures("small_batches")
def test_a_vanished_file_is_found_before_reading_begins(tmp_path):
    source = wl.open_checkpoint(save(tmp_path, {"a": TENSORS["a"], "b": TENSORS["b"]}, shards=2))
    Path(source["b"].storage.path).unlink()
    engine = Engine(lambda e, w: (e.p.copy_(w["a"]), e.q.copy_(w["b"])), p=blank(24, 6), q=blank(24, 6))
    with pytest.raises(wl.ReadError, match="missing") as error:
        load_traced(engine, source)
    assert not isinstance(error.value, wl.StaleWeightsError) and torch.equal(engine.p, blank(24, 6))
