"""Drops the parts that training wrappers add to tensor names."""

import re
from collections.abc import Iterable

from weightlib.errors import CheckpointError

# torch.compile, FSDP and activation checkpointing wrap any submodule. DDP's `module` is also an ordinary
# attribute name, so it only counts in front.
_INNER = "_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|_original_module"
_WRAPPERS = re.compile(rf"^(?:(?:module|{_INNER})\.)+|(?<=\.)(?:{_INNER})\.")


def clean_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def wrapped_names(names: Iterable[str], source: str) -> dict[str, str]:
    """Each name's clean form, or nothing at all in the usual case that every name is clean already."""
    names = list(names)
    joined = "\n".join(names)
    if "module." not in joined and "_orig_mod." not in joined:
        return {}
    owners: dict[str, str] = {}
    for name in names:
        clean = clean_name(name)
        if owners.setdefault(clean, name) != name:
            raise CheckpointError(
                f"{source} holds both {owners[clean]!r} and {name!r}, which are one name without their "
                "wrappers. Save only one of them"
            )
    return {name: clean for clean, name in owners.items()}
