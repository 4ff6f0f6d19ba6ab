import contextlib
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.files import Recorded, expected, noise_file, view_of
from weightlib.errors import ReadError
from weightlib.lazy.views import Copy
from weightlib.runtime import alike, linux
from weightlib.runtime.reader import Reader
from weightlib.runtime.tasks import CopyTask, StackTask

SIZE = 600_000


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return noise_file(tmp_path_factory.mktemp("alike") / "noise", SIZE)


def run(tasks, storage, method="auto"):
    with contextlib.closing(Reader([storage], method)) as reader:
        groups = alike.grouped(tasks, reader)
        assert sum(task.nbytes for task in groups) == sum(task.nbytes for task in tasks)
        assert sorted(v.key for t in groups for v in t.views()) == sorted(v.key for t in tasks for v in t.views())
        for task in groups:
            task.run(reader.read)
        assert reader.bytes_read >= sum(view.nbytes for task in tasks for view in task.views())
    return groups


@pytest.mark.parametrize("method", ["auto", "pread", "mapped", "network"])
@settings(max_examples=60)
@given(
    starts=st.lists(st.integers(0, 100_000), min_size=1, max_size=9),
    rows=st.sampled_from([1, 2, 300, 1024, 1025, 2100]),
    columns=st.integers(1, 40),
    gap=st.sampled_from([0, 1, 60]),
    spare=st.sampled_from([0, 3]),
    stacked=st.booleans(),
    group_bytes=st.sampled_from([1 << 16, alike.GROUP_BYTES]),
)
def test_grouped_copies_are_exact_and_write_nothing_else(
    shared, method, starts, rows, columns, gap, spare, stacked, group_bytes
):
    file, data = shared
    storage = Recorded(data, remote=False) if method == "network" else file
    views = [view_of(storage, start, (rows, columns), (columns + gap, 1), torch.int16) for start in starts]
    memory = torch.zeros((len(views), rows + spare, columns), dtype=torch.int16)
    targets = memory[:, :rows]
    tasks = list(map(CopyTask, map(Copy, views, targets)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alike, "GROUP_BYTES", group_bytes)
        stack = StackTask(views[0], [view.tensor for view in views], targets)
        run([stack] if stacked else tasks, storage, "auto" if method == "network" else method)
    assert torch.equal(targets, torch.stack([expected(data, view) for view in views]))
    assert not memory[:, rows:].any()


def test_copies_of_one_geometry_become_one_task_and_casts_stay_alone(shared):
    file, data = shared
    views = [view_of(file, 4000 * n, (10, 64), (128, 1), torch.int16) for n in range(30)]
    dtypes = [torch.int16] * 29 + [torch.int32]
    tasks = [CopyTask(Copy(v, torch.zeros(v.shape, dtype=dtype))) for v, dtype in zip(views, dtypes, strict=True)]
    assert len(run(tasks, file)) == 2
    assert all(torch.equal(target, expected(data, view).to(target.dtype)) for view, target in (t.copy for t in tasks))


@pytest.mark.parametrize("strides", [(64, 1), (128, 1)])
def test_a_file_that_shrinks_under_a_group_is_an_error(tmp_path, monkeypatch, strides):
    file, _ = noise_file(tmp_path / "noise", SIZE)
    monkeypatch.setattr(linux, "is_resident", lambda address: True)
    views = [view_of(file, 20_000 * n, (100, 64), strides) for n in range(20)]
    tasks = [CopyTask(Copy(view, torch.zeros(view.shape, dtype=torch.uint8))) for view in views]
    with contextlib.closing(Reader([file])) as reader:
        (group,) = alike.grouped(tasks, reader)
        with open(tmp_path / "noise", "r+b") as stream:
            stream.truncate(SIZE // 2)
        with pytest.raises(ReadError, match="truncated"):
            group.run(reader.read)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_group_keeps_its_targets_alive(shared, stacked):
    """After a second Ctrl-C, the caller lets go of everything while a worker may still be writing."""
    file, _ = shared
    views = [view_of(file, 4000 * n, (10, 64), (128, 1)) for n in range(3)]
    targets = torch.zeros((3, 10, 64), dtype=torch.uint8)
    memory = weakref.ref(targets.untyped_storage())
    stack = StackTask(views[0], [view.tensor for view in views], targets)
    with contextlib.closing(Reader([file])) as reader:
        groups = alike.grouped([stack] if stacked else list(map(CopyTask, stack.copies())), reader)
        del targets, stack
        assert memory() is not None
        del groups
        assert memory() is None
