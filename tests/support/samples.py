"""Checkpoints written by the real producer tools.

tests/data holds a few small ones. WEIGHTLIB_SAMPLES may name a folder with the full set.
"""

import os
from pathlib import Path

import pytest

DATA = Path(__file__).parent.parent / "data"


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
