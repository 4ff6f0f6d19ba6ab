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
    StaleWeightsError,
    UnknownNameError,
    WeightlibError,
    WriteError,
)
from weightlib.loading.adapters import load_lora
from weightlib.loading.entry_points import load, load_into, plan
from weightlib.loading.lora_share import LoraFactors, LoraShare
from weightlib.loading.module_fill import FillReport
from weightlib.loading.plan import Plan
from weightlib.loading.result import LoadStats, Weights
from weightlib.loading.staging import StagedUpdate
from weightlib.lora.option import Adapter
from weightlib.lora.variant import LoraWeight
from weightlib.options import LoadConfig
from weightlib.output_layout import OutputLayout
from weightlib.planner.outputs import PackedModule
from weightlib.planner.share import Share
from weightlib.weights.atomic import AtomicWeight, MMAtomicWeight
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.module import CompositeWeight, WeightModule
from weightlib.weights.quant import QuantConfig, QuantWeight

__all__ = [
    "Adapter",
    "AdapterError",
    "AtomicWeight",
    "Checkpoint",
    "CheckpointError",
    "CkptWeightInfo",
    "CompositeWeight",
    "ConfigError",
    "DeclarationError",
    "DeviceError",
    "FillReport",
    "LoadConfig",
    "LoadStats",
    "LoraFactors",
    "LoraShare",
    "LoraWeight",
    "MMAtomicWeight",
    "ModelConfig",
    "OutputLayout",
    "PackedModule",
    "Plan",
    "QuantConfig",
    "QuantError",
    "QuantWeight",
    "ReadError",
    "Share",
    "SplitError",
    "StagedUpdate",
    "StaleWeightsError",
    "UnknownNameError",
    "WeightModule",
    "WeightlibError",
    "Weights",
    "WriteError",
    "load",
    "load_into",
    "load_lora",
    "open_checkpoint",
    "plan",
]

# Now rather than in the first load.
LoadConfig.model_rebuild()
ModelConfig.model_rebuild()
