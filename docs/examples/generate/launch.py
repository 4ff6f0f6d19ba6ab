"""Generate text on several ranks, each holding only its share, and compare the tokens with transformers'."""

import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path

import weightlib as wl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Llama: a Hub id or a folder")
parser.add_argument("--tokens", type=int, default=16)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="the ranks share the GPUs that there are")
args = parser.parse_args()
model = os.path.expanduser(args.model)


def works(tp_size: int) -> bool:
    try:
        wl.plan(checkpoint, device=args.device, tp_size=tp_size, layout="fused", dequantize=True)
    except wl.SplitError:
        return False
    return True


try:
    checkpoint = wl.open_checkpoint(model)
    ranks = next(size for size in (3, 2, 4, 1) if works(size))
    # Download first, so that the ranks' times are those of loading.
    for file in checkpoint.files:
        file.prepare()
except wl.WeightlibError as error:
    sys.exit(f"error: {error}")
if ranks != 3:
    print(f"This model cannot be cut 3 ways, so it runs on {ranks}.", flush=True)

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
worker = [str(Path(__file__).with_name("rank.py")), model, str(args.tokens), args.device]
sys.exit(subprocess.run(torchrun + worker, env=os.environ | loopback, check=False).returncode)
