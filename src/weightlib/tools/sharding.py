"""Writes what a load would return: every rank's final tensors, or one standard checkpoint."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from typing_extensions import Unpack

from weightlib.checkpoint import Checkpoint, Source
from weightlib.checkpoint.discovery import CHECKSUMS, SHARDS
from weightlib.checkpoint.places.local import LocalFile, LocalFolder
from weightlib.errors import ConfigError, at_resource_limits
from weightlib.keywords import LoadOptions
from weightlib.lazy.tensor import Lazy
from weightlib.loading.group import lone_executor
from weightlib.lora.option import open_adapters
from weightlib.options import NO_FAMILY, LoadConfig, resolve_options, shards_anything
from weightlib.planner.manifest import FileRecord, Job, Manifest
from weightlib.planner.model import bind_model
from weightlib.planner.outputs import Output
from weightlib.planner.planner import Planner
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.rankfile import (
    METADATA_KEY,
    RANGES,
    OutputRecord,
    PackedRecord,
    RankRecord,
    ShardManifest,
    content_digest,
    recorded_options,
)
from weightlib.planner.resolving import plan_of, resolve_whole
from weightlib.ranks import process_place
from weightlib.runtime.progress import progress_bar
from weightlib.tools.companions import companion_files
from weightlib.tools.inputs import Contents, Inputs
from weightlib.tools.output import OutputFolder
from weightlib.tools.sections import DENSE, RankFile, Sections
from weightlib.tools.streams import batches
from weightlib.tools.tensorfile import Spec, header, in_file_order, index_of, standard_files
from weightlib.weights.contents import Packed, Plain, is_ordinary_float


@dataclass(frozen=True)
class Sharded:
    """What `shard` did in this process."""

    path: str
    #: "pre-sharded" or "standard".
    kind: str
    #: Every file of the output, and those that were this process's to write.
    files: tuple[str, ...]
    own_files: tuple[str, ...]
    #: False while other processes have files left to write. The last one to finish completes the folder.
    complete: bool
    #: The source's tensors that no load returns, such as old buffers and speculative layers.
    left_out: tuple[str, ...]
    seconds: float


@at_resource_limits()
def shard(
    source: Source,
    out: str | os.PathLike[str],
    config: LoadConfig | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    shard_size: int | str | None = None,
    overwrite: bool = False,
    **options: Unpack[LoadOptions],
) -> Sharded:
    """Write every rank's tensors for these load options. With no mesh, write a standard checkpoint.

    `rank` and `world_size` divide the files among processes, and default to torchrun's variables.
    """
    started = time.perf_counter()
    config = resolve_options(config, options)
    rank, world_size = process_place(rank, world_size)
    _check_options(config)
    checkpoint = resolve_whole(source, config)
    planner = None if config.family == NO_FAMILY else bind_model(checkpoint, config, open_adapters(config.lora))
    plan = planner.plan() if planner else plan_of(checkpoint, config)
    recorded = recorded_options(config)
    presharded = shards_anything(config) or config.layout != "checkpoint"
    if presharded and shard_size is not None:
        raise ConfigError("shard_size is for a standard checkpoint, and each rank has its own file: leave it out")

    manifest: Callable[[dict[str, FileRecord]], Manifest] | None = None
    if presharded and planner:
        job = Job(tool="shard", source=_identity(checkpoint), options=recorded)
        files, manifest = _rank_files(planner, plan, job)
    else:
        if planner:
            _check_standard(planner)
        job = Job(tool="shard", source=_identity(checkpoint), options=recorded | {"shard_size": shard_size})
        files = _standard_files(plan, shard_size)
    companions = companion_files(plan, planner, presharded)
    files |= companions

    folder = OutputFolder(out, job, list(files), Inputs(checkpoint, files, companions))
    folder.check_apart(file.path if isinstance(file, LocalFile) else file.name for file in checkpoint.files)
    own = tuple(files)[rank::world_size]
    folder.claim(overwrite, alone=world_size == 1, own=own)
    for filename in own:
        folder.write(filename, files[filename]())
    complete = folder.finish(SHARDS if presharded else CHECKSUMS, manifest)
    kind = "pre-sharded" if presharded else "standard"
    left_out = tuple(dict.fromkeys((*plan.left_out, *filter(checkpoint.__contains__, plan.ignored_outputs))))
    return Sharded(os.fspath(out), kind, tuple(files), own, complete, left_out, time.perf_counter() - started)


def _standard_files(plan: RankPlan, shard_size: int | str | None) -> dict[str, Contents]:
    outputs = _outputs(plan)
    specs = [Spec(o.name, o.dtype, o.shape) for o in outputs.values() if o.name not in plan.ties.aliases]
    layout = standard_files(specs, shard_size=shard_size)
    files: dict[str, Contents] = {
        name: partial(_tensor_file, name, plan, outputs, held, {}, check=n == 0)
        for n, (name, held) in enumerate(layout.items())
    }
    return files | {name: partial(iter, [index]) for name, index in index_of(layout).items()}


def _rank_files(
    planner: Planner, plan: RankPlan, job: Job
) -> tuple[dict[str, Contents], Callable[[dict[str, FileRecord]], Manifest]]:
    sections = Sections(planner, has_callables=bool(plan.callables))
    layout = sections.files()

    def contents(filename: str, file: RankFile) -> Iterator[bytes | torch.Tensor]:
        ranks = {f"{kind}_rank": number for kind, number in file.ranks.items()}
        own = plan_of(plan.checkpoint, plan.config.replace(**ranks))
        outputs = {n: o for n, o in _outputs(own).items() if sections.of(o.module) == file.section}
        record = _describe(own, outputs, file, job, with_experts=file.section == sections.of_experts)
        specs = (Spec(n, o.dtype, o.shape) for n, o in outputs.items() if n not in own.ties.aliases)
        metadata = {METADATA_KEY: record.model_dump_json(exclude_defaults=True)}
        yield from _tensor_file(filename, own, outputs, in_file_order(specs), metadata, check=True)

    by_section: dict[str, dict[str, dict[str, int]]] = {}
    for filename, file in layout.items():
        by_section.setdefault(file.section, {})[filename] = file.ranks
    dtypes = {
        str(part.content.dtype).removeprefix("torch.")
        for bound in planner.bound
        for part in bound.modules
        if isinstance(part.content, Plain) and is_ordinary_float(part.content.dtype)
        if not bound.declaration.keeps(part.content.dtype)
    }
    # These hide the dtypes that they began with.
    is_hidden = plan.callables or plan.config.quantize
    dtype = dtypes.pop() if len(dtypes) == 1 and not is_hidden else None
    return (
        {filename: partial(contents, filename, file) for filename, file in layout.items()},
        lambda files: ShardManifest(job=job, files=files, sections=by_section, source_dtype=dtype, root=plan.root),
    )


def _describe(
    plan: RankPlan, outputs: Mapping[str, Output], file: RankFile, job: Job, with_experts: bool
) -> RankRecord:
    ranges = {name: getattr(plan.share, name) for name in RANGES if file.section == DENSE}
    return RankRecord(
        job=job.digest,
        ranks=file.ranks,
        ranges={name: (held.start, held.stop) for name, held in ranges.items()},
        experts=dict(plan.share.experts) if with_experts else {},
        reductions={name: (r.start, r.stop) for name, r in plan.share.reductions.items() if file.section == DENSE},
        outputs={
            name: OutputRecord(
                module=output.module,
                component=output.component,
                transposed=output.transposed,
                packed=output.packed is not None,
                expert_layer=output.expert_layer,
            )
            for name, output in outputs.items()
        },
        segments={output.module: dict(output.segments) for output in outputs.values() if output.segments},
        same_as={name: other for name, other in plan.ties.aliases.items() if other in outputs},
        tied_to={name: other for name, other in plan.ties.copies.items() if other in outputs},
        packed={
            output.module: PackedRecord(
                format=packed.format,
                params=dict(packed.params),
                shape=packed.shape,
                segments=dict(packed.segments),
                cells=dict(packed._cells),
            )
            for output in outputs.values()
            if (packed := output.packed) is not None
        },
    )


def _outputs(plan: RankPlan) -> dict[str, Output]:
    """Callables run here for their shapes, and again when their turn comes, so that no result is held."""
    made = plan.run_callables(lone_executor(plan.config))
    return {**plan.outputs, **{output.name: output.without_source() for output in made}}


def _tensor_file(
    filename: str,
    plan: RankPlan,
    outputs: Mapping[str, Output],
    specs: Sequence[Spec],
    metadata: Mapping[str, str],
    check: bool,
) -> Iterator[bytes | torch.Tensor]:
    executor = lone_executor(plan.config)
    callables = {weight.name: weight for weight in plan.callables}
    if check:
        executor.tensors(plan.checks, torch.device("cpu"))
    yield header(specs, metadata)

    @lru_cache(maxsize=1)
    def made_by(name: str) -> dict[str, Output]:
        return {output.name: output for output in callables[name].run(callables[name].values, executor)}

    def value_of(name: str) -> Lazy:
        maker = outputs[name].made_by
        return (made_by(maker) if maker else outputs)[name].value

    values = (value_of(spec.name) for spec in specs)
    with progress_bar(lambda: sum(spec.nbytes for spec in specs), plan.config.progress, filename) as bar:
        yield from batches(values, executor, bar)


def _check_options(config: LoadConfig) -> None:
    if ranks := [name for name in config.model_fields_set if name.endswith("_rank") and getattr(config, name)]:
        raise ConfigError(f"shard writes every rank, so leave out {min(ranks)}; rank and world_size divide the work")
    if config.device.type != "cpu" or config.mmap:
        raise ConfigError("device and mmap are options of the later load: leave them out of shard")


def _check_standard(planner: Planner) -> None:
    """Refuse what transformers could not load, or would complete with random values."""
    checkpoint, options, family = planner.checkpoint, planner.options, planner.family
    remedy = "To load it with weightlib, pass layout='fused' or a mesh"
    if family and family.maker:
        raise ConfigError(
            f"{checkpoint.name} is in {family.maker}'s layout, whose params.json does not say all that a standard "
            f"config must: use the model's Hugging Face release, or transformers' conversion script. {remedy}"
        )
    if family and not options.vision and any(n.startswith(family.towers) or family.is_outside(n) for n in checkpoint):
        raise ConfigError(f"a standard checkpoint needs the towers that its config names: leave vision out. {remedy}")
    parts = (part for bound in planner.bound for part in bound.modules)
    for stored in (part.stored for part in parts if options.quantize and isinstance(part.content, Packed)):
        if stored.info.transposed or (stored.is_stack and stored.experts is None):
            raise ConfigError(
                f"{stored.label()} is not stored as a plain linear, so transformers would pass over its scales: "
                f"leave quantize out. {remedy}"
            )


def _identity(checkpoint: Checkpoint) -> dict[str, Any]:
    """Enough to tell that a rerun, or another process, reads the same source."""
    config = content_digest(Checkpoint("", {}), checkpoint.config and checkpoint.config.raw)
    if checkpoint.folder is None:
        return {"name": checkpoint.name, "config": config, "sha256": content_digest(checkpoint)}
    files = {
        # A commit pins a file, whether or not it has been downloaded yet.
        name: {"size": file.size, "version": None if checkpoint.revision else file.version}
        for name, file in zip(checkpoint.filenames, checkpoint.files, strict=True)
    }
    # The output may be published, so it must not tell where on this host the source was.
    name = os.path.basename(checkpoint.name) if isinstance(checkpoint.folder, LocalFolder) else checkpoint.name
    return {"name": name, "config": config, "revision": checkpoint.revision, "files": files}
