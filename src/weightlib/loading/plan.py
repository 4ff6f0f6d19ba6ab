"""A rank's load, worked out from headers alone."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from weightlib.errors import at_resource_limits
from weightlib.loading.base import Base, pinned_adapters
from weightlib.loading.destination import Destination
from weightlib.loading.group import LoadGroup
from weightlib.loading.new_tensors import load_new
from weightlib.loading.resident import PostProcessHook, Resident
from weightlib.loading.result import LoadStats, Weights
from weightlib.loading.write_plan import WritePlan
from weightlib.planner.explain import explain
from weightlib.planner.outputs import PackedModule, packed_modules
from weightlib.planner.rank_plan import RankPlan
from weightlib.weights.module import PostProcess

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Plan(RankPlan):
    """What `load` would do. Making one finds every problem that headers can show. It can be pickled, and run often.

    Public: `checkpoint`, `config`, `explain`, `names`, `nbytes`, `quant`, `run`, `share`.
    """

    @property
    def quant(self) -> Mapping[str, PackedModule]:
        """The format and parameters of each module that will be packed."""
        return packed_modules(self.outputs.values())

    def explain(self, name: str) -> str:
        """Which stored elements an output is made from, and how."""
        return explain(self, name)

    def run(self, *, group: "ProcessGroup | None" = None, post_process: PostProcess | None = None) -> Weights:
        """Read the tensors. The arguments are those of `load`."""
        return load_weights(
            self, LoadGroup(group, self.config.device, self.checkpoint), post_process, time.perf_counter()
        )

    def __repr__(self) -> str:
        return f"<Plan of {len(self.names)} tensors, {self.nbytes:,} bytes, from {self.checkpoint.name}>"


@at_resource_limits()
def load_weights(plan: RankPlan, group: LoadGroup, post_process: PostProcess | None, started: float) -> Weights:
    with group.transfer():
        executor = group.executor(plan)
        with group.together():
            new = load_new(plan, executor, post_process)
    resident = Resident(
        destination=Destination(new.tensors),
        outputs=new.outputs,
        shared=new.shared,
        post_process=None if post_process is None else PostProcessHook(post_process),
        repacked=new.repacked,
        options=plan.config,
        share=plan.share,
        model_config=plan.model_config,
        root=plan.root,
        base=Base(plan, hold=True) if plan.rank_files is None else None,
        adapters=pinned_adapters(plan.adapters),
        input_scales=plan.input_scales.copy(),
    )
    if plan.adapters and resident.base is not None:
        resident.adapted = WritePlan(resident, plan).adapted
    elif resident.base is not None and resident.base.headers.tensors is plan.checkpoint.tensors:
        resident.cached_plan = plan
    kept = sum({id(tensor): tensor.nbytes for tensor in new.tensors.values()}.values())
    return Weights(resident, LoadStats(executor.bytes_read, kept, time.perf_counter() - started, group.bytes_received))
