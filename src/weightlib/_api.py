"""The names that `weightlib` itself offers."""

from weightlib.checkpoint import Checkpoint, ModelConfig, open_checkpoint
from weightlib.errors import (
    AdapterError,
    CheckpointError,
    ConfigError,
    DeclarationError,
    DeviceError,
    QuantError,
    ReadError,
    SplitError,
    UnknownNameError,
    WeightlibError,
)
from weightlib.loader import load, plan
from weightlib.loading.model import Share
from weightlib.loading.plan import Plan
from weightlib.loading.result import LoadStats, Weights
from weightlib.options import LoadConfig
from weightlib.weights.atomic import AtomicWeight, CkptWeightInfo
from weightlib.weights.module import CompositeWeight, WeightModule
from weightlib.weights.outputs import PackedModule
from weightlib.weights.quant import QuantConfig, QuantWeight

__all__ = [
    "AdapterError",
    "AtomicWeight",
    "Checkpoint",
    "CheckpointError",
    "CkptWeightInfo",
    "CompositeWeight",
    "ConfigError",
    "DeclarationError",
    "DeviceError",
    "LoadConfig",
    "LoadStats",
    "ModelConfig",
    "PackedModule",
    "Plan",
    "QuantConfig",
    "QuantError",
    "QuantWeight",
    "ReadError",
    "Share",
    "SplitError",
    "UnknownNameError",
    "WeightModule",
    "WeightlibError",
    "Weights",
    "load",
    "open_checkpoint",
    "plan",
]
