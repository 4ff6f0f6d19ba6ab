"""Random checkpoints of any declared family, for tests and benchmarks."""

import difflib
import hashlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from weightlib.checkpoint import ConfigSource, ModelConfig, open_folder
from weightlib.checkpoint.config import to_model_config
from weightlib.checkpoint.safetensors_file import DTYPES
from weightlib.errors import ConfigError, did_you_mean
from weightlib.loading.manifest import CHECKSUMS, Job
from weightlib.runtime.host import usable_cpus
from weightlib.runtime.progress import progress_bar
from weightlib.runtime.workers import run_in_threads
from weightlib.tools.companions import restated
from weightlib.tools.declared import Declared, declared_tensors, family_of
from weightlib.tools.output import OutputFolder
from weightlib.tools.settings import merged, read_settings
from weightlib.tools.tensorfile import Spec, header, index_of, standard_files, to_json

#: Each run of this many elements has a generator of its own, so threads cannot change the values.
_PIECE = 1 << 18
_BATCH_BYTES = 32 << 20
_NOISE = 0.02
_DEVIATIONS: dict[str, Callable[[int, int], float]] = {
    "normal": lambda fan_in, fan_out: _NOISE,
    "xavier": lambda fan_in, fan_out: math.sqrt(2 / (fan_in + fan_out)),
    "kaiming": lambda fan_in, fan_out: math.sqrt(2 / fan_in),
}
_FLOATS = {
    str(dtype).removeprefix("torch."): dtype
    for code, dtype in DTYPES.items()
    if dtype.is_floating_point and code not in ("F4", "F8_E8M0")
} | {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Synthesized:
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
    sparse: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Synthesized:
    """Write a random checkpoint for the config `like`, with the keys in `model` laid over it.

    `like` is a JSON or YAML file, a model's folder or Hub id, or a mapping. With `sparse`, the data is zeros
    that take no disk space, so that a model of any size can be planned.
    """
    if init not in _DEVIATIONS:
        raise ConfigError(f"init={init!r} is not one of {', '.join(_DEVIATIONS)}")
    if seed < 0 or (threads is not None and threads < 1):
        raise ConfigError(f"seed={seed}, threads={threads}: the seed starts at 0, and the threads at 1")
    raw = _model_config(like, model or {})
    family = family_of(to_model_config(raw))
    chosen = _float_dtype(dtype or family.config.dtype or torch.bfloat16)
    dtype_name = str(chosen).removeprefix("torch.")
    # transformers cannot build a model in 8-bit floats.
    stated = dtype_name if chosen.itemsize > 1 else "bfloat16"
    raw = restated(raw, {"dtype": stated, "torch_dtype": stated}, unpacked=True) | {"dtype": stated}

    tensors = {tensor.name: tensor for tensor in declared_tensors(family)}
    kept = chosen if chosen.itemsize > 4 else torch.float32
    specs = [Spec(t.name, kept if t.keep_dtype else chosen, t.shape) for t in tensors.values()]
    files = standard_files(specs, shards, shard_size)
    nbytes = sum(spec.nbytes for spec in specs)
    if not dry_run:
        small = {"config.json": to_json(raw), **index_of(files)}
        options = {"dtype": dtype_name, "init": init, "seed": seed, "sparse": sparse}
        source = {"sha256": hashlib.sha256(b"".join(small.values())).hexdigest()}
        folder = OutputFolder(out, Job(tool="synth", source=source, options=options), [*files, *small])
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


def _model_config(like: ConfigSource | None, changes: Mapping[str, Any]) -> dict[str, Any]:
    if like is None:
        raw: dict[str, Any] | None = {"model_type": "llama"}
    elif not isinstance(like, str | os.PathLike):
        config = to_model_config(like)
        raw = config.raw or config.model_dump(exclude={"raw", "dtype", "text_model_type"}, exclude_none=True)
    elif os.path.isfile(os.path.expanduser(like)) or str(like).endswith((".yaml", ".yml")):
        raw = read_settings(like)
    else:
        folder, filename = open_folder(like, None)
        raw = folder.read_json(filename or "config.json")
        if raw is None:
            raise ConfigError(f"{folder.name} has no config.json: pass a model's config or folder")
    raw = _text_model(raw or {})
    return merged(raw, {_spelling(raw, key): value for key, value in changes.items()})


def _text_model(raw: dict[str, Any]) -> dict[str, Any]:
    """No family declares a tower's tensors, so a multimodal config gives its language model."""
    text = raw.get("text_config")
    if not isinstance(text, Mapping):
        return raw
    log.warning("writing only the language model of %s, since towers are not declared", raw.get("model_type"))
    shared = {key: raw[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if key in raw}
    return {"model_type": raw.get("model_type"), **shared, **{k: v for k, v in text.items() if v is not None}}


def _spelling(raw: Mapping[str, Any], key: str) -> str:
    """The key under which the config already states a size, so that it does not come to state two."""
    if key in raw:
        return key
    if key not in ModelConfig.model_fields and not _size_named(key):
        if near := difflib.get_close_matches(key, ModelConfig.model_fields, n=1, cutoff=0.9):
            raise ConfigError(f"unknown model key {key!r} (did you mean {near[0]!r}?)")
        return key
    size = _size_named(key)
    return next((own for own in raw if size and _size_named(own) == size), key)


def _size_named(key: str) -> str | None:
    """The field of `ModelConfig` that a key is a spelling of."""
    if key in ("quantization_config", "compression_config"):
        return None
    config = ModelConfig.from_dict({key: 1})
    return next((name for name, value in config if type(value) is int), None)


def _float_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).lower().removeprefix("torch.")
    if name not in _FLOATS:
        raise ConfigError(f"dtype {name!r}{did_you_mean(name, _FLOATS)} is not one of {', '.join(_FLOATS)}")
    return _FLOATS[name]
