"""Runs the `gpu` tests on the simulated device, which needs a process of its own."""

import subprocess
import sys

from tests import simcuda


def test_the_gpu_tests_pass_on_the_simulator():
    simcuda.require()
    files = [file for file in sorted(simcuda.ROOT.glob("tests/**/test_*.py")) if "mark." + "gpu" in file.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", *files]
    run = subprocess.run(
        command, env=simcuda.environment(), cwd=simcuda.ROOT, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-5_000:]
    assert " passed" in run.stdout
