"""Prints the installed vllm wheel's requirements that need neither CUDA nor another torch.

With --alone, prints those to install without their own dependencies, which include Triton.
"""

import re
import sys
from importlib.metadata import requires

LEFT_OUT = "torch|nvidia|pynv|nvtx|flashinfer|tilelang|fastsafetensors|instanttensor|quack|tokenspeed|humming"
ALONE = "xgrammar|apache-tvm"

for requirement in requires("vllm"):
    wanted = "extra ==" not in requirement and not re.match(LEFT_OUT, requirement, re.IGNORECASE)
    if wanted and bool(re.match(ALONE, requirement)) == ("--alone" in sys.argv):
        print(requirement)
