"""Lazy tensors, run through the executor, against the same operations on real tensors."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import weightlib as wl
from tests.support import tiny
from tests.support.selections import selections
from weightlib.lazy.geometry import IN, OUT, Along, elementwise, select_cells
from weightlib.lazy.steps import Operand, Result, Step
from weightlib.lazy.tensor import Lazy, Stack, concat, stack
from weightlib.runtime import tasks
from weightlib.runtime.executor import Executor
from weightlib.splits import Selection

POISON = -7.0


@pytest.fixture(scope="module")
def stored():
    generator = torch.Generator().manual_seed(0)
    tensors = {f"t{n}": torch.rand(12, 10, generator=generator) for n in range(3)}
    with tempfile.TemporaryDirectory() as folder:
        yield tensors, wl.open_checkpoint(tiny.save(Path(folder), tensors))


def run(value):
    target = torch.full(value.shape, POISON, dtype=value.dtype)
    with mock.patch.multiple(tasks, COPY_BYTES=64, TASK_ELEMENTS=70, TILE_ELEMENTS=16):
        found = list(tasks.tasks_for([(value, target)]))
        Executor().run(found)
    # With no poison left, writing this many bytes means that each element was written once.
    assert sum(task.nbytes for task in found) == target.nbytes
    return target


def take(tensor, axis, selection):
    padded = torch.cat([tensor, torch.zeros_like(tensor.narrow(axis, 0, 1))], axis)
    return padded.index_select(axis, torch.tensor([tensor.shape[axis] if n is None else n for n in selection]))


def scaled_by_blocks(value, tensor):
    """A step with partial last blocks on both axes, and what it should give."""
    rows, columns = tensor.shape[-2:]
    scales = 2.0 ** torch.arange(-(-rows // 5) * -(-columns // 4)).remainder(3).view(-(-rows // 5), -1)
    scales = scales.expand(*tensor.shape[:-2], -1, -1)

    def apply(_, values, scales):
        expanded = scales.repeat_interleave(5, -2).repeat_interleave(4, -1)
        return values * expanded[..., : values.shape[-2], : values.shape[-1]]

    operands = [Operand(value, elementwise(2)), Operand(Lazy.constant(scales), (Along(OUT, 5), Along(IN, 4)))]
    step = Step(
        "scale", value.shape[-2:], operands, [Result(torch.float32, elementwise(2))], apply, batch=value.shape[:-2]
    )
    return step.outputs()[0], apply(None, tensor, scales)


@given(data=st.data())
def test_any_chain_of_operations_gives_the_values_of_real_tensors(stored, data):
    tensors, checkpoint = stored
    value = Lazy.whole(Stack(list(checkpoint.values())), (3, 12, 10), torch.float32)
    expected = torch.stack([tensors[name] for name in checkpoint])
    for operation in data.draw(st.lists(st.sampled_from(["take", "take", "turn", "join", "pick", "step"]), max_size=5)):
        axis = data.draw(st.integers(0, expected.ndim - 1))
        if operation == "take":
            selection = data.draw(selections(expected.shape[axis]))
            value, expected = value.take(axis, selection), take(expected, axis, selection)
        elif operation == "turn":
            value, expected = value.transposed(), expected.mT
        elif operation == "join":
            value, expected = (
                concat([value, value.narrow(axis, 0, 1)], axis),
                torch.cat([expected, expected.narrow(axis, 0, 1)], axis),
            )
        elif operation == "step":
            value, expected = scaled_by_blocks(value, expected)
        elif expected.ndim == 3:
            value, expected = value.element(len(expected) - 1), expected[-1]
        else:
            value, expected = stack([value, value]), torch.stack([expected, expected])
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    assert torch.equal(run(value.to(dtype)), expected.to(dtype))


def test_a_reducing_step_sees_whole_rows_and_runs_once_for_all_its_results(stored):
    tensors, checkpoint = stored
    seen = []

    def normalize(box, values):
        seen.append(box)
        return values / values.amax(1, keepdim=True), values.amax(1)

    results = [Result(torch.float32, elementwise(2)), Result(torch.float32, (Along(OUT),))]
    step = Step("normalize", (12, 10), [Operand(Lazy.stored(checkpoint["t0"]), elementwise(2))], results, normalize)
    values, peaks = step.outputs()
    found = Executor().tensors([values.narrow(0, 4, 8).narrow(1, 5, 10), peaks.narrow(0, 4, 8)], torch.device("cpu"))
    assert seen == [(range(4, 8), range(10))]
    assert torch.equal(found[1], tensors["t0"].amax(1)[4:8])
    assert torch.equal(found[0], tensors["t0"][4:8, 5:] / found[1][:, None])


def test_a_misshapen_result_is_not_copied(stored):
    step = Step("wrong", (4, 4), [], [Result(torch.float32, elementwise(2))], lambda box: torch.zeros(2, 8))
    with pytest.raises(ValueError, match="returned shape"):
        Executor().tensors(step.outputs(), torch.device("cpu"))


def test_cells_follow_whole_groups_only():
    groups = Along(IN, 128)
    assert select_cells(groups, Selection.span(256, 320) + Selection.padding(192), 320) == Selection.of(
        [2]
    ) + Selection.padding(1)
    assert select_cells(groups, Selection.span(64, 128), 320) is None
    assert select_cells(groups, Selection.span(256, 320) + Selection.span(0, 128), 320) is None
    assert select_cells(Along(IN, 32, 3), Selection.span(32, 96), 96) == Selection.span(3, 9)
