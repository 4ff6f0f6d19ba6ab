"""Rebuilds these samples: `python -m tests.data.quant.make MAKER`, for any of `MAKERS`.

`cut` needs WEIGHTLIB_SAMPLES. The others need the tool that they are named after.
"""

import copy
import json
import os
import sys
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.quant.samples import digest
from tests.support import tiny

HERE = Path(__file__).parent
CUT_DOWN = (
    "awq-gemm-int4",
    "bnb-nf4-dq",
    "ct-fp8-static-mixtral",
    "ct-mxfp4",
    "ct-nvfp4",
    "ct-w4a16-actorder",
    "ct-w4a16-asym",
    "fp8-block-qwen3moe-autoround",
    "gptq-int4-asym-edge",
    "gptq-int4-descact",
    "gptq-int4-qwen3moe",
)
VOCAB = 8
SMALL = tiny.llama_config(
    hidden_size=64, intermediate_size=256, num_hidden_layers=1, head_dim=32, vocab_size=VOCAB, dtype="bfloat16"
)


def write(name, tensors, config, expected, **origin):
    folder = tiny.save(HERE / name, {key: tensor.contiguous() for key, tensor in tensors.items()}, config)
    (dtype,) = {str(tensor.dtype).removeprefix("torch.") for tensor in expected.values()}
    digests = {key.removesuffix(".weight"): digest(tensor) for key, tensor in expected.items()}
    text = json.dumps({**origin, "dtype": dtype, "sha256": digests}, indent=1)
    (folder / "expected.json").write_text(text + "\n")


def linears(tensors):
    return [name.removesuffix(".weight") for name in tensors if name.endswith("proj.weight")]


def cut():
    """Keeps the first layer, untouched, and a few rows of the vocabulary."""
    root = Path(os.environ["WEIGHTLIB_SAMPLES"])
    manifest = {entry["name"]: entry for entry in json.loads((root / "manifest.json").read_text())["fixtures"]}
    for name in CUT_DOWN:
        config = json.loads((root / name / "config.json").read_text())
        tensors = {
            key: tensor[:VOCAB] if key.startswith(("lm_head", "model.embed")) else tensor
            for key, tensor in load_file(root / name / "model.safetensors").items()
            if ".layers." not in key or ".layers.0." in key
        }
        config |= {"num_hidden_layers": 1, "vocab_size": VOCAB}
        origin = {key: manifest[name][key] for key in ("producer", "how_expected")}
        write(f"{name}-small", tensors, config, load_file(root / manifest[name]["expected"]), **origin)


def gptqmodel():
    import gptqmodel as package
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, bits, group, layout in (
        ("gptq-int2", 2, 32, "gptq"),
        ("gptq-int3", 3, 32, "gptq"),
        ("gptq-v2-int3", 3, 32, "gptq_v2"),
        ("gptq-int8-rows", 8, -1, "gptq"),
    ):
        tensors, expected = tiny.llama_tensors(SMALL, torch.float16), {}
        for module in linears(tensors):
            weight = tensors.pop(f"{module}.weight")
            weight[::5] = weight[::5].abs()  # A zero point of 0 is where version 1 is fragile.
            rows, columns = weight.shape
            size = group if group > 0 else columns
            grouped = weight.float().view(rows, -1, size)
            low, high = grouped.amin(2).clamp(max=0), grouped.amax(2)
            scales = ((high - low) / (2**bits - 1)).half().float()
            zeros = (-low / scales).round()
            codes = (grouped / scales[..., None] + zeros[..., None]).round().clamp(0, 2**bits - 1)
            source = torch.nn.Linear(columns, rows, bias=False)
            source.weight.data = ((codes - zeros[..., None]) * scales[..., None]).view(rows, columns)
            packed = TorchLinear(
                bits=bits, group_size=group, sym=False, desc_act=False, in_features=columns, out_features=rows
            )
            packed.pack_original(source, scales, zeros, torch.arange(columns, dtype=torch.int32) // size)
            packed.post_init()
            expected[module] = packed.dequantize_weight().T
            if layout == "gptq":
                convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig(bits=bits, offload_to_disk=False))
            tensors |= {f"{module}.{key}": getattr(packed, key) for key in ("qweight", "qzeros", "scales", "g_idx")}
        quant = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False, "checkpoint_format": layout}
        write(
            name,
            tensors,
            SMALL | {"quantization_config": quant},
            expected,
            producer={"gptqmodel": package.__version__},
            how_expected="Rounded to the nearest value, then packed and dequantized by TorchLinear",
        )


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from transformers import AutoModelForCausalLM

    for name, recipe in (
        ("modelopt-fp8", mtq.FP8_DEFAULT_CFG),
        ("modelopt-fp8-channel", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
        ("modelopt-nvfp4", mtq.NVFP4_DEFAULT_CFG),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            base = tiny.llama_tensors(SMALL, torch.bfloat16)
            model = AutoModelForCausalLM.from_pretrained(tiny.save(Path(scratch, "base"), base, SMALL))
            mtq.quantize(model, recipe, lambda model: model(torch.arange(VOCAB)[None]))
            out = Path(scratch, "out")
            export_hf_checkpoint(model, export_dir=out)
            tensors, expected = load_file(out / "model.safetensors"), {}
            for module in linears(base):
                weight, scale = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
                if name.endswith("nvfp4"):
                    expected[module] = NVFP4QTensor(base[f"{module}.weight"].shape, torch.float32, weight).dequantize(
                        scale=scale, double_scale=tensors[f"{module}.weight_scale_2"], block_sizes={-1: 16}
                    )
                else:
                    factor = scale[:, None] if scale.ndim else scale
                    expected[module] = from_quantized_weight(weight, factor, "fp8", torch.float32)
            write(
                name,
                tensors,
                json.loads((out / "config.json").read_text()),
                expected,
                producer={"nvidia-modelopt": version("nvidia-modelopt")},
                how_expected="NVFP4QTensor.dequantize or from_quantized_weight on the exported tensors",
            )
            (HERE / name / "hf_quant_config.json").write_text((out / "hf_quant_config.json").read_text())


def bitsandbytes():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, kind, nested, width in (
        ("bnb-fp4", "fp4", False, 256),
        ("bnb-fp4-dq", "fp4", True, 256),
        ("bnb-nf4-dq-ragged", "nf4", True, 352),
    ):
        config = SMALL | {"intermediate_size": width}
        tensors, expected = tiny.llama_tensors(config, torch.bfloat16), {}
        for module in linears(tensors):
            key = f"{module}.weight"
            tensors[key], state = quantize_4bit(tensors[key], blocksize=64, compress_statistics=nested, quant_type=kind)
            tensors |= {f"{key}.{part}": value.clone() for part, value in state.as_dict(packed=True).items()}
            # The CPU kernel misreads blocks that span rows, so it is given a single row.
            shape, state.shape = state.shape, (1, state.shape.numel())
            expected[module] = dequantize_4bit(tensors[key], state).view(shape)
        quant = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": kind,
            "bnb_4bit_use_double_quant": nested,
        }
        write(
            name,
            tensors,
            config | {"quantization_config": quant},
            expected,
            producer={"bitsandbytes": version("bitsandbytes")},
            how_expected="dequantize_4bit on the result of quantize_4bit",
        )


def autoround():
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")  # Required, but plain rounding never uses it.
    for name, options in (
        ("autoround-gptq-mixed", {"scheme": "W4A16", "layer_config": {"mlp.down_proj": {"bits": 8, "group_size": 64}}}),
        ("autoround-awq", {"scheme": "W4A16", "sym": False}),
        ("autoround-int2", {"scheme": "W2A16", "sym": False}),
        ("autoround-gptqmodel", {"scheme": "W4A16", "sym": False}),
    ):
        export = "auto_round:gptqmodel" if name.endswith("gptqmodel") else "auto_round"
        with tempfile.TemporaryDirectory() as scratch:
            base = tiny.llama_tensors(SMALL, torch.bfloat16)
            model = AutoModelForCausalLM.from_pretrained(tiny.save(Path(scratch, "base"), base, SMALL))
            rounding = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, group_size=32, **options)
            rounding.quantize_and_save(f"{scratch}/out", format=export)
            (path,) = Path(scratch, "out").rglob("config.json")
            config, expected = json.loads(path.read_text()), {}
            tensors = {k: t for file in path.parent.glob("*.safetensors") for k, t in load_file(file).items()}
        packing = config["quantization_config"]["packing_format"]
        for module in linears(base):
            parts = {key: tensors[f"{module}.{key}"] for key in ("qweight", "qzeros", "scales")}
            rows, columns = base[f"{module}.weight"].shape
            group = columns // len(parts["scales"])
            if packing.endswith("awq"):
                expected[module] = dequantize_gemm(*parts.values(), 4, group).T
                continue
            kernel = qlinear_torch_zp if packing.endswith("gptq") else qlinear_torch
            linear = kernel.QuantLinear(32 * len(parts["qweight"]) // columns, group, columns, rows, bias=False)
            linear.load_state_dict(parts)
            expected[module] = linear(torch.eye(columns)).T.half()
        write(
            name,
            tensors,
            config,
            expected,
            producer={"auto-round": version("auto-round")},
            how_expected="Its torch QuantLinear on an identity matrix, or its dequantize_gemm",
        )


@contextmanager
def small_model(config=SMALL, **options):
    """A transformers model, and a folder to export it to."""
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as scratch:
        base = tiny.save(Path(scratch, "base"), tiny.llama_tensors(config, torch.bfloat16), config)
        yield AutoModelForCausalLM.from_pretrained(base, **options), Path(scratch, "out")


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("proj")}


def keep(name, out, expected, package, how):
    tensors, config = load_file(out / "model.safetensors"), json.loads((out / "config.json").read_text())
    write(name, tensors, config, expected, producer={package: version(package)}, how_expected=how)


def modelopt_mixed():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    def weight_settings(recipe):
        return next(rule["cfg"] for rule in recipe["quant_cfg"] if rule["quantizer_name"] == "*weight_quantizer")

    recipe = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    mxfp8, blocks = map(weight_settings, (mtq.MXFP8_DEFAULT_CFG, mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG))
    recipe["quant_cfg"] += [
        {"quantizer_name": "*self_attn*weight_quantizer", "cfg": mxfp8},
        {"quantizer_name": "*self_attn*input_quantizer", "cfg": mxfp8},
        {"quantizer_name": "*down_proj.weight_quantizer", "cfg": blocks},
        {"quantizer_name": "*down_proj.input_quantizer", "enable": False},
    ]
    with small_model(SMALL | {"hidden_size": 128}) as (model, out):
        shapes = {name: module.weight.shape for name, module in projections(model).items()}
        mtq.quantize(model, recipe, lambda model: model(torch.arange(VOCAB)[None]))
        export_hf_checkpoint(model, export_dir=out)
        tensors, expected = load_file(out / "model.safetensors"), {}
        for module, shape in shapes.items():
            weight, options = tensors[f"{module}.weight"], {"scale": tensors[f"{module}.weight_scale"]}
            if "self_attn" in module:
                kind = MXFP8QTensor
            elif "down_proj" in module:
                kind, options = FP8QTensor, {"scale": options["scale"][:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
            else:
                kind = NVFP4QTensor
                options |= {"double_scale": tensors[f"{module}.weight_scale_2"], "block_sizes": {-1: 16}}
            expected[module] = kind(shape, torch.float32, weight).dequantize(**options)
        keep("modelopt-mixed", out, expected, "nvidia-modelopt", "Each QTensor's dequantize on the exported tensors")


def bitsandbytes_int8():
    from bitsandbytes.functional import int8_vectorwise_dequant
    from transformers import BitsAndBytesConfig

    with small_model(quantization_config=BitsAndBytesConfig(load_in_8bit=True)) as (model, out):
        model.save_pretrained(out)
        expected = {n: int8_vectorwise_dequant(m.weight.data, m.weight.SCB) for n, m in projections(model).items()}
        keep("bnb-int8", out, expected, "bitsandbytes", "int8_vectorwise_dequant")


def quark():
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors, import_model_from_safetensors

    for name, scheme, options in (
        ("quark-fp8", "fp8", {"kv_cache_scheme": "fp8"}),
        ("quark-mxfp4-mixed", "mxfp4", {"layer_config": {"*self_attn*": "ptpc_fp8", "*down_proj": "mxfp4_fp8"}}),
        ("quark-nvfp4-mixed", "nvfp4", {"layer_config": {"*o_proj": "int8"}}),
    ):
        with small_model() as (model, out), small_model() as (empty, _):
            quantizer = ModelQuantizer(LLMTemplate.get("llama").get_config(scheme=scheme, **options))
            calibration = torch.utils.data.DataLoader([{"input_ids": torch.arange(VOCAB)}])
            export_safetensors(quantizer.freeze(quantizer.quantize_model(model, calibration)), str(out))
            imported = projections(import_model_from_safetensors(empty, str(out)))
            expected = {key: module._get_qweight(module.weight).bfloat16() for key, module in imported.items()}
            keep(name, out, expected, "amd-quark", "The weights of the export, imported again by Quark")


def torchao():
    """Its int4 tensors need mslk, or else the two functions that mslk took over from fbgemm-gpu-genai."""
    import torchao.quantization as ao
    from torchao.prototype.gptq.api import _int4_row_dequantize_zp
    from torchao.quantization.quantize_.workflows.int4.int4_tensor import int4_row_quantize_zp
    from transformers import TorchAoConfig

    for name, settings, attention in (
        ("torchao-fp8", ao.Float8WeightOnlyConfig(), ao.Float8WeightOnlyConfig(granularity=ao.PerTensor())),
        (
            "torchao-int8",
            ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), mapping_type=ao.MappingType.ASYMMETRIC),
            ao.Int8DynamicActivationInt8WeightConfig(),
        ),
        ("torchao-int4", ao.Int4WeightOnlyConfig(group_size=32), ao.Int4WeightOnlyConfig(group_size=32)),
    ):
        recipe = ao.FqnToConfig({"re:.*self_attn.*proj": attention, "re:.*mlp.*proj": settings})
        with small_model(quantization_config=TorchAoConfig(recipe)) as (model, out), small_model() as (base, _):
            model.save_pretrained(out)
            expected = {}
            for key, module in projections(model).items():
                weight = module.weight
                if isinstance(weight, ao.Int4Tensor):
                    codes = int4_row_quantize_zp(base.get_submodule(key).weight.data, 32)[0]
                    values = _int4_row_dequantize_zp(codes, weight.scale.float(), weight.zero_point.float(), 32)
                else:
                    is_intx = isinstance(weight, ao.IntxUnpackedToInt8Tensor)
                    values = weight.dequantize() if is_intx else weight.dequantize(torch.float32)
                expected[key] = values.bfloat16()
            keep(name, out, expected, "torchao", "Each tensor's dequantize, or _int4_row_dequantize_zp on its codes")


def w4a8():
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    for name, preset in (("ct-w4a8", "W4A8"), ("ct-w4afp8", "W4AFP8")):
        scheme = preset_name_to_scheme(preset, ["Linear"])
        scheme.weights.group_size = 32
        with small_model() as (model, out):
            apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
            expected = {}
            for key, module in projections(model).items():
                groups = module.weight.data.unflatten(1, (-1, 32))
                module.weight_scale.data, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
                expected[key] = fake_quantize(module.weight.data, module.weight_scale.data, zero, scheme.weights)
            compressor = ModelCompressor.from_pretrained_model(model)
            compressor.compress_model(model)
            model.save_pretrained(out)
            compressor.update_config(out)
            keep(name, out, expected, "compressed-tensors", "fake_quantize, before ModelCompressor stored the model")


MAKERS = (cut, gptqmodel, modelopt, modelopt_mixed, bitsandbytes, bitsandbytes_int8, autoround, quark, torchao, w4a8)

if __name__ == "__main__":
    {maker.__name__: maker for maker in MAKERS}[sys.argv[1]]()
