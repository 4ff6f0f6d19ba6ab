"""The plan for an engine that places the tensors itself."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from weightlib.checkpoint import Presharded, Source
from weightlib.options import LoadConfig, shards_anything, value_changing_options
from weightlib.planner.outputs import Output
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.resolving import plan_as_stored, plan_of, resolve, stored_outputs
from weightlib.runtime.executor import Executor
from weightlib.weights.names import any_of, module_of


def plan_for_engine(source: Source, options: LoadConfig) -> RankPlan:
    """An engine may know architectures, formats and extra layers that weightlib does not.

    So a family is consulted only when an option needs it, and what the family leaves out is passed on.
    """
    resolved = resolve(source, options)
    if not (isinstance(resolved, Presharded) or changes_tensors(options)):
        return plan_as_stored(resolved, options)
    plan = plan_of(resolved, options)
    if options.layout != "checkpoint" or shards_anything(options):
        return plan
    is_ignored = any_of(options.ignore)
    # The other tensors of an ignored module go with it.
    ignored_modules = set(map(module_of, plan.ignored_outputs))
    spare = {name for name in plan.left_out if not is_ignored(name) and name.rpartition(".")[0] not in ignored_modules}
    spare -= plan.outputs.keys()
    return replace(plan, outputs={**plan.outputs, **stored_outputs(plan.checkpoint, spare)})


def changes_tensors(options: LoadConfig) -> bool:
    return bool(value_changing_options(options)) or options.family is not None


def with_prefix(plan: RankPlan, prefix: str) -> RankPlan:
    """A plan of stored tensors, under the names that an engine gives a second source."""
    return replace(plan, outputs={prefix + n: o._replace(name=prefix + n) for n, o in plan.outputs.items()})


def read_outputs(outputs: Sequence[Output], executor: Executor, device: torch.device) -> Iterable[torch.Tensor]:
    tensors = executor.tensors([output.value for output in outputs], device)
    with torch.inference_mode(False):
        return [t if t.shape == o.shape else t.view(o.shape) for o, t in zip(outputs, tensors, strict=True)]
