"""GGUF files from the gguf package's writer, with the changes that llama.cpp's converter makes to a model."""

import re

import gguf
import numpy as np
import torch

from weightlib.gguf.gguf_blocks import block_of

Type = gguf.GGMLQuantizationType


def random_blocks(kind, rows, columns, seed=0):
    """For the types that the package decodes and cannot encode: random blocks whose values are finite."""
    elements, nbytes = block_of(kind.name)
    count = rows * columns // elements
    blocks = np.random.default_rng(seed).integers(0, 256, (4 * count, nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        is_usable = (np.abs(gguf.dequantize(blocks, kind)) < 1e4).all(axis=1)
    return np.resize(blocks[is_usable], (count, nbytes)).reshape(rows, -1)


def write(path, architecture, tensors, metadata=(), types=lambda name: Type.F32, **options):
    """`types` is asked about each matrix. Returns the path."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(metadata).items():
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
    for name, tensor in tensors.items():
        kind = types(name) if tensor.ndim > 1 and "gate_inp" not in name else Type.F32
        try:
            data = gguf.quantize(tensor.numpy(), kind)
        except NotImplementedError:
            data = random_blocks(kind, *tensor.shape)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def converted(model, architecture):
    """The tensors and metadata of a transformers model."""
    config, tensors = model.config, {}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if architecture == "llama" and re.search("[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).reshape(tensor.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        parts = {name: tensor}
        if name.endswith("experts.gate_up_proj"):
            parts = dict(
                zip((name.replace("gate_up", part) for part in ("gate", "up")), tensor.chunk(2, 1), strict=True)
            )
        for part, values in parts.items():
            stored = names.get_name(part, (".weight", ".bias"))
            tensors[stored + ".weight" * (".experts." in name)] = values.contiguous()
    metadata = {
        "block_count": config.num_hidden_layers,
        "context_length": 131072,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": width,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": 500000.0,
        "vocab_size": config.vocab_size,
    }
    if architecture == "llama":
        metadata["rope.dimension_count"] = width
    if architecture == "qwen3moe":
        metadata |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        metadata["expert_feed_forward_length"] = config.moe_intermediate_size
    tokens = {"tokenizer.ggml.tokens": [f"t{n}" for n in range(600)], "tokenizer.ggml.scores": [0.5] * 600}
    return tensors, {f"{architecture}.{key}": value for key, value in metadata.items()} | tokens


def tiny_model(model_type, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 70, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | heads | changes)).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator)
    return model
