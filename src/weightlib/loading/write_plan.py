"""The writes that bring resident weights to a plan, each as small as it can be, and what each depends on."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from weightlib.checkpoint.wrappers import PEFT_PREFIX, peft_state_refusal
from weightlib.errors import CheckpointError, Problems
from weightlib.lazy.sources import by_leading_index, sources
from weightlib.lazy.tensor import Lazy, Patch
from weightlib.loading.base import Base
from weightlib.loading.destination import WHOLE, Region
from weightlib.loading.incoming_names import Spellings, prefixes_of
from weightlib.loading.rebuild import AFRESH, Rebuild, converts, outputs_by_maker, plan_rebuilds
from weightlib.loading.resident import Resident
from weightlib.planner.outputs import Output, PackedModule
from weightlib.planner.rank_plan import RankPlan
from weightlib.weights.stored import all_equal


class PlannedWrite(NamedTuple):
    """The smallest unit of a reload: one patch of a tensor, one rebuilt module, or a check that writes nothing."""

    #: The tensors that it writes, and which part of them.
    names: Sequence[str]
    region: Region
    values: Sequence[Lazy]
    rebuild: Rebuild | None = None


class WritePlan:
    """Making one raises unless the plan's outputs fit the resident tensors."""

    def __init__(
        self, resident: Resident, plan: RankPlan, base: Base | None = None, spellings: Spellings | None = None
    ) -> None:
        """`base` is given if the plan was made on its headers, and `spellings` if tensors will come by name."""
        self.plan, self.base, self.spellings = plan, base, spellings
        outputs, shared = _matched(resident, plan)
        #: Under the resident names.
        self.outputs = outputs
        self.writes = [PlannedWrite((), WHOLE, [check]) for check in (*plan.checks, *_tie_checks(outputs, shared))]
        for name, output in outputs.items():
            if name not in shared and (resident.post_process is None or name not in resident.outputs):
                self.writes += _patch_writes(output)
        for rebuild in plan_rebuilds(resident, plan, outputs):
            values = [*(o.value for o in rebuild.outputs), *(value for w in rebuild.callables for value in w.values)]
            self.writes.append(PlannedWrite(rebuild.names, WHOLE, values, rebuild))

    @cached_property
    def adapted(self) -> dict[str, set[Region]]:
        """By tensor: the parts that are made from an adapter's tensors."""
        places = {id(tensor.storage) for a in self.plan.adapters for tensor in a.checkpoint.values()}
        names = {name for adapter in self.plan.adapters for name in adapter.checkpoint}
        regions = defaultdict(set)
        for write in self.writes if places else ():
            if any(t.name in names or id(t.storage) in places for value in write.values for t in sources(value)):
                for name in write.names:
                    regions[name].add(write.region)
        return dict(regions)

    @cached_property
    def needs(self) -> list[set[str]]:
        """For each write: the base's tensors that it reads."""
        assert self.base is not None
        holds = self.base.holds
        return [{t.name for value in write.values for t in sources(value) if holds(t)} for write in self.writes]

    @cached_property
    def needed_by(self) -> dict[str, list[int]]:
        """For each of the base's tensors that this rank reads: the numbers of the writes that do."""
        numbers = defaultdict(list)
        for n, names in enumerate(self.needs):
            for name in names:
                numbers[name].append(n)
        return dict(numbers)

    def outdated(self, resident: Resident, swaps_adapter: bool) -> set[int]:
        """The writes that a new adapter or placement calls for, and those that mend an earlier failure."""
        dirty: dict[str, set[Region]] = defaultdict(set)
        for regions in (resident.destination.stale, *((resident.adapted, self.adapted) if swaps_adapter else ())):
            for name, found in regions.items():
                dirty[name] |= found
        moves = resident.options.expert_placement != self.plan.config.expert_placement
        if not (dirty or moves or swaps_adapter):
            return set()
        present = defaultdict(set)
        for write in self.writes:
            for name in write.names:
                present[name].add(write.region)
        # Where the old parts and the new do not line up, the whole tensor is written.
        whole = {name for name, regions in dirty.items() if not regions <= present[name]}
        due = {
            n
            for n, write in enumerate(self.writes)
            if any(name in whole or write.region in dirty.get(name, ()) for name in write.names)
            or (moves and self._has_moved(write, resident))
        }
        read = {name for n in due for name in self.needs[n]}
        checks = (n for n, write in enumerate(self.writes) if not write.names)
        return due | {n for n in checks if moves or self.needs[n] & read or (swaps_adapter and self._reads_adapter(n))}

    def _reads_adapter(self, number: int) -> bool:
        return any(tensor.name not in self.needs[number] for tensor in sources(self.writes[number].values[0]))

    def _has_moved(self, write: PlannedWrite, resident: Resident) -> bool:
        if write.rebuild is not None and write.rebuild.callables:
            return True  # A callable may place experts in any way.
        outputs = write.rebuild.outputs if write.rebuild else [resident.outputs[name] for name in write.names]
        for layer in {output.expert_layer for output in outputs if output.expert_layer is not None}:
            old, new = resident.share.experts[layer], self.plan.share.experts[layer]
            if old != new and (write.region == WHOLE or old[write.region[0][0]] != new[write.region[0][0]]):
                return True
        return False


def _matched(resident: Resident, plan: RankPlan) -> tuple[dict[str, Output], dict[str, str]]:
    """The new outputs under the resident names and in the resident dtypes, and which must share memory."""
    rename = resident.options.layout == "checkpoint" and plan.root != resident.root
    available = {**plan.outputs, **{name: plan.outputs[other] for name, other in plan.ties.aliases.items()}}
    made = outputs_by_maker(resident, plan)
    made_by_callables = {old.name for own in made.values() for old in own}
    problems = Problems()
    old_heads, new_heads = ((share.heads, share.kv_heads) for share in (resident.share, plan.share))
    if old_heads != new_heads and all(old_heads + new_heads):
        problems.add(CheckpointError(f"the new source's config divides attention into other heads. {AFRESH}"))
    matched: dict[str, Output] = {}
    used = set(plan.ties.aliases)
    for name, old in resident.outputs.items():
        key = plan.root + name.removeprefix(resident.root) if rename and name not in available else name
        used.add(key)
        new = available.get(key)
        if name in made_by_callables:
            continue
        if new is None:
            problems.add(CheckpointError(f"{name} is loaded, but the new source gives no such tensor. {AFRESH}"))
        elif new.shape != old.shape or _layout(new) != _layout(old) or not converts(new, old):
            problems.add(CheckpointError(f"{name} is loaded as {_form(old)}, but would now be {_form(new)}. {AFRESH}"))
        else:
            matched[name] = new._replace(name=name, source=new.source.to(old.dtype))
    shared = dict(resident.shared)
    for key in sorted((available.keys() - used) | {name for name, own in made.items() if not own}):
        # A trainer's state_dict lists a tied head that the files left out.
        twin = plan.ties.copies.get(key, "")
        twin = resident.root + twin.removeprefix(plan.root) if rename and twin else twin
        if twin in matched:
            matched[key] = available[key]._replace(source=available[key].source.to(matched[twin].dtype))
            shared[key] = twin
        else:
            problems.add(
                CheckpointError(
                    f"the new source gives {key}, which has no place in memory. {AFRESH}, or list it in ignore="
                )
            )
    if problems and not matched:
        _refuse_prefix(resident, plan)
    problems.raise_any()
    return matched, shared


def _refuse_prefix(resident: Resident, plan: RankPlan) -> None:
    """No family has said what may precede the names, so a prefix can only be pointed out."""
    first = next(iter(plan.outputs), "")
    if first.startswith(PEFT_PREFIX) and any(".base_layer." in name for name in plan.outputs):
        raise peft_state_refusal(plan.checkpoint.name)
    if prefix := next((outer for outer in prefixes_of(first) if first.removeprefix(outer) in resident.outputs), None):
        raise CheckpointError(
            f"the names in {plan.checkpoint.name} have the prefix {prefix!r}, unlike the loaded ones: remove it"
        )


def _tie_checks(outputs: Mapping[str, Output], shared: Mapping[str, str]) -> Iterator[Lazy]:
    for name, other in shared.items():
        if outputs[name].value != outputs[other].value:
            problem = f"{name} shares its memory with {other}, but their new values differ. {AFRESH}"
            yield all_equal([outputs[other].value, outputs[name].value], problem)


def _layout(output: Output) -> PackedModule | None:
    return output.packed and output.packed._layout()


def _form(output: Output) -> str:
    packed = f" in {output.packed.format} {dict(output.packed.params)}" if output.packed else ""
    return f"{list(output.shape)} {output.dtype}{packed}"


def _patch_writes(output: Output) -> Iterator[PlannedWrite]:
    shape, dtype, patches = output.value
    for whole in patches:
        for patch in by_leading_index(whole) if output.expert_layer is not None else (whole,):
            yield PlannedWrite((output.name,), _region_of(patch), [Lazy(shape, dtype, (patch,))])


def _region_of(patch: Patch) -> Region:
    return patch.corner, tuple([patch.runs[axis].size for axis in patch.axes])
