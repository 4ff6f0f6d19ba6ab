import subprocess
import sys
from pathlib import Path

import pytest

from tests import simcuda
from tests.support import tiny

LAUNCH = Path(__file__).parents[2] / "docs/examples/generate/launch.py"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_three_ranks_choose_the_tokens_of_transformers(tmp_path, device):
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
    tiny.save_llama(tmp_path, attention_bias=True, mlp_bias=True, **sizes)
    if device == "cuda":
        simcuda.require()
    environment = simcuda.environment() if device == "cuda" else None
    command = [sys.executable, LAUNCH, tmp_path, "--device", device]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert run.returncode == 0, run.stderr
    assert "rank 2: read" in run.stdout
    assert ("on a simulated CUDA device" in run.stdout) == (device == "cuda")
    assert "same greedy tokens" in run.stdout
