"""weightlib's own laws, for a plugin's tests. It needs no test framework: a broken law is an `AssertionError`."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch

from weightlib.checkpoint import Checkpoint, Source
from weightlib.errors import ConfigError
from weightlib.lazy.tensor import Lazy
from weightlib.loading.declared_weights import declared_options, declared_planner
from weightlib.loading.group import LoadGroup, lone_executor
from weightlib.loading.plan import load_weights
from weightlib.lora.option import open_adapters
from weightlib.options import LoadConfig, mesh_of, resolve_options
from weightlib.planner.arranging import arranged
from weightlib.planner.binding import Bound, BoundModule
from weightlib.planner.model import bind_model
from weightlib.planner.planner import Planner
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.resolving import resolve_whole
from weightlib.splits import Dim, Experts, Mesh
from weightlib.splits.fused import Stretch, in_fused_order
from weightlib.weights.contents import Packed
from weightlib.weights.module import WeightModule
from weightlib.weights.names import module_of

__all__ = ["check_laws"]

#: BLAS sums a merge's products in an order that depends on the tile's shape.
_MERGE_TOLERANCE = 1e-5


def check_laws(
    source: Source,
    config: LoadConfig | None = None,
    *,
    weight: WeightModule | None = None,
    layer_id: int | None = None,
    **options: Any,
) -> int:
    """Load every rank's share of a small model, or of one `weight` in it, and assert that:

    - together the ranks hold all of each dimension, and any two hold the same part of it or parts that do not meet;
    - each element of each output is written exactly once;
    - each share, dequantized and with any `lora` merged, is that part of the whole.

    The options are those of `load`, with a `tp_size` of 2 unless they have a mesh. Weights with callables or hooks
    may do anything to a share, so are passed over. Returns how many shares were compared.
    """
    given = declared_options(resolve_options(config, options), "cpu").replace(dtype="float32", bias_on_rank0=False)
    if config is None and not any(key.endswith("_size") for key in options):
        given = given.replace(tp_size=2)
    checkpoint = resolve_whole(source, given)
    planners = [_planner(checkpoint, rank, weight, layer_id) for rank in _ranks(given)]
    _check_coverage(planners)
    compared = 0
    for planner in planners:
        plan = planner.plan()
        _check_written_once(plan)
        compared += _check_shares(planner, plan)
        if not planner.options.quantize and any(output.packed for output in plan.outputs.values()):
            # Decoding while loading goes by tiles, and decoding afterwards does not.
            unpacking = _planner(checkpoint, planner.options.replace(dequantize=True), weight, layer_id)
            _check_shares(unpacking, unpacking.plan())
    if not compared:
        raise ConfigError("there is nothing to check: every weight has callables or hooks. Declare one with `split`")
    return compared


def _ranks(options: LoadConfig) -> Iterator[LoadConfig]:
    """FFN and MoE ranks follow the TP rank, unless their groups are larger."""
    parts = mesh_of(options).parts
    sizes = {kind: getattr(options, f"{kind}_size") for kind in ("pp", "tp", "hidden_tp", "ep")}
    sizes |= {kind: parts[kind].size for kind in ("ffn_tp", "moe_tp") if options.tp_size % parts[kind].size}
    for ranks in product(*map(range, sizes.values())):
        own = {f"{kind}_rank": rank for kind, rank in zip(sizes, ranks, strict=True)}
        yield options.replace(**{"ffn_tp_rank": None, "moe_tp_rank": None} | own)


def _planner(checkpoint: Checkpoint, options: LoadConfig, weight: WeightModule | None, layer: int | None) -> Planner:
    adapters = open_adapters(options.lora)
    if weight is None:
        planner = bind_model(checkpoint, options, adapters)
    else:
        planner = declared_planner(weight, checkpoint, layer, options, adapters)
    planner.check_splits()
    return planner


def _check_coverage(planners: Sequence[Planner]) -> None:
    for dim in planners[0].dimensions.alignment:
        shares = {tuple(index for index in planner.mesh().share(dim) if index is not None) for planner in planners}
        held = Counter(index for share in shares for index in share)
        if missing := [index for index in range(dim.extent) if index not in held]:
            raise AssertionError(f"no rank holds the elements {_some(missing)} of {dim}")
        if (repeated := [index for index, count in held.items() if count > 1]) and not _may_overlap(dim):
            raise AssertionError(f"the elements {_some(repeated)} of {dim} are in several different shares, or twice")


def _may_overlap(dim: Dim) -> bool:
    """A placement may repeat experts, and a stretch is sharded as its whole axis is."""
    return isinstance(dim, Experts | Stretch)


def _check_written_once(plan: RankPlan) -> None:
    for name, output in plan.outputs.items():
        value = output.value
        writes = torch.zeros(value.shape, dtype=torch.int16, device="cpu")
        for _, runs, axes, corner in value.patches:
            writes[tuple(slice(at, at + runs[axis].size) for at, axis in zip(corner, axes, strict=True))] += 1
        if not (writes == 1).all():
            raise AssertionError(f"elements of {name} are written from {writes.min()} to {writes.max()} times")


def _check_shares(planner: Planner, plan: RankPlan) -> int:
    options = planner.options
    loaded = load_weights(plan, LoadGroup(None, options.device), None, time.perf_counter())
    kept = [bound for bound in planner.kept if isinstance(bound, Bound) and bound.name not in planner.hooks]
    weights = [one for bound in kept for one in arranged(bound, options.layout)]
    for bound in weights:
        mesh = planner.mesh(bound.text_layer)
        parts = [_share_of_whole(experts, mesh, options) for experts in bound.parts]
        expected = torch.cat(parts, bound.first.row_axis)
        found = loaded[bound.name].float() if bound.name.endswith(".bias") else loaded.dequantize(module_of(bound.name))
        tolerance = _MERGE_TOLERANCE if options.lora is not None else 0
        place = ", ".join(f"{kind} rank {part.rank}" for kind, part in mesh.parts.items() if part.size > 1)
        torch.testing.assert_close(
            torch.atleast_1d(found),
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=f"the share of {bound.name} ({place or 'unsharded'}) is not that part of the whole: {{}}".format,
        )
    return len(weights)


def _share_of_whole(experts: Sequence[BoundModule], mesh: Mesh, options: LoadConfig) -> torch.Tensor:
    """Computes all of a module, and only then takes the share, with torch's own indexing."""
    wholes = [_whole(module, options) for module in experts]
    whole = torch.cat(torch.atleast_1d(wholes))
    for number, axis in enumerate(experts[0].axes):
        size = whole.shape[number]
        indices = [size if index is None else index for index in in_fused_order(axis, mesh)]
        zeros = whole.new_zeros((*whole.shape[:number], 1, *whole.shape[number + 1 :]))
        whole = torch.cat([whole, zeros], number).index_select(number, torch.tensor(indices, dtype=torch.int64))
    return whole


def _whole(module: BoundModule, options: LoadConfig) -> torch.Tensor:
    content = module.content
    values: Lazy = (content.dequantized(torch.float32) if isinstance(content, Packed) else content).values
    return lone_executor(options).tensors([values], options.device)[0].float()


def _some(indices: Sequence[int]) -> str:
    more = f" and {len(indices) - 5:,} more" if len(indices) > 5 else ""
    return ", ".join(map(str, indices[:5])) + more
