"""Prints the requirements of an engine's installed wheel that need neither CUDA nor another torch.

With --alone, prints those to install without their own dependencies, which include Triton.
"""

import re
import sys
from importlib.metadata import requires

LEFT_OUT = (
    "torch|nvidia|pynv|nvtx|nvshmem|cuda|flashinfer|tilelang|fastsafetensors|instanttensor|quack|tokenspeed|humming"
    "|sgl|tml|timm|kernels|outlines|modelscope|datasets|py-spy"
)
ALONE = "xgrammar|apache-tvm"

for requirement in requires(sys.argv[1]):
    wanted = "extra ==" not in requirement and not re.match(f"(?!outlines_core)({LEFT_OUT})", requirement, re.I)
    if wanted and bool(re.match(ALONE, requirement)) == ("--alone" in sys.argv):
        print(requirement)
