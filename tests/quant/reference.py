"""Quantizes with compressed-tensors' own functions."""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams

import weightlib as wl
from tests.support import tiny

FP8 = {"type": "float", "num_bits": 8}
#: What `quantize=` is to match.
SCHEMES = {
    "fp8_tensor": FP8 | {"strategy": "tensor"},
    "fp8_channel": FP8 | {"strategy": "channel"},
    "fp8_block": FP8 | {"strategy": "block", "block_structure": [128, 128]},
    "int8_channel": {"num_bits": 8, "strategy": "channel"},
    "int4_group": {"num_bits": 4, "strategy": "group", "group_size": 128},
    "int4_group32": {"num_bits": 4, "strategy": "group", "group_size": 32},
}


def format_of(args):
    if args.get("type") == "float":
        return "float-quantized"
    return "int-quantized" if args["num_bits"] == 8 else "pack-quantized"


def compress(weight, args, layout=None):
    """The module's stored tensors, and the float32 values that they stand for."""
    layout, args = layout or format_of(args), QuantizationArgs(**args)
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    if args.strategy == "tensor":
        scale, zero = scale.view(1), zero.view(1)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    stored = BaseCompressor.get_value_from_registry(layout).compress(
        state, QuantizationScheme(targets=["Linear"], weights=args)
    )
    codes = quantize(weight, scale, zero, args).float()
    if args.type == "int":
        codes += 0.0  # Rounding left negative zeros, which an integer cannot hold.
    values = dequantize(codes, scale.float(), zero.float(), args, dtype=torch.float32)
    return {name: tensor.contiguous() for name, tensor in stored.items()}, values


def config_of(*groups, **more):
    """From (targets, weights) pairs."""
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {
            f"group_{n}": {"targets": targets, "weights": args} for n, (targets, args) in enumerate(groups)
        },
    } | more


def compress_all(tensors, args_of):
    """Compresses the modules for which `args_of(module)` gives settings. Also returns the float equivalent."""
    stored, values = {}, dict(tensors)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 2 and (args := args_of(module)):
            parts, values[name] = compress(tensor, args)
            stored |= {f"{module}.{part}": value for part, value in parts.items()}
        else:
            stored[name] = tensor
    return stored, values


def compressed_llama(args, **sizes):
    """A checkpoint in memory, and one of the same values as floats."""
    config = tiny.llama_config(num_hidden_layers=1, **sizes)
    stored, values = compress_all(tiny.llama_tensors(config), lambda m: m.endswith("proj") and args)
    return checkpoint(stored, config, config_of((["Linear"], args))), checkpoint(values, config)


def checkpoint(tensors, config, quant=None):
    return wl.open_checkpoint(tensors, config=config | ({"quantization_config": quant} if quant else {}))


def assert_same_values(packed, plain, **options):
    """A rank's share of `packed`, kept packed and dequantized, equals its share of `plain`."""
    expected = wl.load(plain, **options, dtype="float32")
    tiny.assert_same(wl.load(packed, **options, dequantize=True, dtype="float32"), expected)
    weights = wl.load(packed, **options)
    assert weights.quant
    for module in weights.quant:
        assert torch.equal(weights.dequantize(module), expected.dequantize(module)), module
    return weights
