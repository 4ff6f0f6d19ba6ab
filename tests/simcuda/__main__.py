"""python -m tests.simcuda [--unless-gpu] ARGUMENTS"""

import os
import sys

from tests import simcuda

arguments = sys.argv[1:]
if arguments[:1] == ["--unless-gpu"]:
    import torch

    del arguments[0]
    if torch.cuda.is_available():
        os.execv(sys.executable, [sys.executable, *arguments])
    print("There is no GPU here, so CUDA is simulated. The times below say nothing about a GPU.", flush=True)
if reason := simcuda.why_unavailable():
    sys.exit(f"error: {reason}")
os.execve(sys.executable, [sys.executable, *arguments], simcuda.environment())
