"""Plans the load of a folder that `weightlib shard` wrote: each output is one whole stored tensor."""

import json
from typing import Any

from weightlib.checkpoint import Checkpoint, Folder, ModelConfig, StoredTensor
from weightlib.checkpoint.containers.headers import read_headers
from weightlib.checkpoint.discovery import SHARDS
from weightlib.errors import CheckpointError, ConfigError, Problems, SplitError
from weightlib.lazy.tensor import Lazy
from weightlib.lora.option import open_adapters
from weightlib.options import LoadConfig, mesh_of
from weightlib.planner.input_scales import OVER_EXPERTS
from weightlib.planner.outputs import Output, PackedModule
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.rankfile import RANGES, PackedRecord, RankRecord, ShardManifest, share_options
from weightlib.planner.share import Share
from weightlib.planner.ties import Ties
from weightlib.runtime.devices import check_device
from weightlib.weights.contents import QuantFormat
from weightlib.weights.names import any_of
from weightlib.weights.quant import restore_format

#: These never follow the manifest: left at 1, they ask for a whole model, and a share must not pass for one.
_MESH = ("tp_size", "pp_size", "ep_size", "hidden_tp_size")


def plan_presharded(folder: Folder, options: LoadConfig) -> RankPlan:
    """The plan that reads the rank's files, which are its checkpoint."""
    manifest = read_manifest(folder)
    options = _followed(manifest, options, folder.name)
    check_device(options.device)
    if options.mmap and options.device.type != "cpu":
        raise ConfigError(f"mmap=True gives tensors on the CPU, not on {options.device}: leave one out")
    chosen = _files_of_rank(manifest, options, folder.name)
    headers = read_headers(folder, list(chosen))

    outputs: dict[str, Output] = {}
    aliases: dict[str, str] = {}
    copies: dict[str, str] = {}
    tensors: dict[str, StoredTensor] = {}
    share: dict[str, Any] = {"experts": {}, "reductions": {}}
    for filename, (file, stored, _) in headers.items():
        record = RankRecord.read(folder, file)
        if (record.job, record.ranks) != (manifest.job.digest, chosen[filename]):
            raise CheckpointError(
                f"{file.name} belongs to another rank or another run of shard: copy the whole folder again"
            )
        _add_outputs(outputs, record, stored, file.name)
        aliases |= record.same_as
        copies |= record.tied_to
        tensors |= stored
        share |= {name: range(*record.ranges[name]) for name in RANGES if name in record.ranges}
        share["experts"] |= record.experts
        share["reductions"] |= {module: range(*ranks) for module, ranks in record.reductions.items()}

    raw = folder.read_json("config.json")
    config = None if raw is None else ModelConfig.from_dict(raw, name=folder.path("config.json"))
    files = tuple(header.file for header in headers.values())
    listing = {n: (found.size, found.sha256) for n, found in manifest.files.items() if n.endswith(".safetensors")}
    checkpoint = Checkpoint(folder.name, tensors, config, files, folder, tuple(headers))
    ignored = tuple(filter(any_of(options.ignore), outputs))
    return RankPlan(
        checkpoint=checkpoint,
        config=options,
        outputs={name: output for name, output in outputs.items() if name not in ignored},
        share=Share(**share),
        ties=Ties(aliases, copies).without(set(filter(any_of(options.ignore), [*outputs, *aliases]))),
        adapters=tuple(open_adapters(options.lora)),
        root=manifest.root,
        ignored_outputs=ignored,
        model_config=config,
        rank_files=listing,
    )


def read_manifest(folder: Folder) -> ShardManifest:
    manifest = ShardManifest.read(folder, SHARDS)
    if manifest is None:
        raise CheckpointError(f"{folder.path(SHARDS)} is missing: shard the source again")
    listed = {name for files in manifest.sections.values() for name in files}
    if odd := listed ^ {name for name in manifest.files if name.endswith(".safetensors")}:
        raise CheckpointError(f"{folder.path(SHARDS)} lists {min(odd)} only in part: shard the source again")
    return manifest


def written_mesh(manifest: ShardManifest) -> dict[str, Any]:
    """The options that a load must give."""
    return {name: manifest.job.options.get(name, 1) for name in _MESH}


def _followed(manifest: ShardManifest, options: LoadConfig, name: str) -> LoadConfig:
    """`options`, with those left unset taken from the manifest."""
    written, asked = manifest.job.options, share_options(options)
    if unknown := sorted(written.keys() - LoadConfig.model_fields.keys()):
        raise CheckpointError(f"{name} was written with the unknown options {unknown}: upgrade weightlib")
    # An option that is newer than the folder was at its default.
    written = share_options(LoadConfig()) | written
    # More may be left out than was when the folder was written.
    asked["ignore"] = written["ignore"] = list(dict.fromkeys([*written["ignore"], *asked["ignore"]]))
    options = options.replace(ignore=asked["ignore"])
    given = {*_MESH, *options.model_fields_set} & asked.keys()
    if "dtype" in given and all(side["dtype"] in (None, manifest.source_dtype) for side in (written, asked)):
        written["dtype"] = asked["dtype"]  # A cast that changes nothing.
    problems = Problems()
    for key in (key for key in asked if key in given and asked[key] != written[key]):
        kind = SplitError if key.endswith("_size") else ConfigError
        found, remedy = f"with {key}={written[key]!r}, not {asked[key]!r}", f"pass {key}={written[key]!r}"
        if key == "lora":
            found = "with other adapters or weights merged" if written[key] else "with no adapter merged"
            remedy = "leave lora out"
        problems.add(kind(f"{name} was pre-sharded {found}: {remedy}, or shard its source again"))
    problems.raise_any()
    return options.replace(**{key: value for key, value in written.items() if key != "lora" and value != asked[key]})


def _files_of_rank(manifest: ShardManifest, options: LoadConfig, name: str) -> dict[str, dict[str, int]]:
    own = {kind: part.rank for kind, part in mesh_of(options).parts.items()}
    chosen = {}
    for section, files in manifest.sections.items():
        found = [file for file, ranks in files.items() if ranks.items() <= own.items()]
        if len(found) != 1:
            ranks = ", ".join(f"{kind}_rank={own.get(kind)}" for kind in next(iter(files.values()), {}))
            raise SplitError(
                f"{name} lists {len(found)} {section} files for {ranks}: leave ffn_tp_rank and moe_tp_rank "
                "at their defaults, or load its source"
            )
        chosen[found[0]] = files[found[0]]
    if not chosen:
        raise CheckpointError(f"{name}: {SHARDS} lists no files. Shard the source again")
    return chosen


def _add_outputs(outputs: dict[str, Output], record: RankRecord, stored: dict[str, StoredTensor], name: str) -> None:
    own = record.outputs.keys() - record.same_as.keys()
    others = {*record.same_as.values(), *record.tied_to, *record.tied_to.values()}
    if odd := (own ^ stored.keys()) | (others - own) | (record.outputs.keys() & outputs.keys()):
        raise CheckpointError(f"{name} and its description differ in {min(odd)}: shard the source again")
    packed = _packed_modules(record.packed)
    for key, output in record.outputs.items():
        tensor = stored[record.same_as.get(key, key)]
        outputs[key] = Output(
            key,
            output.module,
            output.component,
            tensor.shape,
            Lazy.stored(tensor),
            transposed=output.transposed,
            packed=packed.get(output.module) if output.packed else None,
            expert_layer=output.expert_layer,
            segments=None if record.segments is None else tuple(record.segments.get(output.module, {}).items()),
        )


def _packed_modules(records: dict[str, PackedRecord]) -> dict[str, PackedModule]:
    formats: dict[tuple[str, str], QuantFormat] = {}
    modules = {}
    for module, record in records.items():
        params = {name: value for name, value in record.params.items() if name not in OVER_EXPERTS}
        key = record.format, json.dumps(params)
        if key not in formats:
            formats[key] = restore_format(record.format, params)
        over_experts = {name: record.params[name] for name in record.params.keys() & OVER_EXPERTS}
        modules[module] = PackedModule(record.shape, record.segments, formats[key], record.cells, over_experts)
    return modules
