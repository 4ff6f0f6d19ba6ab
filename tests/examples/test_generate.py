import subprocess
import sys
from pathlib import Path

from tests.support import tiny

LAUNCH = Path(__file__).parents[2] / "docs/examples/generate/launch.py"


def test_three_ranks_choose_the_tokens_of_transformers(tmp_path):
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
    tiny.save_llama(tmp_path, attention_bias=True, mlp_bias=True, **sizes)
    run = subprocess.run([sys.executable, LAUNCH, tmp_path], capture_output=True, text=True, timeout=600, check=False)
    assert run.returncode == 0, run.stderr
    assert "rank 2: read" in run.stdout
    assert "same greedy tokens" in run.stdout
