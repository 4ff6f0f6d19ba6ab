"""Times loading a 2.1 GiB Llama with a rank-16 adapter merged, beside PEFT: python -m benchmarks.lora. Linux only."""

import argparse
import gc
import json
import statistics
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import weightlib as wl
from benchmarks import checkpoints
from benchmarks.runner import prime_memory, warm

RANK = 16
GOAL = 10
_MIB = 1 << 20
_SAMPLED = ("model.layers.0.self_attn.k_proj.weight", "model.layers.15.mlp.down_proj.weight")


def make_adapter(model: Path, folder: Path) -> Path:
    """Random float32 factors for every linear, in PEFT's format."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, stored in wl.open_checkpoint(model).items():
        if name.endswith("_proj.weight"):
            module, (rows, columns) = f"base_model.model.{name.removesuffix('.weight')}", stored.shape
            tensors[f"{module}.lora_A.weight"] = 0.02 * torch.randn(RANK, columns, generator=generator)
            tensors[f"{module}.lora_B.weight"] = 0.02 * torch.randn(rows, RANK, generator=generator)
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": targets}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def with_weightlib(model: Path, adapter: Path):
    return wl.load(model, lora=adapter, progress=False)


def with_peft(model: Path, adapter: Path):
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    base = LlamaForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    return PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()


def peak_overhead(model: Path, adapter: Path) -> int:
    """Bytes beyond the outputs, by the kernel's own high-water mark. It counts mapped files too, so it errs high."""
    plan = wl.plan(model, lora=adapter, progress=False)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS:")
    kept = plan.run().stats.bytes_kept
    return _status_bytes("VmHWM:") - before - kept


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lora", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--checkpoints", type=Path, default=checkpoints.default_folder())
    parser.add_argument("--unprimed", action="store_true", help="also time a hypervisor's handing back of memory")
    arguments = parser.parse_args()
    model = checkpoints.prepare("llama", arguments.checkpoints)
    adapter = make_adapter(model, arguments.checkpoints / "llama-lora")
    warm(checkpoints.weight_files(model))
    # First, while no freed memory can hide an allocation.
    overhead = peak_overhead(model, adapter)

    from peft import PeftModel  # noqa: F401 (imports are not timed)
    from transformers import LlamaForCausalLM  # noqa: F401

    seconds, samples = {with_weightlib: [], with_peft: []}, {}
    for _ in range(arguments.repeats):
        for load, times in seconds.items():
            gc.collect()  # PEFT's model is freed only by the collector, which must not run on the other's time.
            warm(checkpoints.weight_files(model))
            if not arguments.unprimed:
                prime_memory(3 << 30)
            started = time.perf_counter()
            tensors = load(model, adapter)
            times.append(time.perf_counter() - started)
            samples[load] = [tensors[name].clone() for name in _SAMPLED]
            del tensors
    torch.testing.assert_close(samples[with_weightlib], samples[with_peft], atol=1e-4, rtol=2**-7)

    ours, theirs = map(statistics.median, seconds.values())
    allowed = 128 * _MIB + (adapter / "adapter_model.safetensors").stat().st_size
    for load, times in seconds.items():
        print(f"{load.__name__.removeprefix('with_')}: {', '.join(f'{t:.2f}' for t in times)} s")
    print(f"ratio of medians: {theirs / ours:.1f} (goal: {GOAL})")
    print(f"peak memory beyond the outputs: {overhead / _MIB:.0f} MiB (limit: {allowed / _MIB:.0f})")
    return int(theirs < GOAL * ours or overhead > allowed)


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


if __name__ == "__main__":
    sys.exit(main())
