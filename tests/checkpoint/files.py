"""Writes tiny checkpoints with safetensors and torch, and compares what weightlib makes of them."""

import json
from contextlib import closing, contextmanager

import pytest
import torch
from safetensors.torch import save_file

from weightlib.errors import WeightlibError

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 48,
    "vocab_size": 66,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"


def llama_tensors(seed=0, **overrides):
    config = CONFIG | overrides
    hidden, width, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    q, kv = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    shapes = {"model.embed_tokens": (vocab, hidden)}
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.norm": (hidden,), "lm_head": (vocab, hidden)}
    generator = torch.Generator().manual_seed(seed)
    return {f"{name}.weight": torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def write_model(folder, tensors, *, shards=1, config=CONFIG, stem="model", suffix=".safetensors", save=None):
    """Name the files as transformers does. The shards hold runs of `tensors`, in order."""
    folder.mkdir(parents=True, exist_ok=True)
    save = save or (save_file if suffix == ".safetensors" else torch.save)
    names = [f"{stem}-{n + 1:05}-of-{shards:05}{suffix}" for n in range(shards)] if shards > 1 else [stem + suffix]
    weight_map = {name: names[n * shards // len(tensors)] for n, name in enumerate(tensors)}
    for filename in names:
        save({name: tensors[name] for name in tensors if weight_map[name] == filename}, folder / filename)
    if shards > 1:
        (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


@contextmanager
def edited_json(path):
    value = json.loads(path.read_text())
    yield value
    path.write_text(json.dumps(value))


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def read_all(checkpoint):
    """Each tensor's values, by the storage interface alone."""
    return {name: read_tensor(stored) for name, stored in checkpoint.items()}


def read_tensor(stored):
    if not stored.nbytes:
        return torch.empty(stored.shape, dtype=stored.dtype)
    strides = stored.strides or torch.empty(stored.shape, device="meta").stride()
    count = 1 + sum((size - 1) * stride for size, stride in zip(stored.shape, strides, strict=True))
    data = bytearray(count * stored.dtype.itemsize)
    stored.storage.prepare()
    with closing(stored.storage.open()) as handle:
        handle.read_into(stored.offset, memoryview(data))
    return torch.frombuffer(data, dtype=torch.uint8).view(stored.dtype).as_strided(stored.shape, strides)


def assert_same(actual, expected):
    assert set(actual) == set(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert _bytes(actual[name]) == _bytes(tensor), name


def _bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes()


@contextmanager
def refused(*words, error=WeightlibError):
    """The block must raise `error`, with all of `words` in its message."""
    with pytest.raises(error) as caught:
        yield caught
    for word in words:
        assert str(word) in str(caught.value)
