"""Times packed loads beside a plain one, and dequantizing beside each producer: python -m benchmarks.quantized.

The files hold random bits in layers of Llama-3-8B's shape, in the temporary folder, which must be on a disk.
A producer that is not installed (gptqmodel, bitsandbytes, nvidia-modelopt) is left out.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

import weightlib as wl
from benchmarks.checkpoints import evict
from benchmarks.runner import prime_memory, warm

HIDDEN, FFN, KV, GROUP = 4096, 14336, 1024, 128
LINEARS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (FFN, HIDDEN),
    "mlp.up_proj": (FFN, HIDDEN),
    "mlp.down_proj": (HIDDEN, FFN),
}
FP8, BF16, F16 = torch.float8_e4m3fn, torch.bfloat16, torch.float16
LEAST_PACKED_RATIO, LEAST_DEQUANTIZE_RATIO = 0.9, 2.0

Parts = dict[str, torch.Tensor]
Dequantizer = Callable[[Parts], torch.Tensor]


class Format(NamedTuple):
    config: dict | None
    #: A module's tensors, from its rows and columns.
    make: Callable[[int, int], Parts]
    #: Imports the producer, and returns its dequantizer.
    producer: Callable[[], Dequantizer] | None = None


def bits(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    data = torch.empty(size // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
    # With its lowest exponent bit clear, no float is NaN.
    return (data & 0xB7 if dtype.is_floating_point else data).view(dtype).view(shape)


def scales(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return (0.02 + 0.01 * torch.rand(shape)).to(dtype)


def gptq(rows: int, columns: int) -> Parts:
    return {
        "qweight": bits(torch.int32, columns // 8, rows),
        "qzeros": bits(torch.int32, columns // GROUP, rows // 8),
        "scales": scales(F16, columns // GROUP, rows),
        "g_idx": torch.arange(columns, dtype=torch.int32) // GROUP,
    }


def awq(rows: int, columns: int) -> Parts:
    parts = gptq(rows, columns)
    return {"qweight": parts["qweight"].view(columns, -1), "qzeros": parts["qzeros"], "scales": parts["scales"]}


def w4a16(rows: int, columns: int) -> Parts:
    return {
        "weight_packed": bits(torch.int32, rows, columns // 8),
        "weight_scale": scales(BF16, rows, columns // GROUP),
        "weight_shape": torch.tensor([rows, columns]),
    }


def per_channel(dtype: torch.dtype, rows: int, columns: int) -> Parts:
    return {"weight": bits(dtype, rows, columns), "weight_scale": scales(BF16, rows, 1)}


def fp8_block(rows: int, columns: int) -> Parts:
    return {"weight": bits(FP8, rows, columns), "weight_scale_inv": scales(torch.float32, rows // 128, columns // 128)}


def nvfp4(weight: str, global_scale: str, rows: int, columns: int) -> Parts:
    return {
        weight: bits(torch.uint8, rows, columns // 2),
        "weight_scale": scales(FP8, rows, columns // 16),
        global_scale: torch.tensor([0.5]),
    }


def mxfp4(rows: int, columns: int) -> Parts:
    blocks = bits(torch.uint8, rows, columns // 32, 16)
    return {"blocks": blocks, "scales": torch.randint(118, 124, blocks.shape[:2], dtype=torch.uint8)}


def nf4(rows: int, columns: int) -> Parts:
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, columns]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.05}
    table = load_file(Path(__file__).parent.parent / "tests/data/quant/bnb-nf4-dq-ragged/model.safetensors")
    return {
        "weight": bits(torch.uint8, rows * columns // 2, 1),
        "weight.absmax": bits(torch.uint8, rows * columns // 64),
        "weight.quant_map": table["model.layers.0.mlp.up_proj.weight.quant_map"].clone(),
        "weight.nested_absmax": scales(torch.float32, rows * columns // 64 // 256),
        "weight.nested_quant_map": torch.linspace(-1, 1, 256),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }


def by_gptqmodel() -> Dequantizer:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    def dequantize(parts: Parts) -> torch.Tensor:
        sizes = {"in_features": len(parts["g_idx"]), "out_features": parts["scales"].shape[1]}
        linear = TorchLinear(bits=4, group_size=GROUP, sym=False, desc_act=False, register_buffers=False, **sizes)
        for name, tensor in parts.items():
            linear.register_buffer(name, tensor)
        linear.optimize = lambda *args, **options: None  # Compiling would take longer than it saves.
        linear.post_init()
        return linear.dequantize_weight().T

    return dequantize


def by_awq() -> Dequantizer:
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    return lambda parts: dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, GROUP).T


def by_transformers_fp8() -> Dequantizer:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return lambda parts: Fp8Dequantize(None)._dequantize_one(parts["weight"], parts["weight_scale_inv"], BF16)


def by_transformers_mxfp4() -> Dequantizer:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return lambda parts: convert_moe_packed_tensors(parts["blocks"][None], parts["scales"][None])[0].T


def by_modelopt() -> Dequantizer:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def dequantize(parts: Parts) -> torch.Tensor:
        tensor = NVFP4QTensor((len(parts["weight"]), 2 * parts["weight"].shape[1]), BF16, parts["weight"])
        return tensor.dequantize(
            scale=parts["weight_scale"], double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )

    return dequantize


def by_bitsandbytes() -> Dequantizer:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    def dequantize(parts: Parts) -> torch.Tensor:
        state = QuantState.from_dict({k: v for k, v in parts.items() if k != "weight"}, torch.device("cpu"))
        return dequantize_4bit(parts["weight"], state)

    return dequantize


def compressed(layout: str, make: Callable[[int, int], Parts], **weights: object) -> Format:
    group = {"targets": ["Linear"], "weights": weights}

    def producer() -> Dequantizer:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        compressor, scheme = BaseCompressor.get_value_from_registry(layout), QuantizationScheme(**group)
        return lambda parts: compressor.decompress(parts, scheme)["weight"]

    return Format({"quant_method": "compressed-tensors", "config_groups": {"a": group}}, make, producer)


INT4 = {"bits": 4, "group_size": GROUP}
FORMATS = {
    "gptq": Format({"quant_method": "gptq", "checkpoint_format": "gptq_v2", **INT4}, gptq, by_gptqmodel),
    "awq": Format({"quant_method": "awq", **INT4}, awq, by_awq),
    "ct-w4a16": compressed("pack-quantized", w4a16, num_bits=4, strategy="group", group_size=GROUP),
    "ct-int8": compressed("int-quantized", partial(per_channel, torch.int8), strategy="channel"),
    "ct-fp8": compressed("float-quantized", partial(per_channel, FP8), type="float", strategy="channel"),
    "ct-nvfp4": compressed(
        "nvfp4-pack-quantized",
        partial(nvfp4, "weight_packed", "weight_global_scale"),
        type="float",
        num_bits=4,
        strategy="tensor_group",
        group_size=16,
    ),
    "fp8-block": Format({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8_block, by_transformers_fp8),
    "mxfp4": Format({"quant_method": "mxfp4"}, mxfp4, by_transformers_mxfp4),
    "modelopt-nvfp4": Format(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, "weight", "weight_scale_2"), by_modelopt
    ),
    "bnb-nf4": Format({"quant_method": "bitsandbytes"}, nf4, by_bitsandbytes),
}
PLAIN = Format(None, lambda rows, columns: {"weight": bits(BF16, rows, columns)})


def write(folder: Path, kind: Format, layers: int) -> Path:
    tensors = {"model.embed_tokens.weight": bits(BF16, 64, HIDDEN), "model.norm.weight": bits(BF16, HIDDEN)}
    modules = {name: kind.make(*shape) for name, shape in LINEARS.items()}
    for layer in range(layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = bits(BF16, HIDDEN)
        for name, parts in modules.items():
            tensors |= {f"model.layers.{layer}.{name}.{key}": part.clone() for key, part in parts.items()}
    config = {"model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": FFN, "vocab_size": 64}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8}
    config |= {"tie_word_embeddings": True, "quantization_config": kind.config}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_producer(folder: Path, dequantize: Dequantizer) -> Parts:
    modules: dict[str, Parts] = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, found, part = name.partition("_proj.")
        if found:
            modules.setdefault(f"{module}_proj.weight", {})[part] = tensor
    return {name: dequantize(parts) for name, parts in modules.items()}


def medians(runs: list[Callable[[], object]], repeats: int, folders: list[Path], cold: bool = False) -> list[float]:
    """Seconds for each, taking turns so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats):
        (evict if cold else warm)([str(folder / "model.safetensors") for folder in folders])
        for run, found in zip(runs, times, strict=True):
            prime_memory(1 << 30)
            started = time.perf_counter()
            result = run()
            found.append(time.perf_counter() - started)
            del result
    return [statistics.median(found) for found in times]


def measure(kind: Format, folder: Path, plain: Path, repeats: int) -> dict[str, float]:
    # As many layers as make the two files the same size, so that fixed costs weigh alike.
    layers = round(wl.plan(plain).nbytes / wl.plan(write(folder, kind, 1)).nbytes)
    folders = [write(folder.with_name("long"), kind, layers), plain]
    loads = [partial(wl.load, source, progress=False) for source in folders]
    sizes = [load().stats.bytes_kept for load in loads]
    os.sync()  # Dirty pages cannot be evicted, and writing them back would disturb the timing.
    row = {}
    for label, cold in (("cold", True), ("warm", False)):
        packed, unpacked = medians(loads, 5 * repeats, folders, cold)
        row[f"{label}_ratio"] = (sizes[0] / packed) / (sizes[1] / unpacked)
        row[f"{label}_plain_gb_per_s"] = sizes[1] / unpacked / 1e9
    ours = partial(wl.load, folder, dequantize=True, progress=False)
    try:
        theirs = partial(with_producer, folder, kind.producer())
    except ImportError:
        return row | {"dequantize_s": medians([ours], repeats, [folder])[0]}
    name = "model.layers.0.self_attn.k_proj.weight"
    torch.testing.assert_close(ours()[name], theirs()[name])
    seconds = medians([ours, theirs], repeats, [folder])
    return row | {"dequantize_s": seconds[0], "producer_s": seconds[1], "dequantize_ratio": seconds[1] / seconds[0]}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"default: all of {', '.join(FORMATS)}")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender (default: 3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error(f"unknown formats: {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        plain = write(Path(scratch, "plain"), PLAIN, 1)
        for name in arguments.formats or FORMATS:
            row = measure(FORMATS[name], Path(scratch, "packed"), plain, arguments.repeats)
            slow = min(row["cold_ratio"], row["warm_ratio"]) < LEAST_PACKED_RATIO
            slow |= row.get("dequantize_ratio", LEAST_DEQUANTIZE_RATIO) < LEAST_DEQUANTIZE_RATIO
            missed |= slow
            print(f"{name:15}", *(f"{key}={value:.2f}" for key, value in row.items()), "MISSED" * slow, flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
