"""What the ranks of a `Job` run, and the sizes that they run it at."""

import contextlib
import os
import threading
from unittest import mock

import weightlib as wl
from tests.support.tiny import assert_same
from weightlib.cluster import cooperative
from weightlib.runtime import tasks


def config_for(group, **options):
    """This rank's options, as under torchrun."""
    rank = str(group.rank())
    with mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(group.size())):
        return wl.LoadConfig.from_env(**{"device": "cpu", **options})


@contextlib.contextmanager
def small_rounds(quota):
    """Make a tiny model take many rounds, tasks and tiles. An odd quota cuts elements in two."""
    with (
        mock.patch.multiple(cooperative, MIN_QUOTA=1, MAX_QUOTA=quota, BACKLOG_BYTES=4 * quota),
        mock.patch.multiple(tasks, COPY_BYTES=2 * quota, TASK_ELEMENTS=quota, TILE_ELEMENTS=quota // 2),
    ):
        yield


def compare_with_alone(group, source, quota=None, **options):
    """Checks a cooperative load against this rank's own. Returns the bytes that it read."""
    config = config_for(group, **options)
    with small_rounds(quota) if quota else contextlib.nullcontext():
        together = wl.load(source, config, group=group)
        assert_same(together, wl.load(source, config))
    assert_no_threads_left()
    return together.stats.bytes_read


def assert_no_threads_left():
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("weightlib")]


def stored_bytes(*folders):
    files = [file for folder in folders for file in folder.glob("*.safetensors")]
    return sum(file.stat().st_size - 8 - int.from_bytes(file.read_bytes()[:8], "little") for file in files)
