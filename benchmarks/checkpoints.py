"""The checkpoints that are measured. Each is made on first use and then kept."""

import json
import math
import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
}
MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "vocab_size": 4096,
}
LLAMA_8B = LLAMA | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA_70B = LLAMA_8B | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}
QWEN3_30B = MOE | {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "vocab_size": 129280,
    "tie_word_embeddings": False,
}
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_ITEMSIZE = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
_SPECS = {
    "llama": {"like": LLAMA, "shards": 4},
    "moe": {"like": MOE, "shards": 4},
    "llama-large": {"like": LLAMA | {"num_hidden_layers": 70}, "shards": 16, "sparse": True},
    "llama-70b": {"like": LLAMA_70B, "shards": 30, "sparse": True},
    "qwen3-30b-a3b": {"like": QWEN3_30B, "shards": 16, "sparse": True},
    "deepseek": {"like": DEEPSEEK, "shards": 163, "sparse": True},
    "deepseek-half": {"like": DEEPSEEK | {"num_hidden_layers": 32}, "shards": 82, "sparse": True},
}
#: For a GPU, and for a rehearsal.
FILLED = {"llama-8b": LLAMA_8B, "llama-tiny": LLAMA | {"num_hidden_layers": 1, "hidden_size": 512, "vocab_size": 1024}}
_NOISE_BYTES = (16 << 20) + 2


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "weightlib", "benchmarks")


def prepare(name: str, folder: Path) -> Path:
    path = folder / name
    if (path / "config.json").exists():
        return path
    from weightlib.tools import synth  # Not at the top: the peers' processes import this module.

    draft = folder / f"{name}.draft"
    shutil.rmtree(draft, ignore_errors=True)
    synth(draft, dtype="bfloat16", **_SPECS[name])
    if name.startswith("deepseek"):
        _to_block_fp8(draft)
    elif not _SPECS[name].get("sparse"):
        _as_published(draft)
    os.sync()  # Dirty pages cannot be evicted.
    return draft.rename(path)


def prepare_filled(name: str, folder: Path) -> Path:
    """Repeats one block of random values, so that it is made as fast as the disk takes it."""
    path = folder / name
    if path.exists():
        return path
    import torch

    from weightlib.tools import synth

    draft = folder / f"{name}.draft"
    shutil.rmtree(draft, ignore_errors=True)
    synth(draft, like=FILLED[name], dtype="bfloat16", shards=4, sparse=True)
    values = torch.randn(_NOISE_BYTES // 2, generator=torch.Generator().manual_seed(0)) / 50
    noise = memoryview(values.bfloat16().view(torch.uint8).numpy())

    def fill(file: str) -> None:
        header = read_header(file)[1]
        with open(file, "wb") as stream:
            _write_header(stream, header)
            size = max(entry["data_offsets"][1] for entry in header.values())
            for done in range(0, size, len(noise)):
                stream.write(noise[: size - done])
            stream.flush()
            os.fsync(stream.fileno())  # Dirty pages cannot be evicted.

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, weight_files(draft)))
    return draft.rename(path)


def weight_files(path: Path) -> list[str]:
    return sorted(str(file) for file in path.glob("*.safetensors"))


def evict(files: list[str]) -> None:
    for file in files:
        with open(file, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_header(file: str) -> tuple[int, dict]:
    """Where a safetensors file's data starts, and its tensors."""
    with open(file, "rb") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        tensors = json.loads(stream.read(length))
    tensors.pop("__metadata__", None)
    return 8 + length, tensors


def _write_header(stream: BinaryIO, header: dict) -> None:
    """Padded as safetensors pads it."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(struct.pack("<Q", len(text)) + text)


def _as_published(path: Path) -> None:
    """`synth` starts the data on a page, which favours O_DIRECT. safetensors, which writes real models, does not."""
    from safetensors.torch import load_file, save_file

    for file in weight_files(path):
        save_file(load_file(file), f"{file}.new", {"format": "pt"})
        os.replace(f"{file}.new", file)


def _to_block_fp8(path: Path) -> None:
    """Rewrite sparse files as DeepSeek-V3 is published, which doubles the number of tensors."""
    weight_map = {}
    for file in weight_files(path):
        specs = {}
        for name, entry in read_header(file)[1].items():
            shape, quantized = entry["shape"], "_proj" in name
            specs[name] = ("F8_E4M3" if quantized else entry["dtype"], shape)
            if quantized:
                specs[f"{name}_scale_inv"] = ("F32", [math.ceil(size / 128) for size in shape])
        header, end = {}, 0
        for name, (dtype, shape) in specs.items():
            start, end = end, end + math.prod(shape) * _ITEMSIZE[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            weight_map[name] = os.path.basename(file)
        with open(file, "wb") as stream:
            _write_header(stream, header)
            stream.truncate(stream.tell() + end)
    config = json.loads((path / "config.json").read_text()) | {"quantization_config": _BLOCK_FP8}
    (path / "config.json").write_text(json.dumps(config))
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
