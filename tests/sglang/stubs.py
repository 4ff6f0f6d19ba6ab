"""Importing this lets SGLang be imported without its CUDA and media packages. Their functions do nothing."""

import importlib.abc
import importlib.machinery
import os
import sys
import types
from unittest.mock import MagicMock

# These must find the packages absent, so they look before the stubs are there.
import torch._dynamo
import torch._inductor.runtime.triton_heuristics
import torch.utils._triton
import transformers.utils

_PACKAGES = {"triton", "sgl_kernel", "flashinfer", "torchvision", "decord", "torchcodec", "tilelang"}
#: Modules of SGLang that use torchvision as they are imported.
_MODULES = {"sglang.srt.multimodal.exact_gpu_image_preprocess"}


class _AnyClass(type):
    def __getattr__(cls, name):
        if not name.isupper():
            raise AttributeError(name)
        return 0  # A member of an enum.


class _Stub(types.ModuleType):
    __version__ = "3.6.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if self.__name__ == "triton" and name in ("jit", "autotune", "heuristics"):
            value = _decorator
        elif self.__name__ in ("triton", "triton.runtime") and name in ("runtime", "driver"):
            value = importlib.import_module(f"{self.__name__}.{name}")
        elif name == "active":
            raise AttributeError("Triton has no device")
        elif name[0].isupper() and not name.isupper():
            value = _AnyClass(name, (), {"__init__": lambda *_, **__: None, "__getattr__": lambda *_: MagicMock()})
        else:
            value = MagicMock(name=name)
        setattr(self, name, value)
        return value


def _decorator(function=None, *_, **__):
    return function if callable(function) else lambda function: function


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in _PACKAGES or name in _MODULES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Stub(spec.name)

    def exec_module(self, module):
        pass


os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
transformers.utils.is_torchvision_available()
transformers.utils.is_torchcodec_available()
torch.utils._triton.has_triton_package()
sys.meta_path.insert(0, _Finder())
