import pytest
import torch

from weightlib.conversions.unread_tensor import NeedsData, UnreadTensor
from weightlib.lazy.tensor import Computed, Lazy
from weightlib.runtime.executor import Executor

VALUES = torch.arange(2 * 12 * 4.0).view(2, 12, 4)
VIEWS = {
    "chunk and join": lambda t: torch.cat(t.chunk(5, dim=1)[::-1], dim=1),
    "split and stack": lambda t: torch.stack(t.split([5, 2, 5], dim=-2)[::2], dim=-1),
    "slice": lambda t: t[1:, 2:-1:3].contiguous(),
    "transpose": lambda t: t.transpose(0, 2).permute(1, 0, 2),
    "rotary order": lambda t: t.view(2, 2, 3, 2, 4).transpose(2, 3).reshape(2, 12, 4),
    "interleave": lambda t: t.reshape(2, 6, 2, 4).transpose(1, 2).reshape(2, 12, 4).chunk(2, 1)[1],
}
RESHAPES = {"across axes": lambda t: t.view(2, 3, 4, 4).transpose(2, 3).reshape(2, 12, 4)}


@pytest.mark.parametrize("name", VIEWS | RESHAPES)
def test_moves_give_what_torch_gives(name):
    move = (VIEWS | RESHAPES)[name]
    value = move(UnreadTensor(Lazy.constant(VALUES))).value
    assert torch.equal(Executor().tensors([value], torch.device("cpu"))[0], move(VALUES))
    assert any(isinstance(patch.source, Computed) for patch in value.patches) == (name in RESHAPES)


@pytest.mark.parametrize("compute", [torch.neg, torch.Tensor.long, lambda t: torch.cat([t, VALUES])])
def test_anything_else_is_refused(compute):
    with pytest.raises(NeedsData):
        compute(UnreadTensor(Lazy.constant(VALUES)))
