"""Writers never damage anything, and a rerun finishes what was cut short."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightlib as wl
from tests.support.tiny import llama_config, save_llama
from tests.tools.helpers import assert_loads_like, contents, edit_json
from weightlib.errors import WriteError
from weightlib.tools import shard, streams, synth, verify

#: For each n, forks a writer that is killed just before its nth sync or rename, until one survives.
KILLED_WRITERS = """
import itertools, os, signal, sys
from weightlib.tools import shard

shard(sys.argv[1], f"{sys.argv[2]}-first", tp_size=2)  # Pays the costs of a first call once for all writers.

def fatal(call, counter, n):
    def wrapper(*arguments):
        if next(counter) == n:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*arguments)
    return wrapper

for n in itertools.count():
    if not os.fork():
        counter = itertools.count()
        os.fsync, os.replace = fatal(os.fsync, counter, n), fatal(os.replace, counter, n)
        shard(sys.argv[1], f"{sys.argv[2]}/{n}", tp_size=2)
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(code)
"""


def without_manifest(folder):
    return {name: data for name, data in contents(folder).items() if name != "weightlib-shards.json"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_writer_killed_at_any_step_leaves_no_wrong_model_and_a_rerun_finishes(tmp_path, model):
    subprocess.run([sys.executable, "-c", KILLED_WRITERS, model, tmp_path / "killed"], check=True, timeout=120)
    shard(model, tmp_path / "whole", tp_size=2)
    incomplete = 0
    for out in (tmp_path / "killed").iterdir():
        if not (out / "weightlib-shards.json").exists():
            with pytest.raises(wl.CheckpointError, match=r"is incomplete|has no weights") as caught:
                wl.plan(out, tp_size=2)
            incomplete += "is incomplete" in str(caught.value)
            assert not verify(out).ok
        assert shard(model, out, tp_size=2).complete
        assert without_manifest(out) == without_manifest(tmp_path / "whole")
        assert verify(out).ok and not (out / ".weightlib-work").exists()
    assert incomplete > 15


def test_a_write_that_runs_out_of_room_is_resumed(tmp_path):
    resource = pytest.importorskip("resource")
    config, out = llama_config(vocab_size=2000, intermediate_size=4000), tmp_path / "out"
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(WriteError, match=r"model-00002.*run the same command again"):
            synth(out, config, shard_size="200KB")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    with pytest.raises(wl.CheckpointError, match="is incomplete"):
        wl.load(out)
    assert not list(out.rglob("*.partial"))
    (first,) = out.glob("*.safetensors")
    inode = first.stat().st_ino
    synth(out, config, shard_size="200KB")
    assert first.stat().st_ino == inode
    assert verify(out).ok


@pytest.mark.parametrize("world_size", [2, 3, 9])
def test_processes_divide_the_work_in_any_order(tmp_path, model, monkeypatch, world_size):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    done = []
    for rank in reversed(range(world_size)):
        monkeypatch.setenv("RANK", str(rank))
        done.append(shard(model, tmp_path / "out", tp_size=4))
    assert [each.complete for each in done] == [False] * (world_size - 1) + [True]
    assert sorted(name for each in done for name in each.own_files) == sorted(done[0].files)
    assert_loads_like(tmp_path / "out", model, tp_size=4)


def test_writers_that_race_leave_one_clean_folder(tmp_path, model):
    for out in (tmp_path / str(n) for n in range(10)):
        with ThreadPoolExecutor(6) as pool:
            running = [pool.submit(shard, model, out, tp_size=2, rank=rank, world_size=6) for rank in range(6)]
        assert any(future.result().complete for future in running)
        assert {path.name for path in out.iterdir()} == {*running[0].result().files, "weightlib-shards.json"}
        assert verify(out).ok


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_source_and_foreign_folders_are_never_written(tmp_path, model, overwrite):
    synth(tmp_path / "own", llama_config())
    (tmp_path / "link").symlink_to(tmp_path / "own")
    assert verify(model, write_manifest=True).manifest
    before = contents(model), contents(tmp_path / "own")
    for out, message in [(tmp_path / "link", "source itself"), (model, "did not write"), (tmp_path, "did not write")]:
        with pytest.raises(wl.ConfigError, match=message):
            shard(tmp_path / "own", out, tp_size=2, overwrite=overwrite)
    with pytest.raises(WriteError, match="cannot write"):
        synth(model / "config.json", llama_config(), overwrite=overwrite)
    assert before == (contents(model), contents(tmp_path / "own"))


def test_an_earlier_output_is_replaced_only_on_request(tmp_path, model):
    out = tmp_path / "out"
    shard(model, out, tp_size=4)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    assert shard(model, out, tp_size=4).complete
    with pytest.raises(wl.ConfigError, match="tp_size=4, not 2"):
        shard(model, out, tp_size=2)
    assert contents(out) == before
    done = shard(model, out, tp_size=2, overwrite=True)
    assert set(contents(out)) == {*done.files, "notes.txt", "weightlib-shards.json"}
    (out / done.files[0]).unlink()
    shard(model, out, tp_size=2)
    assert_loads_like(out, model, tp_size=2)


def test_no_more_than_a_batch_is_made_at_a_time(tmp_path, monkeypatch):
    sizes, allocate = [], streams.allocate
    monkeypatch.setattr(streams, "BATCH_BYTES", 100)  # Less than one row.
    monkeypatch.setattr(streams, "allocate", lambda shape, *rest: sizes.append(shape[0]) or allocate(shape, *rest))
    shard({"stack": torch.arange(240.0).view(2, 3, 40)}, tmp_path / "out")
    assert max(sizes) <= 100 and sum(sizes) == 960
    assert torch.equal(wl.load(tmp_path / "out")["stack"].flatten(), torch.arange(240.0))


def test_a_rerun_does_not_mix_two_versions_of_the_source(tmp_path, model):
    shard(model, tmp_path / "out", tp_size=2, rank=0, world_size=2)
    save_llama(model, shards=2, attention_bias=True, seed=1)
    with pytest.raises(wl.ConfigError, match="another version"):
        shard(model, tmp_path / "out", tp_size=2, rank=1, world_size=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 3}, "tp_size values that work"),
        ({"tp_size": 2, "tp_rank": 1}, "leave out tp_rank"),
        ({"tp_size": 2, "shard_size": "1GB"}, "standard checkpoint"),
        ({"rank": 2, "world_size": 2}, "outside world_size"),
        ({"tp_szie": 2}, "did you mean 'tp_size'"),
    ],
)
def test_bad_options_write_nothing(tmp_path, model, options, message):
    with pytest.raises(wl.WeightlibError, match=message):
        shard(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_source_is_kept_under_any_of_its_names(tmp_path):
    own = tmp_path / "own"
    synth(own, llama_config())
    before = contents(own)
    for source in (own, f"local://{own}", f"file://{own}", own / "model.safetensors"):
        with pytest.raises(wl.ConfigError, match="source itself"):
            shard(source, own, dtype="float32", overwrite=True)
    for like in (own, own / "config.json"):
        with pytest.raises(wl.ConfigError, match="source itself"):
            synth(own, like, seed=1, overwrite=True)
    assert contents(own) == before


def test_a_rerun_mends_a_broken_file_and_keeps_an_edited_one(tmp_path, model):
    out = tmp_path / "out"
    shard(model, out, tp_size=2)
    os.truncate(out / "dense-tp1.safetensors", 9000)
    shard(model, out, tp_size=2)
    assert verify(out).ok
    edit_json(out / "config.json", lambda config: config.update(rope_theta=1e6))
    before = contents(out)
    with pytest.raises(wl.ConfigError, match=r"config\.json has changed.*--overwrite"):
        shard(model, out, tp_size=2)
    assert contents(out) == before
    shard(model, out, tp_size=2, overwrite=True)
    assert verify(out).ok


def test_a_rerun_copies_a_tokenizer_that_the_source_has_gained(tmp_path, model):
    shard(model, tmp_path / "out")
    (model / "tokenizer.json").write_text("{}")
    shard(model, tmp_path / "out")
    assert "tokenizer.json" in verify(tmp_path / "out").checksummed
