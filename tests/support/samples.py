"""Checkpoints written by the real producer tools.

tests/data holds a few small ones. WEIGHTLIB_SAMPLES may name a folder with the full set.
"""

import os
import re
from pathlib import Path

import pytest

DATA = Path(__file__).parent.parent / "data"
HAS_FULL_SET = bool(os.environ.get("WEIGHTLIB_SAMPLES"))
#: The quantized checkpoints that only the full set has.
QUANTIZED = [
    "awq-gemm-int4",
    "awq-gemm-int4-autoawq",
    "bnb-nf4-dq",
    "ct-fp8-dynamic",
    "ct-fp8-static",
    "ct-fp8-static-mixtral",
    "ct-mxfp4",
    "ct-nvfp4",
    "ct-w4a16-actorder",
    "ct-w4a16-asym",
    "ct-w4a16-sym",
    "ct-w8a8-int8",
    "fp8-block-autoround",
    "fp8-block-edge-autoround",
    "fp8-block-qwen3moe-autoround",
    "fp8-block-transformers",
    "gptq-int4-asym",
    "gptq-int4-asym-edge",
    "gptq-int4-descact",
    "gptq-int4-qwen3moe",
    "gptq-int4-sym",
    "gptq-int8",
    "gptq-v2-int4-asym",
]

_ONLY_IN_FULL_SET = re.compile("|".join([*QUANTIZED, r"(base|lora)-[a-z0-9-]+"]))


def is_absent(parameter):
    """Whether a test's parameter names a sample that this checkout lacks."""
    return not HAS_FULL_SET and isinstance(parameter, str) and bool(_ONLY_IN_FULL_SET.fullmatch(parameter))


def sample(name):
    """The path of a sample's folder or file. Skips the test if there is none."""
    full_set = os.environ.get("WEIGHTLIB_SAMPLES")
    if full_set and (Path(full_set) / name).exists():
        return Path(full_set) / name
    if (DATA / name).exists():
        return DATA / name
    if full_set:
        pytest.fail(f"no sample {name} in {full_set}")
    pytest.skip(f"{name} needs WEIGHTLIB_SAMPLES")
