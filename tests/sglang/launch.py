"""`python -m sglang.launch_server` on a CPU. Each process that SGLang spawns imports this module again."""

import runpy

import tests.sglang.stubs  # noqa: F401

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
