"""Whatever goes wrong on one rank ends the load on all of them, and the group stays usable."""

import contextlib
import gc
import json
import os
import shutil
import signal
import time
import weakref
from contextlib import closing
from unittest import mock

import pytest
import torch

import weightlib as wl
from tests.cluster.job import DIED, Job
from tests.cluster.shares import assert_no_threads_left, compare_with_alone, config_for, small_rounds
from tests.support.samples import sample
from tests.support.tiny import llama_config, llama_tensors, save, save_llama
from weightlib.cluster import CooperativeGroup
from weightlib.loading import new_tensors
from weightlib.runtime import alike
from weightlib.runtime.memory import allocate
from weightlib.runtime.reader import Reader


@pytest.fixture
def refused(job, llama):
    def check(kind, *words, function=load_with, **kwargs):
        errors = job.outcomes(function, **kwargs)
        assert [type(error) for error in errors] == [kind] * len(errors), errors
        assert len({str(error) for error in errors}) == 1
        for word in words:
            assert word in str(errors[0])
        job.run(compare_with_alone, llama, size=kwargs.get("size"))

    return check


def load_with(group, source, odd_rank=1, odd=None, **options):
    """One rank has some arguments of its own."""
    arguments = {"source": source, "config": config_for(group, **options)}
    wl.load(**arguments | (odd if odd and group.rank() == odd_rank else {}), group=group)


def test_invalid_options(refused, llama):
    refused(wl.ConfigError, "rank 2: unknown option 'layuot'", source=llama, odd_rank=2, odd={"layuot": 1})


def test_missing_checkpoint(refused, llama, tmp_path):
    refused(wl.CheckpointError, "rank 1: ", "does not exist", source=llama, odd={"source": tmp_path / "typo"})


def test_a_subgroup_also_names_the_global_rank(refused, llama):
    refused(wl.ConfigError, "rank 1 (global rank 3): ", source=llama, odd={"dtype": "int3"}, size=2)


def test_a_problem_on_every_rank_is_stated_once(job, tmp_path):
    save_llama(tmp_path, num_attention_heads=6, num_key_value_heads=6)
    for error in job.outcomes(load_with, tmp_path):
        assert isinstance(error, wl.SplitError)
        assert all(problem.startswith("rank 0, rank 1, rank 2, rank 3: ") for problem in error.problems)


def test_different_options(refused, llama):
    words = "disagree on dtype", '"float16" on rank 1', "disagree on layout"
    refused(wl.ConfigError, *words, source=llama, odd={"dtype": "float16", "layout": "fused"})


@pytest.mark.parametrize(
    ("changes", "what"),
    [
        ({"seed": 1}, "values"),
        ({"shards": 2}, "files"),
        ({"dtype": torch.float16}, "tensor names, shapes or dtypes"),
        ({"rope_theta": 5.0}, "config"),
    ],
)
def test_different_checkpoints(refused, tmp_path, changes, what):
    save_llama(tmp_path / "ours")
    save_llama(tmp_path / "theirs", **changes)
    words = f"differ in their {what}", "theirs on rank 1"
    refused(wl.CheckpointError, *words, source=tmp_path / "ours", odd={"source": tmp_path / "theirs"})


def test_different_adapters(refused, tmp_path):
    base, lora = sample("base-llama"), sample("lora-qv")
    refused(wl.ConfigError, "number of adapters", source=base, odd={"lora": lora})
    other = {"lora": sample("lora-all-linear")}
    refused(wl.AdapterError, "adapters differ", "rank 1", source=base, lora=lora, odd=other)

    stronger = shutil.copytree(lora, tmp_path / "stronger", copy_function=shutil.copyfile)
    config = json.loads((lora / "adapter_config.json").read_text())
    (stronger / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 99}))
    refused(wl.AdapterError, "differ in their config", source=base, lora=lora, odd={"lora": stronger})


@contextlib.contextmanager
def on_read(group, rank, number, fault):
    """Call `fault` in place of one rank's nth read."""
    calls = iter(range(1 << 30))

    def faulty(read):
        return lambda *args: fault() if group.rank() == rank and next(calls) == number else read(*args)

    with (
        mock.patch.multiple(Reader, read=faulty(Reader.read), read_alike=faulty(Reader.read_alike)),
        mock.patch.object(alike, "_GROUP_RUNS", 1),  # So that each tensor is a read.
        small_rounds(1001),
    ):
        yield


def fail():
    raise wl.ReadError("the disk is on fire")


def load_with_fault(group, source, fault, number, rank=3, **options):
    try:
        with on_read(group, rank, number, fault):
            load_with(group, source, **options)
    finally:
        assert_no_threads_left()


@pytest.mark.parametrize("number", [0, 5, 11])
@pytest.mark.parametrize("options", [{"dp_size": 4}, {"tp_size": 4}, {"pp_size": 4}], ids=str)
def test_a_read_that_fails(refused, llama, number, options):
    words = "rank 3: the disk is on fire"
    refused(wl.ReadError, words, function=load_with_fault, source=llama, fault=fail, number=number, **options)


def outputs_alive_after_failure(group, source, fault_rank):
    outputs = []

    def tracked(*args):
        outputs.append(weakref.ref(tensor := allocate(*args)))
        return tensor

    with mock.patch.object(new_tensors, "allocate", tracked), pytest.raises(wl.ReadError) as kept:
        load_with_fault(group, source, fail, 5, fault_rank)
    gc.collect()
    assert outputs
    assert kept.value.__traceback__
    return sum(output() is not None for output in outputs)


def test_a_kept_error_does_not_keep_the_outputs(job, llama):
    assert job.run(outputs_alive_after_failure, llama, 3) == [0] * 4


def test_bad_data_in_one_ranks_share(refused, tmp_path):
    tensors = llama_tensors(llama_config())
    tensors["model.layers.1.mlp.down_proj.weight"][0, -1] = 1e6
    save(tmp_path, tensors, llama_config())
    refused(wl.ReadError, "rank 3: model.layers.1.mlp.down_proj.weight", source=tmp_path, dtype="float16")


def broken_hook(module, tensors):
    raise KeyError("no kernel")


def test_an_error_in_a_hook(refused, llama):
    refused(wl.WeightlibError, "rank 1: KeyError: 'no kernel'", source=llama, odd={"post_process": broken_hook})


def reload_with(group, source, odd):
    weights = wl.load(source, config_for(group), group=group)
    weights.reload(odd if group.rank() == 2 else source, group=group)


def test_a_reload_that_fails(refused, llama, tmp_path):
    refused(wl.CheckpointError, "rank 2: ", function=reload_with, source=llama, odd=tmp_path / "typo")


def out_of_step(group):
    ranks = CooperativeGroup(group)
    with ranks.together():
        if group.rank() == 1:
            ranks.executor(wl.LoadConfig()).run([])


def test_ranks_that_make_different_calls(refused):
    refused(wl.ConfigError, "rank 1 reached another step", function=out_of_step)


def interrupt():
    raise KeyboardInterrupt


def test_an_interrupt_stays_one_on_its_own_rank(job, llama):
    *others, own = job.outcomes(load_with_fault, llama, interrupt, 3)
    assert isinstance(own, KeyboardInterrupt)
    assert all(isinstance(e, wl.WeightlibError) and "rank 3: KeyboardInterrupt" in str(e) for e in others)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stall():
    time.sleep(3)
    die()


@pytest.mark.parametrize(("fault", "timeout"), [(die, 3), (stall, 1)])
def test_a_rank_that_dies_or_stalls_ends_the_others(llama, tmp_path, fault, timeout):
    with closing(Job(4, tmp_path, timeout)) as job:
        *others, own = job.outcomes(load_with_fault, llama, fault, 10, dp_size=4)
    assert own == DIED
    assert all(isinstance(error, wl.ReadError) and "lost contact" in str(error) for error in others)


def test_something_that_is_not_a_group(llama):
    with pytest.raises(wl.ConfigError, match="init_process_group"):
        wl.load(llama, group="world")
