"""Random checkpoints of the declared families, for tests and benchmarks."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from weightlib.checkpoint import ConfigSource
from weightlib.checkpoint.config import to_model_config
from weightlib.checkpoint.discovery import CHECKSUMS
from weightlib.errors import ConfigError, at_resource_limits
from weightlib.options import LoadConfig
from weightlib.planner.manifest import Job
from weightlib.runtime.host import usable_cpus
from weightlib.runtime.progress import progress_bar
from weightlib.runtime.workers import run_in_threads
from weightlib.tools.companions import restated
from weightlib.tools.declared import Declared, declared_tensors, family_of
from weightlib.tools.output import OutputFolder
from weightlib.tools.recipe import is_config_file, recipe, with_heads_stated
from weightlib.tools.tensorfile import Spec, header, index_of, standard_files, to_json
from weightlib.weights.contents import is_ordinary_float

#: Each run of this many elements has a generator of its own, so threads cannot change the values.
_PIECE = 1 << 18
_BATCH_BYTES = 32 << 20
_NOISE = 0.02
_DEVIATIONS: dict[str, Callable[[int, int], float]] = {
    "normal": lambda fan_in, fan_out: _NOISE,
    "xavier": lambda fan_in, fan_out: math.sqrt(2 / (fan_in + fan_out)),
    "kaiming": lambda fan_in, fan_out: math.sqrt(2 / fan_in),
}


@dataclass(frozen=True)
class Synthesized:
    """What `synth` wrote, or would write. `files` are the weights files."""

    path: str
    model_type: str | None
    dtype: str
    tensors: int
    parameters: int
    #: The tensors' data, without headers.
    nbytes: int
    files: tuple[str, ...]
    #: False for a dry run.
    written: bool


class _Piece(NamedTuple):
    tensor: Declared
    dtype: torch.dtype
    start: int
    length: int


@at_resource_limits()
def synth(
    out: str | os.PathLike[str],
    like: ConfigSource | None = None,
    *,
    model: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str | None = None,
    init: Literal["normal", "xavier", "kaiming"] = "normal",
    seed: int = 0,
    shards: int | None = None,
    shard_size: int | str | None = None,
    threads: int | None = None,
    text_only: bool = False,
    sparse: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Synthesized:
    """Write a random checkpoint for the config `like`, with the keys in `model` laid over it.

    `like` is a JSON or YAML file, a model's folder or Hub id, or a mapping. With `sparse`, the data is zeros
    that take no disk space, so that a model of any size can be planned. A multimodal config needs `text_only`,
    which writes its language model as a model of its own.
    """
    if init not in _DEVIATIONS:
        raise ConfigError(f"init={init!r} is not one of {', '.join(_DEVIATIONS)}")
    for name, value, least in (("seed", seed, 0), ("threads", threads, 1), ("shards", shards, 1)):
        if not (isinstance(value, int) and value >= least) and (value is not None or name == "seed"):
            raise ConfigError(f"{name}={value!r}: give a whole number from {least}")
    raw = recipe(like, model or {}, text_only)
    family = family_of(to_model_config(raw))
    stated = family.config.dtype
    chosen = _float_dtype(dtype or (stated if stated and is_ordinary_float(stated) else torch.bfloat16))
    dtype_name = str(chosen).removeprefix("torch.")
    raw = restated(raw, {"torch_dtype": dtype_name}, unpacked=True) | {"dtype": dtype_name}

    tensors = {tensor.name: tensor for tensor in declared_tensors(family)}
    raw = with_heads_stated(raw, family.config, tensors)
    kept = chosen if chosen.itemsize > 4 else torch.float32
    specs = [Spec(t.name, kept if t.keep_dtype else chosen, t.shape) for t in tensors.values()]
    files = standard_files(specs, shards, shard_size)
    nbytes = sum(spec.nbytes for spec in specs)
    if not dry_run:
        small = {"config.json": to_json(raw), **index_of(files)}
        options = {"dtype": dtype_name, "init": init, "seed": seed, "sparse": sparse}
        source = {"sha256": hashlib.sha256(b"".join(small.values())).hexdigest()}
        folder = OutputFolder(out, Job(tool="synth", source=source, options=options), [*files, *small])
        if isinstance(like, str | os.PathLike):
            folder.check_apart([like if is_config_file(like) else os.path.join(like, "config.json")])
        folder.claim(overwrite)
        with progress_bar(lambda: nbytes, progress, "Writing") as bar:
            values = _Values(tensors, _DEVIATIONS[init], seed, threads or usable_cpus(), bar)
            for filename, held in files.items():
                if sparse:
                    folder.write(filename, [header(held)], hole=sum(spec.nbytes for spec in held))
                else:
                    folder.write(filename, chain([header(held)], values.of(held)))
        for filename, contents in small.items():
            folder.write(filename, [contents])
        folder.finish(CHECKSUMS)
    parameters = sum(math.prod(spec.shape) for spec in specs)
    return Synthesized(
        os.fspath(out), raw.get("model_type"), dtype_name, len(specs), parameters, nbytes, (*files,), not dry_run
    )


@dataclass(frozen=True)
class _Values:
    tensors: Mapping[str, Declared]
    deviation: Callable[[int, int], float]
    seed: int
    threads: int
    bar: Callable[[int], None] | None

    def of(self, specs: Sequence[Spec]) -> Iterator[torch.Tensor]:
        """The tensors' bytes, in batches."""
        batch: list[_Piece] = []
        nbytes = 0
        for spec in specs:
            count = math.prod(spec.shape)
            for start in range(0, count, _PIECE):
                batch.append(_Piece(self.tensors[spec.name], spec.dtype, start, min(_PIECE, count - start)))
                nbytes += batch[-1].length * spec.dtype.itemsize
                if nbytes >= _BATCH_BYTES:
                    yield self._batch(batch)
                    batch, nbytes = [], 0
        if batch:
            yield self._batch(batch)

    def _batch(self, pieces: Sequence[_Piece]) -> torch.Tensor:
        sizes = [piece.length * piece.dtype.itemsize for piece in pieces]
        data = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        run_in_threads(self._fill, list(zip(pieces, data.split(sizes), strict=True)), self.threads)
        if self.bar is not None:
            self.bar(data.nbytes)
        return data

    def _fill(self, item: tuple[_Piece, torch.Tensor]) -> None:
        (tensor, dtype, start, length), target = item
        key = hashlib.sha256(f"{self.seed} {tensor.name} {start}".encode()).digest()
        values = np.random.default_rng(int.from_bytes(key)).standard_normal(length, dtype=np.float32)
        values *= self.deviation(*tensor.fans) if tensor.fans else _NOISE
        if len(tensor.shape) == 1 and tensor.name.endswith("weight"):
            values += 1  # A norm.
        target.view(dtype).copy_(torch.from_numpy(values))


def _float_dtype(dtype: torch.dtype | str) -> torch.dtype:
    if "float8" in str(dtype) or "fp8" in str(dtype):
        raise ConfigError(
            f"dtype {dtype}: 8-bit weights need scales. Write bfloat16, then run shard with quantize='fp8_channel'"
        )
    return LoadConfig(dtype=dtype).dtype or torch.bfloat16
