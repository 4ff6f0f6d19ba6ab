"""Writes what a load would return: every rank's final tensors, or one standard checkpoint."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from weightlib.checkpoint import Checkpoint, Source, open_checkpoint
from weightlib.checkpoint.discovery import CHECKSUMS, SHARDS
from weightlib.checkpoint.places.local import LocalFile, LocalFolder
from weightlib.errors import ConfigError
from weightlib.lazy.tensor import Lazy
from weightlib.loading.plan_source import plan_source
from weightlib.models.meta_llama import MetaLlama
from weightlib.options import LoadConfig, cuts_anything, resolve_options
from weightlib.planner.manifest import FileRecord, Job, Manifest
from weightlib.planner.model import PlannedModel, plan_model
from weightlib.planner.outputs import Output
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
from weightlib.ranks import process_place
from weightlib.runtime.executor import Executor
from weightlib.runtime.progress import progress_bar
from weightlib.tools.companions import companion_files
from weightlib.tools.output import OutputFolder
from weightlib.tools.sections import DENSE, RankFile, Sections
from weightlib.tools.streams import batches
from weightlib.tools.tensorfile import Spec, header, in_file_order, index_of, standard_files
from weightlib.weights.contents import Packed, Plain, is_ordinary_float

#: Makes one file's bytes, when the file's turn comes.
_Contents = Callable[[], Iterator[bytes | torch.Tensor]]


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


def shard(
    source: Source,
    out: str | os.PathLike[str],
    config: LoadConfig | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    shard_size: int | str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Sharded:
    """Write every rank's tensors for these load options. With no mesh, write a standard checkpoint.

    `rank` and `world_size` divide the files among processes, and default to torchrun's variables.
    """
    started = time.perf_counter()
    config = resolve_options(config, options)
    rank, world_size = process_place(rank, world_size)
    _check_options(config)
    checkpoint, model = plan_source(open_checkpoint(source, revision=config.revision), config)
    recorded = recorded_options(config)
    presharded = cuts_anything(config) or config.layout == "fused"
    if presharded and shard_size is not None:
        raise ConfigError("shard_size is for a standard checkpoint, and each rank has its own file: leave it out")

    manifest: Callable[[dict[str, FileRecord]], Manifest] | None = None
    if presharded:
        job = Job(tool="shard", source=_identity(checkpoint), options=recorded)
        files, manifest = _rank_files(checkpoint, model, job)
    else:
        _check_standard(checkpoint, model)
        job = Job(tool="shard", source=_identity(checkpoint), options=recorded | {"shard_size": shard_size})
        files = _standard_files(model, shard_size)
    files |= companion_files(checkpoint, model, presharded)

    folder = OutputFolder(out, job, list(files))
    folder.check_apart(file.path if isinstance(file, LocalFile) else file.name for file in checkpoint.files)
    folder.claim(overwrite, alone=world_size == 1)
    own = tuple(files)[rank::world_size]
    for filename in own:
        folder.write(filename, files[filename]())
    complete = folder.finish(SHARDS if presharded else CHECKSUMS, manifest)
    kind = "pre-sharded" if presharded else "standard"
    assert model.planner is not None
    left_out = tuple(name for name in checkpoint if name not in model.planner.names.claimed)
    return Sharded(os.fspath(out), kind, tuple(files), own, complete, left_out, time.perf_counter() - started)


def _standard_files(model: PlannedModel, shard_size: int | str | None) -> dict[str, _Contents]:
    outputs = _outputs(model)
    specs = [Spec(o.name, o.dtype, o.shape) for o in outputs.values() if o.name not in model.blueprint.ties.same]
    layout = standard_files(specs, shard_size=shard_size)
    files: dict[str, _Contents] = {
        name: partial(_tensor_file, name, model, outputs, held, {}, check=n == 0)
        for n, (name, held) in enumerate(layout.items())
    }
    return files | {name: partial(iter, [index]) for name, index in index_of(layout).items()}


def _rank_files(
    checkpoint: Checkpoint, model: PlannedModel, job: Job
) -> tuple[dict[str, _Contents], Callable[[dict[str, FileRecord]], Manifest]]:
    assert model.planner is not None
    sections = Sections(model.planner, opaque=bool(model.blueprint.opaque))
    layout = sections.files()

    def contents(filename: str, file: RankFile) -> Iterator[bytes | torch.Tensor]:
        ranks = {f"{kind}_rank": number for kind, number in file.ranks.items()}
        own = plan_model(checkpoint, model.blueprint.options.replace(**ranks))
        outputs = {n: o for n, o in _outputs(own).items() if sections.of(o.module) == file.section}
        record = _describe(own, outputs, file, job, with_experts=file.section == sections.of_experts)
        specs = (Spec(n, o.dtype, o.shape) for n, o in outputs.items() if n not in own.blueprint.ties.same)
        metadata = {METADATA_KEY: record.model_dump_json(exclude_defaults=True)}
        yield from _tensor_file(filename, own, outputs, in_file_order(specs), metadata, check=True)

    by_section: dict[str, dict[str, dict[str, int]]] = {}
    for filename, file in layout.items():
        by_section.setdefault(file.section, {})[filename] = file.ranks
    dtypes = {
        str(part.content.dtype).removeprefix("torch.")
        for bound in model.planner.bound
        if not bound.declaration.keep_dtype
        for part in bound.held
        if isinstance(part.content, Plain) and is_ordinary_float(part.content.dtype)
    }
    # These hide the dtypes that they began with.
    is_hidden = model.blueprint.opaque or model.blueprint.options.quantize
    dtype = dtypes.pop() if len(dtypes) == 1 and not is_hidden else None
    return (
        {filename: partial(contents, filename, file) for filename, file in layout.items()},
        lambda files: ShardManifest(job=job, files=files, sections=by_section, source_dtype=dtype, root=model.root),
    )


def _describe(
    model: PlannedModel, outputs: Mapping[str, Output], file: RankFile, job: Job, with_experts: bool
) -> RankRecord:
    ranges = {name: getattr(model.share, name) for name in RANGES if file.section == DENSE}
    return RankRecord(
        job=job.digest,
        ranks=file.ranks,
        ranges={name: (held.start, held.stop) for name, held in ranges.items()},
        experts=dict(model.share.experts) if with_experts else {},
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
        same_as={name: other for name, other in model.blueprint.ties.same.items() if other in outputs},
        tied_to={name: other for name, other in model.blueprint.ties.claimed.items() if other in outputs},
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


def _outputs(model: PlannedModel) -> dict[str, Output]:
    """An opaque weight is computed here for its shape, and again when it is written, so that none is held."""
    outputs = dict(model.blueprint.outputs)
    for weight, mesh in model.blueprint.opaque:
        output = model.blueprint.resolve(weight, mesh, Executor())
        outputs[weight.name] = output._replace(source=Lazy.zeros(output.shape, output.dtype))
    return outputs


def _tensor_file(
    filename: str,
    model: PlannedModel,
    outputs: Mapping[str, Output],
    specs: Sequence[Spec],
    metadata: Mapping[str, str],
    check: bool,
) -> Iterator[bytes | torch.Tensor]:
    blueprint = model.blueprint
    executor = Executor(blueprint.options.reader)
    opaque = {weight.name: (weight, mesh) for weight, mesh in blueprint.opaque}
    if check:
        executor.fill(blueprint.check_fills())
    yield header(specs, metadata)
    values = (
        (blueprint.resolve(*opaque[name], executor) if name in opaque else outputs[name]).value for name, _, _ in specs
    )
    with progress_bar(lambda: sum(spec.nbytes for spec in specs), blueprint.options.progress, filename) as bar:
        yield from batches(values, executor, bar)


def _check_options(config: LoadConfig) -> None:
    if ranks := [name for name in config.model_fields_set if name.endswith("_rank") and getattr(config, name)]:
        raise ConfigError(f"shard writes every rank, so leave out {min(ranks)}; rank and world_size divide the work")
    if config.device.type != "cpu" or config.mmap:
        raise ConfigError("device and mmap are options of the later load: leave them out of shard")


def _check_standard(checkpoint: Checkpoint, model: PlannedModel) -> None:
    """Refuse what transformers could not load, or would complete with random values."""
    remedy = "To load it with weightlib, pass layout='fused' or a mesh"
    if checkpoint.config and checkpoint.config.model_type in MetaLlama.model_types:
        raise ConfigError(
            f"{checkpoint.name} is in Meta's layout, whose params.json does not say all that a standard config must: "
            f"use the model's Hugging Face release, or transformers' conversion script. {remedy}"
        )
    towers = model.family.towers if model.family else ()
    if not model.blueprint.options.vision and any(name.startswith(towers) for name in checkpoint):
        raise ConfigError(f"a standard checkpoint needs the towers that its config names: leave vision out. {remedy}")
    assert model.planner is not None
    parts = (part for bound in model.planner.bound for part in bound.held)
    for stored in (
        part.stored for part in parts if model.blueprint.options.quantize and isinstance(part.content, Packed)
    ):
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
