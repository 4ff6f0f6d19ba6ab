import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.files import Recorded, expected, noise, noise_file, view_of
from weightlib.lazy.views import Copy
from weightlib.runtime.batches import batched
from weightlib.runtime.reader import Reader
from weightlib.runtime.tasks import CopyTask


def run(storage, data, views, dtype=None, method="auto"):
    tasks = [CopyTask(Copy(v, torch.zeros(v.shape, dtype=dtype or v.tensor.dtype))) for v in views]
    with contextlib.closing(Reader([storage], method)) as reader:
        joined = batched(tasks, reader)
        assert sum(task.nbytes for task in joined) == sum(task.nbytes for task in tasks)
        assert [view for task in joined for view in task.views()] == views
        for task in joined:
            task.run(reader.read)
    for view, target in (task.copy for task in tasks):
        assert torch.equal(target, expected(data, view).to(target.dtype))


@pytest.mark.parametrize("remote", [True, False])
def test_neighbours_share_a_request_and_strangers_do_not(remote):
    data = noise(100_000)
    storage = Recorded(data, remote)
    run(storage, data, [view_of(storage, n * 1000, (1000,), (1,)) for n in (0, 1, 2, 4, 50, 51)])
    assert storage.requests == [(0, 3000), (4000, 1000), (50_000, 2000)]


def test_a_request_fits_the_buffer():
    data = noise(5 << 20)
    storage = Recorded(data, remote=True)
    run(storage, data, [view_of(storage, n << 19, (1 << 19,), (1,)) for n in range(10)])
    assert [size >> 20 for _, size in storage.requests] == [2, 2, 1]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return noise_file(tmp_path_factory.mktemp("batches") / "noise", 200_000)


@settings(max_examples=60)
@given(
    pieces=st.lists(st.tuples(st.sampled_from([0, 0, 1, 3, 50, 5000]), st.integers(1, 2000)), max_size=12),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_joined_reads_are_exact_and_waste_little(shared, pieces, dtype):
    file, data = shared
    remote = Recorded(data, remote=True)
    for storage in (file, remote):
        views, position = [], 0
        for gap, count in pieces:
            views.append(view_of(storage, position + gap, (count,), (1,), torch.bfloat16))
            position += gap + 2 * count
        run(storage, data, views, dtype, "direct")
    assert sum(size for _, size in remote.requests) <= 1.04 * sum(view.nbytes for view in views)
