"""Drops the parts that training wrappers add to tensor names."""

import dataclasses
import re

from weightlib.checkpoint.checkpoint import Checkpoint
from weightlib.errors import CheckpointError

# torch.compile, FSDP and activation checkpointing wrap any submodule. DDP's `module` is also an ordinary
# attribute name, so it only counts in front.
_INNER = "_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|_original_module"
_WRAPPERS = re.compile(rf"^(?:(?:module|{_INNER})\.)+|(?<=\.)(?:{_INNER})\.")


def clean_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def without_wrappers(checkpoint: Checkpoint) -> Checkpoint:
    joined = "\n".join(checkpoint.tensors)
    if "module." not in joined and "_orig_mod." not in joined:
        return checkpoint
    owners: dict[str, str] = {}
    for name in checkpoint.tensors:
        clean = clean_name(name)
        if owners.setdefault(clean, name) != name:
            raise CheckpointError(
                f"{checkpoint.name} holds both {owners[clean]!r} and {name!r}, which are one name without "
                "their wrappers. Save only one of them"
            )
    return _renamed(checkpoint, {name: clean for clean, name in owners.items()})


def without_prefix(checkpoint: Checkpoint, inner: str) -> Checkpoint:
    """Drop the attribute that a trainer's own module keeps the model in, as in `net.model.layers.0`.

    That is whatever precedes `inner`, provided that every name begins with it.
    """
    outer = next((name[: name.index(f".{inner}") + 1] for name in checkpoint if f".{inner}" in name), "")
    if not outer or not all(name.startswith(outer) for name in checkpoint):
        return checkpoint
    return without_wrappers(_renamed(checkpoint, {name: name.removeprefix(outer) for name in checkpoint}))


def _renamed(checkpoint: Checkpoint, names: dict[str, str]) -> Checkpoint:
    tensors = {names[old]: tensor.renamed(names[old]) for old, tensor in checkpoint.tensors.items()}
    return dataclasses.replace(checkpoint, tensors=tensors)
