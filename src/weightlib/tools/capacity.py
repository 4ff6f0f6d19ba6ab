"""What each rank of a mesh will hold, from headers alone."""

import math
from dataclasses import dataclass

from weightlib.checkpoint import Presharded, Source
from weightlib.lora.option import open_adapters
from weightlib.options import NO_FAMILY, LoadConfig, mesh_of
from weightlib.planner.model import bind_model
from weightlib.planner.resolving import plan_of, resolve
from weightlib.splits import Dim, Even, Experts, Heads, Vocab
from weightlib.tools.any_folder import read_in_place
from weightlib.tools.tensorfile import parse_size

_EQUAL_SHARES = (Dim, Even, Experts, Heads, Vocab)


@dataclass(frozen=True)
class RankSize:
    #: The rank options, for each kind of parallelism in use.
    ranks: dict[str, int]
    tensors: int
    nbytes: int


@dataclass(frozen=True)
class Capacity:
    source: str
    ranks: tuple[RankSize, ...]
    largest: int
    device_memory: int | None
    #: Whether the largest rank's weights fit in `device_memory`.
    fits: bool | None
    #: The values of `tp_size` that work, with the other options as they are.
    tp_sizes: tuple[int, ...]


def capacity(source: Source, config: LoadConfig, device_memory: int | str | None = None) -> Capacity:
    """Plan every rank of one replica. A rank option that is set picks only the ranks that have it."""
    limit = None if device_memory is None else parse_size(device_memory)
    resolved = resolve(source, config)
    planner = None
    if not isinstance(resolved, Presharded):
        read_in_place(source, resolved)
        planner = None if config.family == NO_FAMILY else bind_model(resolved, config, open_adapters(config.lora))
    first = planner.plan() if planner else plan_of(resolved, config)
    # The built-in strategies give all TP ranks the same size, so one plan stands for them all.
    equal = planner is None or all(type(dim) in _EQUAL_SHARES for dim in planner.dimensions.alignment)
    sizes: dict[object, tuple[int, int]] = {}
    rows = []
    for ranks in _ranks(config):
        key = (ranks.get("pp_rank"), ranks.get("ep_rank")) if equal else tuple(ranks.values())
        if key not in sizes:
            own = plan_of(resolved, config.replace(**ranks, device="meta")) if sizes else first
            sizes[key] = len(own.names), own.nbytes
        rows.append(RankSize(ranks, *sizes[key]))
    largest = max(row.nbytes for row in rows)
    tp_sizes = planner.tp_sizes() if planner and planner.family else [config.tp_size]
    fits = None if limit is None else largest <= limit
    return Capacity(first.checkpoint.name, tuple(rows), largest, limit, fits, tuple(tp_sizes))


def _ranks(config: LoadConfig) -> list[dict[str, int]]:
    """Within a stage, the experts are placed on the same devices that the TP ranks are on."""
    given = {name: getattr(config, name) for name in config.model_fields_set if name.endswith("_rank")}
    found: dict[tuple[int, ...], dict[str, int]] = {}
    per_expert = mesh_of(config).parts["moe_tp"].size if config.ep_size > 1 else 1
    for stage in range(config.pp_size):
        for device in range(math.lcm(config.tp_size * config.hidden_tp_size, config.ep_size * per_expert)):
            hidden, tp = divmod(device % (config.tp_size * config.hidden_tp_size), config.tp_size)
            numbers = {"pp": stage, "tp": tp, "hidden_tp": hidden, "ep": device // per_expert % config.ep_size}
            ranks = {
                f"{kind}_rank": given.get(f"{kind}_rank", number)
                for kind, number in numbers.items()
                if kind == "tp" or getattr(config, f"{kind}_size") > 1
            }
            found[tuple(ranks.values())] = ranks
    return list(found.values())
