import pytest
import torch

from weightlib.errors import ReadError
from weightlib.runtime.convert import convert


def test_a_finite_value_that_overflows_is_an_error():
    with pytest.raises(ReadError, match=r"my\.weight.*overflows torch\.float16"):
        convert(torch.empty(2, dtype=torch.float16), torch.tensor([1, 1e5], dtype=torch.bfloat16), "my.weight")


@pytest.mark.parametrize("values", [[float("inf"), -float("inf"), 1.0], [6e4, 6e4, 6e4]])
def test_stored_infinities_and_large_sums_are_not_overflows(values):
    source, target = torch.tensor(values), torch.empty(3, dtype=torch.float16)
    convert(target, source, "t")
    assert torch.equal(target, source.half())
