"""Python imports this as it starts, which is before anything can import torch."""

import ctypes
import os

from tests import simcuda

ctypes.CDLL(str(simcuda.torch_folder() / "lib/libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
ctypes.CDLL(os.environ[simcuda.VARIABLE])

from tests.simcuda import device, nccl  # noqa: E402

device.install()
nccl.install()
