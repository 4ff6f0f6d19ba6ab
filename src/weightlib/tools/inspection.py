"""Describes a checkpoint from its headers."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from weightlib.checkpoint import Source, StoredTensor
from weightlib.errors import WeightlibError, at_resource_limits
from weightlib.options import NO_FAMILY, LoadConfig
from weightlib.planner.model import bind_model
from weightlib.planner.planner import Planner
from weightlib.planner.presharded import plan_presharded, read_manifest, written_mesh
from weightlib.planner.resolving import plan_of, resolve_whole
from weightlib.tools.any_folder import open_any, read_in_place, stored_pieces
from weightlib.weights.contents import Packed
from weightlib.weights.family import find_family
from weightlib.weights.names import module_of

_NUMBER = re.compile(r"(?<![^.])(?:0|[1-9][0-9]{0,8})(?![^.])")


@dataclass(frozen=True)
class TensorRow:
    """Tensors of one dtype and shape whose names differ only in numbers, as in `layers.{0-31}.mlp`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    count: int
    nbytes: int


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. `files` has the size of each weights file."""

    source: str
    revision: str | None
    #: "model", "adapter" or "pre-sharded". The counts and tensors of the last are those of its first rank.
    kind: str
    family: str | None
    config: dict[str, Any]
    #: The number of modules in each quantization format.
    quant: dict[str, int]
    #: Stored values, where a packed weight counts at its logical size. `None` if that cannot be known.
    parameters: int | None
    nbytes: int
    elements_by_dtype: dict[str, int]
    bytes_by_dtype: dict[str, int]
    files: dict[str, int]
    tensors: tuple[TensorRow, ...]
    #: The options that a pre-sharded folder was written with.
    options: dict[str, Any] | None
    #: Why a load would be refused, as far as headers show.
    problems: tuple[str, ...]


@at_resource_limits()
def inspect(
    source: Source, *, revision: str | None = None, family: str | type | None = None, ignore: str | Sequence[str] = ()
) -> Inspection:
    """Describe a checkpoint without reading, or downloading, its weights. `family` and `ignore` are as in a load."""
    load = LoadConfig(family=family, ignore=ignore)
    kind, checkpoint, folder = open_any(source, revision)
    options, quant, problems = None, Counter[str](), tuple[str, ...]()
    if checkpoint is None:
        assert folder is not None
        manifest = read_manifest(folder)
        plan = plan_presharded(folder, LoadConfig(**written_mesh(manifest)))
        checkpoint = plan.checkpoint
        options = manifest.job.options
        files = {name: record.size for name, record in manifest.files.items() if name.endswith(".safetensors")}
        quant.update({o.module: o.packed.format for o in plan.outputs.values() if o.packed}.values())
    else:
        read_in_place(source, checkpoint)
        files = {name: file.size for name, file in zip(checkpoint.filenames, checkpoint.files, strict=True)}
    stored = stored_pieces(checkpoint)
    parameters = None if kind == "pre-sharded" else sum(math.prod(tensor.shape) for tensor in stored)
    config, found = checkpoint.config, None
    try:
        found = find_family(config, load.family)
        config = found(config).config if found and config else config
        if kind == "model" and load.family == NO_FAMILY:
            plan_of(resolve_whole(checkpoint, load), load)
        elif kind == "model":
            planner = bind_model(resolve_whole(checkpoint, load), load)
            planner.plan()
            parameters, quant = _count_unpacked(planner, stored_pieces(planner.checkpoint))
    except WeightlibError as error:
        problems = error.problems
        parameters = None if config and config.quantization_config else parameters

    elements, nbytes = Counter[str](), Counter[str]()
    for tensor in stored:
        elements[_dtype_name(tensor.dtype)] += math.prod(tensor.shape)
        nbytes[_dtype_name(tensor.dtype)] += tensor.nbytes
    normalized = config.model_dump(exclude={"raw"}, exclude_none=True) if config else {}
    return Inspection(
        checkpoint.name,
        checkpoint.revision,
        kind,
        found.__name__ if found else None,
        {key: _dtype_name(value) if key == "dtype" else value for key, value in normalized.items()},
        dict(quant),
        parameters,
        nbytes.total(),
        dict(elements),
        dict(nbytes),
        files,
        _folded(stored),
        options,
        problems,
    )


def _folded(tensors: Iterable[StoredTensor]) -> tuple[TensorRow, ...]:
    groups: dict[tuple[Any, ...], list[StoredTensor]] = defaultdict(list)
    for tensor in tensors:
        groups[tuple(_NUMBER.split(tensor.name)), tensor.dtype, tensor.shape].append(tensor)
    rows = []
    for (words, dtype, shape), alike in groups.items():
        numbers = zip(*(_NUMBER.findall(tensor.name) for tensor in alike), strict=True)
        spans = [_spans(sorted(set(map(int, column)))) for column in numbers]
        name = "".join(word + span for word, span in zip(words, [*spans, ""], strict=True))
        rows.append((words, TensorRow(name, _dtype_name(dtype), shape, len(alike), len(alike) * alike[0].nbytes)))
    return tuple(row for _, row in sorted(rows, key=lambda pair: (pair[0], pair[1].name)))


def _spans(numbers: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    text = ",".join("-".join(map(str, run)) for run in runs)
    return text if len(numbers) == 1 else f"{{{text}}}"


def _count_unpacked(planner: Planner, stored: Sequence[StoredTensor]) -> tuple[int, Counter[str]]:
    """The parameter count with each packed module's tensors replaced by its weight, and the formats."""
    formats = Counter[str]()
    components: set[str] = set()
    modules: set[str] = set()
    count = 0
    for part in (part for bound in planner.bound for part in bound.modules):
        if isinstance(part.content, Packed) and not part.stored.borrowed_from:
            count += math.prod(part.content.shape)
            formats[part.content.format.name] += len(part.stored.own_names())
            modules.update(map(module_of, part.stored.own_names()))
            for component in part.content.format.components:
                components.update(part.stored.own_names(component.name))

    def is_packed(name: str) -> bool:
        parents = (name.rsplit(".", depth)[0] for depth in (1, 2, 3))
        return name in components or (not name.endswith("bias") and not modules.isdisjoint(parents))

    return count + sum(math.prod(t.shape) for t in stored if not (modules and is_packed(t.name))), formats


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
