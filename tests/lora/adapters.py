"""Adapters made by PEFT or by hand, and what their unmerged factors add up to."""

import copy
import json
import warnings

import torch
from safetensors.torch import save_file

import weightlib as wl

Q = "model.layers.0.self_attn.q_proj"


def train(model, folder, seed=1, strength=0.1, save=None, **config):
    """Save a PEFT adapter with every trained tensor moved at random. Returns the adapted model, unmerged."""
    from peft import LoraConfig, get_peft_model

    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        config = config.get("config") or LoraConfig(**{"r": 3, "lora_alpha": 5} | config)
        adapted = get_peft_model(copy.deepcopy(model), config).eval()
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += strength * torch.randn(parameter.shape, generator=generator)
        # "auto" would look the base model up on the Hub.
        adapted.save_pretrained(folder, **{"save_embedding_layers": False} | (save or {}))
    return adapted


def pair(module, shape, rank=2, seed=0):
    """Random factors for a module whose weight has `shape`."""
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{module}.lora_A.weight": torch.randn(rank, shape[1], generator=generator),
        f"{module}.lora_B.weight": torch.randn(shape[0], rank, generator=generator),
    }


def product(tensors, module):
    return tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]


def in_memory(tensors, weight=1.0, **config):
    """An adapter whose scale is 2, unless `config` changes it."""
    return wl.Adapter(tensors, weight, config={"r": 2, "lora_alpha": 4} | config)


def save(folder, tensors, **config):
    folder.mkdir(parents=True)
    save_file({f"base_model.model.{k}": t for k, t in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4} | config))
    return folder


def with_factors(weights, share, module):
    """A module's [out, in] share, as a server that holds `share` apart sees it."""
    if (name := f"{module}.weight") in share.replaced:
        matrix = share.replaced[name].float().clone()
    else:
        matrix = weights.dequantize(module)
    for factors in share.get(module, {}).values():
        matrix[..., factors.rows, :] += factors.scale * factors.b.float() @ factors.a.float()
    return matrix


def unmerged_matrix(source, adapter):
    """The `matrix` argument of a forward pass that adds the adapter's unmerged factors."""
    shares = {}

    def matrix(weights, module):
        if id(weights) not in shares:
            shares[id(weights)] = weights, wl.load_lora(source, {"a": adapter}, weights.config)["a"]
        return with_factors(*shares[id(weights)], module)

    return matrix


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(found), dict(expected), atol=tolerance, rtol=tolerance)


def assert_factors_add_up(source, adapter, **options):
    """Base plus unmerged factors is the merge, for every matrix of this rank."""
    options = {"dtype": "float32"} | options
    base, merged = wl.load(source, **options), wl.load(source, lora=adapter, **options | {"dequantize": True})
    share = wl.load_lora(source, {"a": adapter}, **options)["a"]
    modules = {name.removesuffix(".weight") for name in merged if not name.endswith("bias")}
    assert modules >= set(share)
    for module in modules:
        torch.testing.assert_close(with_factors(base, share, module), merged.dequantize(module), atol=1e-5, rtol=1e-5)
    return share
