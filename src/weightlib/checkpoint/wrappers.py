"""Drops the parts that training wrappers add to tensor names."""

import dataclasses
import re
from collections.abc import Callable

from weightlib.checkpoint.checkpoint import Checkpoint
from weightlib.errors import CheckpointError

# torch.compile, FSDP and activation checkpointing wrap any submodule. DDP's `module` is also an ordinary
# attribute name, so it only counts in front.
_INNER = "_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|_original_module"
_WRAPPERS = re.compile(rf"^(?:(?:module|{_INNER})\.)+|(?<=\.)(?:{_INNER})\.")
PEFT_PREFIX = "base_model.model."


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


def without_prefix(
    checkpoint: Checkpoint, inner: str, is_ignored: Callable[[str], object], is_head: Callable[[str], object]
) -> Checkpoint:
    """Drop the attribute that a trainer's own module keeps the model in, as in `net.model.layers.0`.

    That is whatever precedes `inner`, provided that every name begins with it that is neither ignored nor a head
    of the trainer's own.
    """
    wanted = [name for name in checkpoint if not is_ignored(name)]
    outer = next((name[: name.index(f".{inner}") + 1] for name in wanted if f".{inner}" in name), "")
    if not outer or not all(name.startswith(outer) or is_head(name) for name in wanted):
        return checkpoint
    # A pattern may match a name with its prefix or without, and later only the second is known.
    wanted += [name for name in checkpoint if name.startswith(outer) and is_ignored(name.removeprefix(outer))]
    renamed = _renamed(checkpoint, {name: name.removeprefix(outer) for name in wanted}, outer)
    return without_wrappers(dataclasses.replace(renamed, dropped_prefix=outer))


def peft_state_refusal(source: str) -> CheckpointError:
    return CheckpointError(
        f"{source} is the state of a PeftModel: its names have the prefix {PEFT_PREFIX!r}, and its base_layer "
        "weights lack the adapter. Pass the state_dict() of merge_and_unload(), or the adapter alone as lora="
    )


def _renamed(checkpoint: Checkpoint, names: dict[str, str], outer: str = "") -> Checkpoint:
    tensors = {new: checkpoint.tensors[old].renamed(new) for old, new in names.items()}
    absent = {clean_name(name.removeprefix(outer)): problem for name, problem in checkpoint.absent.items()}
    return dataclasses.replace(checkpoint, tensors=tensors, absent=absent)
