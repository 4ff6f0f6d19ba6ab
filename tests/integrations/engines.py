"""Small engines, and the law that tracing one changes nothing."""

import copy

import torch
from torch import nn

from tests.support.tiny import assert_same
from weightlib.integrations import load_traced


class Engine(nn.Module):
    """Has parameters like `tensors`, and calls `loader(engine, weights by name)`."""

    def __init__(self, loader, **tensors):
        super().__init__()
        self.loader = loader
        for name, tensor in tensors.items():
            setattr(self, name, nn.Parameter(tensor, requires_grad=False))

    def load_weights(self, weights):
        return self.loader(self, dict(weights))


class TensorParallelLlama(nn.Module):
    """Loads one tensor at a time by narrowing and copying, as inference engines do."""

    def __init__(self, shapes, rank, size, dtype=torch.float32):
        super().__init__()
        self.rank, self.size = rank, size
        self.held = nn.ParameterDict()
        for name, shape in shapes.items():
            shape = [n // size if axis == self._axis(name) else n for axis, n in enumerate(shape)]
            self.held[name.replace(".", "/")] = torch.full(shape, torch.nan, dtype=dtype)

    def load_weights(self, weights):
        for name, loaded in weights:
            parameter, axis = self.held[name.replace(".", "/")], self._axis(name)
            if axis is not None:
                loaded = loaded.narrow(axis, self.rank * parameter.shape[axis], parameter.shape[axis])
            assert loaded.shape == parameter.shape
            parameter.data.copy_(loaded)

    @staticmethod
    def _axis(name):
        return None if "norm" in name else int("o_proj" in name or "down_proj" in name)


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, 7, dtype=dtype)


def assert_traces_exactly(engine, source, tensors, **options):
    """Tracing leaves what the loader leaves when it is given `tensors`. Returns the report."""
    expected = copy.deepcopy(engine)
    with torch.no_grad():
        expected.load_weights((name, tensor.clone()) for name, tensor in tensors.items())
    report = load_traced(engine, source, **options)
    assert_same(engine.state_dict(), expected.state_dict())
    return report
