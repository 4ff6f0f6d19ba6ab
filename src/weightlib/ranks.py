"""Options for this process's place in a job, from a device mesh or from a launcher's environment.

Importing this does not import torch.
"""

import math
import os
from typing import TYPE_CHECKING, Any

from weightlib.errors import ConfigError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from weightlib.options import LoadConfig

#: The kind of parallelism that a mesh dimension's name stands for. Context-parallel ranks hold the same weights.
_MESH_NAMES = {
    **{kind: kind for kind in ("tp", "pp", "ep", "dp", "ffn_tp", "moe_tp", "hidden_tp")},
    "tensor_parallel": "tp",
    "pipeline_parallel": "pp",
    "expert_parallel": "ep",
    **dict.fromkeys(("data_parallel", "dp_replicate", "dp_shard", "cp"), "dp"),
}
#: How a launcher's ranks are laid out, the fastest-changing first. As in vLLM, TP ranks are neighbours.
_LAUNCH_ORDER = ("tp", "hidden_tp", "pp", "dp")


def options_from_mesh(device_mesh: "DeviceMesh") -> dict[str, Any]:
    """Sizes and ranks from the mesh's named dimensions, and this process's device."""
    import torch

    names = getattr(device_mesh, "mesh_dim_names", None)
    if not names:
        raise ConfigError(
            "expected a DeviceMesh with named dimensions, such as "
            "init_device_mesh('cuda', (2, 4), mesh_dim_names=('dp', 'tp'))"
        )
    if unknown := [name for name in names if name not in _MESH_NAMES]:
        raise ConfigError(
            f"the mesh dimensions {unknown} are of no known kind: name them one of {', '.join(_MESH_NAMES)}, "
            "or pass a slice of the mesh without them"
        )
    coordinate = device_mesh.get_coordinate()
    if coordinate is None:
        raise ConfigError("this process is not in the device mesh: load only on the mesh's ranks")
    options: dict[str, Any] = {"device": torch.device(device_mesh.device_type)}
    if device_mesh.device_type != "cpu":
        # Making a mesh selects the local rank's device, unless the program has selected one.
        options["device"] = torch.device(device_mesh.device_type, torch.accelerator.current_device_index())
    for name, size, rank in zip(names, device_mesh.shape, coordinate, strict=True):
        kind = _MESH_NAMES[name]
        options[f"{kind}_rank"] = options.get(f"{kind}_rank", 0) * size + rank
        options[f"{kind}_size"] = options.get(f"{kind}_size", 1) * size
    return options


def options_from_env(options: dict[str, Any], given: "LoadConfig") -> dict[str, Any]:
    """`options`, completed from torchrun's RANK, WORLD_SIZE and LOCAL_RANK. `given` has their sizes, validated.

    Ranks that the given sizes leave over go to `tp_size`, or to `dp_size` if `tp_size` is given. Experts are placed
    across the TP and DP ranks of a pipeline stage.
    """
    import torch

    rank, world = _variable("RANK"), _variable("WORLD_SIZE")
    if rank >= world:
        raise ConfigError(f"RANK={rank} is outside WORLD_SIZE={world}: check how the job was launched")
    sizes = {kind: getattr(given, f"{kind}_size") for kind in _LAUNCH_ORDER}
    spare = next((kind for kind in ("tp", "dp") if f"{kind}_size" not in options), None)
    if spare is not None:
        sizes[spare] = max(world // math.prod(sizes.values()), 1)
    if math.prod(sizes.values()) != world:
        stated = ", ".join(f"{kind}_size={size}" for kind, size in sizes.items() if size > 1 or kind == "tp")
        raise ConfigError(f"{stated} does not make up WORLD_SIZE={world}: the sizes must multiply to it")

    found: dict[str, Any] = {}
    for kind, size in sizes.items():
        rank, found[f"{kind}_rank"] = divmod(rank, size)
        found[f"{kind}_size"] = size
    in_stage = found["dp_rank"] * sizes["tp"] + found["tp_rank"]
    if given.ffn_tp_size:
        found["ffn_tp_rank"] = _place(in_stage, sizes, "ffn_tp_size", given.ffn_tp_size)
    if given.ep_size > 1 or given.moe_tp_size:
        moe_tp_size = given.moe_tp_size or 1
        place = _place(in_stage, sizes, "ep_size x moe_tp_size", given.ep_size * moe_tp_size)
        found["ep_rank"], found["moe_tp_rank"] = divmod(place, moe_tp_size)
    if "device" not in options and torch.cuda.is_available():
        # Some launchers show each process only its own GPU.
        found["device"] = torch.device("cuda", _variable("LOCAL_RANK") if torch.cuda.device_count() > 1 else 0)
    return found | options


def process_rank(rank: int | None = None) -> int:
    """`rank`, or else torchrun's RANK, or else 0."""
    return _number("rank", rank, "RANK", 0)


def process_place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    rank, world_size = process_rank(rank), _number("world_size", world_size, "WORLD_SIZE", 1)
    if rank >= world_size:
        raise ConfigError(f"rank={rank} is outside world_size={world_size}: give both, with ranks from 0")
    return rank, world_size


def _number(name: str, given: int | None, variable: str, least: int) -> int:
    text = str(given) if given is not None else os.environ.get(variable, "").strip() or str(least)
    if not text.isdecimal() or int(text) < least:
        raise ConfigError(f"{name if given is not None else variable} is {text!r}: give a whole number from {least}")
    return int(text)


def _place(in_stage: int, sizes: dict[str, int], what: str, size: int) -> int:
    ranks = sizes["tp"] * sizes["dp"]
    if ranks % size:
        raise ConfigError(f"{what} is {size}, but must divide the {ranks} TP and DP ranks of a pipeline stage")
    return in_stage % size


def _variable(name: str) -> int:
    value = os.environ.get(name)
    if value is None or not value.isdecimal():
        state = "is not set" if value is None else f"is {value!r}, not a number"
        raise ConfigError(f"the environment variable {name} {state}: launch with torchrun, or give the ranks yourself")
    return int(value)
