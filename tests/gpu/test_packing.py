"""Any mix of views shares slots without disturbing each other."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gpu import inputs
from tests.runtime.files import Recorded, expected, noise_file, view_of
from weightlib.lazy.views import Copy
from weightlib.runtime.executor import Executor
from weightlib.runtime.tasks import CopyTask

pytestmark = pytest.mark.gpu

VIEWS = st.tuples(
    st.sampled_from([0, 0, 0, 1, 6, 4096, 5001, -100]),  # From the end of the one before.
    st.sampled_from([1, 1, 2, 37, 300]),  # Rows.
    st.sampled_from([1, 3, 64, 129]),  # Columns.
    st.sampled_from([0, 0, 5, 64]),  # Between rows.
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]),
    st.sampled_from(["dense", "dense", "transposed", "cast"]),
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return noise_file(tmp_path_factory.mktemp("packing") / "noise", 3 << 20)


@settings(max_examples=60)
@given(st.lists(VIEWS, min_size=1, max_size=12), st.sampled_from(["auto", "direct", "pread", "remote"]))
def test_every_target_gets_its_own_bytes(shared, views, method):
    file, data = shared
    storage = Recorded(data, remote=True) if method == "remote" else file
    copies, position = [], 100
    for gap, rows, columns, between, dtype, kind in views:
        view = view_of(storage, max(position + gap, 0), (rows, columns), (columns + between, 1), dtype)
        position = view.start + view.span
        target = torch.empty(columns, rows, dtype=torch.float64 if kind == "cast" else dtype, device="cuda")
        copies.append(Copy(view, target.T if kind == "transposed" else target.view(rows, columns)))
    with inputs.small_slots():
        Executor("auto" if method == "remote" else method).run(list(map(CopyTask, copies)))
    for view, target in copies:
        assert torch.equal(target.cpu(), expected(data, view).to(target.dtype))
