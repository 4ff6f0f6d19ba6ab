"""Python imports this as it starts, which is before anything can import torch."""

import ctypes
import os

from tests import simcuda

# torch's libraries go first, so that they choose the C++ runtime.
for name, mode in (("libtorch_global_deps.so", ctypes.RTLD_GLOBAL), ("libtorch_cpu.so", ctypes.RTLD_LOCAL)):
    ctypes.CDLL(str((simcuda.torch_folder() / "lib" / name).resolve()), mode)
ctypes.CDLL(os.environ[simcuda.VARIABLE])

from tests.simcuda import device, nccl  # noqa: E402

device.install()
nccl.install()
