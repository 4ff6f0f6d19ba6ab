"""A strided view as equally long runs of contiguous bytes."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightlib.lazy.views import View


class Runs(NamedTuple):
    view: View
    #: How many leading axes step from one run to the next.
    outer_axes: int
    length: int

    @classmethod
    def of(cls, view: View) -> "Runs":
        outer, elements = len(view.shape), 1
        while outer and (view.strides[outer - 1] == elements or view.shape[outer - 1] == 1):
            outer -= 1
            elements *= view.shape[outer]
        return cls(view, outer, elements * view.tensor.dtype.itemsize)

    @property
    def gap(self) -> int:
        """The bytes between neighbouring runs. Negative where they overlap, as a pickle's tensors may."""
        if not self.outer_axes:
            return 0
        return self.view.strides[self.outer_axes - 1] * self.view.tensor.dtype.itemsize - self.length

    def offsets(self) -> NDArray[np.int64]:
        """Where each run starts in the storage, in the view's order."""
        return self.steps() + self.view.start

    def steps(self) -> NDArray[np.int64]:
        """How far each run is from the first."""
        tensor, _, shape, strides = self.view
        return _steps(shape[: self.outer_axes], strides[: self.outer_axes], tensor.dtype.itemsize)


@lru_cache(maxsize=16)  # Every layer asks the same.
def _steps(counts: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> NDArray[np.int64]:
    steps = np.array(0, np.int64)
    for count, stride in zip(counts, strides, strict=True):
        steps = steps[..., None] + np.arange(count, dtype=np.int64) * (stride * itemsize)
    return steps.reshape(-1)
