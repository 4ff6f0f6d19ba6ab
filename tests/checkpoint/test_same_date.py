"""Files whose contents change while their size and date do not, and changes that spare the contents."""

import hashlib
import os
import shutil
import time

import pytest

import weightlib as wl
from tests.checkpoint.files import SHARD, assert_same, llama_tensors, refused, write_model


@pytest.fixture
def plan(model):
    plan = wl.plan(model)
    time.sleep(0.02)  # Older kernels stamp files by the clock's tick.
    return plan


def overwrite(path, data):
    before = path.stat()
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flipped(path):
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    return data


def test_one_bit(model, plan):
    overwrite(model / SHARD, flipped(model / SHARD))
    with refused(SHARD, "size and date are the same", error=wl.ReadError):
        plan.run()


def test_a_copy_that_also_brings_its_own_mode(model, plan, tmp_path):
    other = write_model(tmp_path / "other", llama_tensors(seed=1), shards=3)
    overwrite(model / SHARD, (other / SHARD).read_bytes())
    (model / SHARD).chmod(0o640)
    with refused(SHARD, error=wl.ReadError):
        plan.run()


@pytest.mark.parametrize("change", [lambda path: path.chmod(0o640), lambda path: os.link(path, f"{path}.backup")])
def test_a_harmless_change_is_accepted_and_excuses_no_later_one(model, tensors, plan, change):
    change(model / SHARD)
    assert_same(plan.run(), tensors)
    time.sleep(0.02)
    overwrite(model / SHARD, flipped(model / SHARD))
    with refused(SHARD, error=wl.ReadError):
        plan.run()


def test_a_blob_of_a_hub_cache_is_judged_by_its_checksum(model, tensors, tmp_path):
    blob = shutil.move(model / SHARD, tmp_path / hashlib.sha256((model / SHARD).read_bytes()).hexdigest())
    (model / SHARD).symlink_to(blob)
    plan = wl.plan(model)
    time.sleep(0.02)
    overwrite(blob, blob.read_bytes())
    assert_same(plan.run(), tensors)
    time.sleep(0.02)
    overwrite(blob, flipped(blob))
    with refused(SHARD, error=wl.ReadError):
        plan.run()
