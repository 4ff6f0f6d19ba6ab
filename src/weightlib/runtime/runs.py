"""A strided view as equally long runs of contiguous bytes."""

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
        tensor, _, shape, strides = self.view
        offsets = np.array(self.view.start, np.int64)
        for axis in range(self.outer_axes):
            steps = np.arange(shape[axis], dtype=np.int64) * (strides[axis] * tensor.dtype.itemsize)
            offsets = offsets[..., None] + steps
        return offsets.reshape(-1)
