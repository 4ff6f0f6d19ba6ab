"""Checkpoints for the tests of the engines' plugins."""

import json
import shutil
from functools import cache

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import weightlib as wl
from tests.support.models import MODELS, build, tiny_config
from tests.support.tiny import save


def tiny_folders(tmp_path_factory, needed, more):
    """A function that gives the folder of a tiny model in bfloat16.

    By name, `needed` has what an engine needs changed in a config, and `more` has models that `MODELS` lacks.
    """

    @cache
    def folder(name, seed=0, **changes):
        if name in MODELS:
            config = tiny_config(name, **needed.get(name, {}) | changes)
        else:
            config = tiny_config("bloom", model_type=name, **more[name] | changes)
        path = tmp_path_factory.mktemp(name)
        build(config, seed).to(torch.bfloat16).save_pretrained(path)
        return path

    return folder


def saved_as_loaded(folder, source, **options):
    """What `wl.load` gives, as a checkpoint for the stock loader."""
    config = json.loads((source / "config.json").read_text())
    config.pop("quantization_config", None)
    return save(folder, {name: t.clone() for name, t in wl.load(source, **options).items()}, config)


def edited(folder, source, edit):
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def without(folder, source, name):
    return edited(folder, source, lambda tensors: tensors.pop(name))


def shuffled(folder, source):
    """Other values in the same tensors. Scales stay positive."""

    def shuffle(tensors):
        tensors.update({n: -t for n, t in tensors.items() if t.is_floating_point() and n.endswith("norm.weight")})
        tensors.update({n: t.roll(1, 0) for n, t in tensors.items() if n.endswith(("proj.weight", "qweight"))})

    return edited(folder, source, shuffle)


def reference(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def adapted(folder, source, seed=0):
    """Saves a random adapter for every linear in `folder`, and returns PEFT's model with it."""
    torch.manual_seed(seed)
    model = get_peft_model(reference(source), LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(folder)
    return model.eval()
