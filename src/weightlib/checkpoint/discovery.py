"""Decides which of a folder's files hold the model, from their names and the index."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from weightlib.checkpoint import limits
from weightlib.checkpoint.containers import dcp
from weightlib.checkpoint.containers.container import Container
from weightlib.checkpoint.places.folder import Folder
from weightlib.checkpoint.places.local import LocalFolder
from weightlib.errors import CheckpointError, did_you_mean, printable
from weightlib.registry import blaming, most_specific, registered

_log = logging.getLogger(__name__)

_FORMATS = ((".safetensors",), (".bin", ".pt", ".pth", ".ckpt"))  # In order of preference.
INDEX_SUFFIX = ".index.json"
ADAPTER = "adapter_model"
#: The manifests that weightlib's writers leave. The last is there from before the first file until after the others.
SHARDS, CHECKSUMS, INCOMPLETE = "weightlib-shards.json", "weightlib-checksums.json", "weightlib-incomplete.json"
#: The stems that transformers and diffusers look for.
_STEM = "(model|pytorch_model|diffusion_pytorch_model)"
_USUAL = re.compile(rf"{_STEM}(-\d+-of-\d+)?\.(safetensors|bin|pt|pth|ckpt)(\.index\.json)?")
_VARIANT = re.compile(rf"{_STEM}\.(fp16|bf16|fp32|ema|non_ema)[.-].*")
NUMBERED_SHARD = re.compile(r"(.*[-_.])(\d{1,9})([-_]of[-_])(\d{1,9})(\..+)")
_NOT_WEIGHTS = re.compile(
    r"\.|(optim|optimizer|scheduler|lr_scheduler|scaler|rng_state|random_states|sampler|dl_state_dict"
    r"|training_args|training_state|trainer_state|custom_checkpoint|tokenizer|openvino|ggml)s?[-_.\d]"
    r"|.*[-_.]optim(izer)?(_states?)?\.[a-z]+$"
)
#: What torchtune, MLX, verl and others save beside a model. Alone in a folder, such a file may be what is meant.
_TRAINERS_EXTRAS = re.compile(
    r"(?P<adapter>adapter_\d+|(\d+_)?adapters|adapter\.[a-z_-]+|pytorch_lora_weights)\.(safetensors|pt|bin)"
    r"|(recipe_state|train_state|extra_state|data_state|dataloader|grad_scaler|amp_scaler)s?([-_.].*)?\.(pt|pth|bin)"
)


class Presharded(NamedTuple):
    """A folder of ranks' finished tensors, which its manifest describes."""

    folder: Folder

    def refusal(self) -> CheckpointError:
        return CheckpointError(
            f"{self.folder.name} is pre-sharded, so it is not one checkpoint. "
            "Pass it to load() or plan() with its mesh, or open its source"
        )


class IsAdapter(CheckpointError):
    """The source holds an adapter. Tools catch this, and open it as one."""

    @classmethod
    def at(cls, name: str) -> Self:
        return cls(f"{name} holds a LoRA adapter, not a model. Pass its base model as the source, and this as lora=")


class FileSet(NamedTuple):
    """The files of one set of weights, in natural order, and the index that lists them, if any."""

    filenames: list[str]
    index_name: str | None = None
    weight_map: dict[str, str] | None = None
    #: Whether the files are the indexes of a torch.distributed.checkpoint folder, which list the others.
    is_dcp: bool = False


def weights_suffixes() -> tuple[str, ...]:
    """How the names of weights files end, in every registered format."""
    formats = (*_FORMATS, *(kind.suffixes for kind in registered(Container)))
    return tuple(dict.fromkeys(suffix for suffixes in formats for suffix in suffixes))


def select_file(folder: Folder, filename: str) -> FileSet:
    """The weights of a source that names one file or index."""
    if filename == ".metadata":
        return FileSet([filename], is_dcp=True)
    if filename.endswith(".distcp") or dcp.METADATA.fullmatch(filename):
        raise CheckpointError(
            f"{folder.path(filename)} is one rank's part of a distributed checkpoint. Pass its folder, {folder.name}"
        )
    if kinds := [kind for kind in registered(Container) if filename.endswith(kind.suffixes)]:
        return FileSet(_in_natural_order(most_specific(kinds, filename).select(folder, filename)))
    return _read_index(folder, filename) if filename.endswith(".json") else FileSet([filename])


def select_model(folder: Folder) -> FileSet | Presharded:
    present = folder.filenames()
    if SHARDS in present:
        return Presharded(folder)
    if INCOMPLETE in present and CHECKSUMS not in present:
        raise CheckpointError(
            f"{folder.name} is incomplete: the command that writes it is still running, or was stopped. "
            "Run it again to finish it"
        )
    has_adapter = any(name.startswith(ADAPTER) for name in present)
    names = [name for name in present if not _NOT_WEIGHTS.match(name) and not name.startswith(ADAPTER)]
    extras = {name: found for name in names if (found := _TRAINERS_EXTRAS.fullmatch(name))}
    if chosen := _select(folder, [name for name in names if name not in extras]):
        has_adapter |= any(found["adapter"] for found in extras.values())
    elif extras:
        chosen = _select(folder, names)
    chosen = chosen or _select_other_format(folder)
    if chosen is None and (indexes := sorted(filter(dcp.METADATA.fullmatch, present))):
        chosen = FileSet([".metadata"] if ".metadata" in indexes else indexes, is_dcp=True)
    if chosen is None:
        is_adapter = has_adapter or "adapter_config.json" in present
        raise IsAdapter.at(folder.name) if is_adapter else _no_weights(folder, present)
    if has_adapter:
        _log.warning("%s also holds an adapter, which is merged only if it is passed as lora=", printable(folder.name))
    return chosen


def select_adapter(folder: Folder) -> FileSet:
    present = folder.filenames()
    if chosen := _select(folder, [name for name in present if name.startswith(ADAPTER)]):
        return chosen
    raise CheckpointError(
        f"{folder.name} has no {ADAPTER}.safetensors or {ADAPTER}.bin"
        f"{did_you_mean(f'{ADAPTER}.safetensors', present)}. Pass the folder that PEFT saved the adapter in"
    )


def _select(folder: Folder, names: list[str]) -> FileSet | None:
    usual = _in_natural_order(name for name in names if _USUAL.fullmatch(name) and not name.endswith(INDEX_SUFFIX))
    if usual:
        names = [name for name in names if not _is_copy(name, usual)]
    orphaned_indexes: list[str] = []
    for suffixes in _FORMATS:
        own = [name for name in names if name.removesuffix(INDEX_SUFFIX).endswith(suffixes)]
        indexes = [name for name in own if name.endswith(INDEX_SUFFIX)]
        files = _in_natural_order(name for name in own if not name.endswith(INDEX_SUFFIX))
        if chosen := _select_among(folder, files, indexes):
            if usual and not chosen.index_name and set(usual).isdisjoint(files):
                # value_head.safetensors must not pass for a copy of pytorch_model.bin.
                raise _rivals(folder, [_label(files), _label(usual)])
            return chosen
        orphaned_indexes += indexes
    # Reading it reports its shards as missing.
    return _read_index(folder, min(orphaned_indexes)) if orphaned_indexes else None


def _select_other_format(folder: Folder) -> FileSet | None:
    # A subclass of a format finds the same files, so sets are compared, not classes.
    found = set()
    for kind in registered(Container):
        with blaming(kind, "in select", CheckpointError):
            found.add(tuple(_in_natural_order(kind.select(folder, None))))
    sets = sorted(list(files) for files in found if files)
    if len(sets) > 1:
        raise _rivals(folder, list(map(_label, sets)))
    return _select_among(folder, sets[0], []) if sets else None


def _is_copy(name: str, usual: list[str]) -> bool:
    """Whether a file is what publishers ship beside `usual`: their own layout, another precision or runtime."""
    if name.startswith("consolidated") or _VARIANT.fullmatch(name):
        return True
    return usual[-1].startswith("pytorch_model") and ".safetensors" not in name and not _USUAL.fullmatch(name)


def _rivals(folder: Folder, sets: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{folder.name} holds {len(sets)} sets of weights that may differ: {' and '.join(sets)}. "
        "Pass the wanted file or index as the source to pick one, or remove the other"
    )


def _select_among(folder: Folder, files: list[str], indexes: list[str]) -> FileSet | None:
    indexed = [_read_index(folder, index) for index in sorted(indexes)]
    # An index with none of its shards is left over from the model that this one was made from.
    live = [s for s in indexed if any(map(folder.has, s.filenames))]
    listed = {name for chosen in live for name in chosen.filenames}
    unlisted = [name for name in files if name not in listed]
    series = _numbered_series(unlisted)
    single = [name for name in unlisted if _USUAL.fullmatch(name) and not NUMBERED_SHARD.fullmatch(name)]
    complete = [shards for shards in series if not _missing_shards(shards)]
    if live:
        rivals = [str(s.index_name) for s in live] + single + [_label(s) for s in complete if _USUAL.fullmatch(s[0])]
    else:
        rivals = single + [_label(shards) for shards in series if _USUAL.fullmatch(shards[0])]
    if len(rivals) > 1:
        raise _rivals(folder, rivals)
    if live:
        return live[0]
    if not files:
        return None
    if indexed and not rivals:
        return indexed[0]
    if missing := [name for shards in series for name in _missing_shards(shards)]:
        raise CheckpointError(
            *(f"{folder.path(name)} is missing from the numbered shards. Download it again" for name in missing)
        )
    return FileSet(files)


def _numbered_series(files: list[str]) -> list[list[str]]:
    series = defaultdict(list)
    for name in files:
        if match := NUMBERED_SHARD.fullmatch(name):
            series[match[1], int(match[4]), match[5]].append(name)
    return list(series.values())


def _missing_shards(shards: list[str]) -> list[str]:
    parts = [match for name in shards if (match := NUMBERED_SHARD.fullmatch(name))]
    numbers = {int(match[2]) for match in parts}
    stem, digits, of, total, suffix = parts[0].groups()
    first = 0 if 0 in numbers else 1
    # A name may claim a billion shards, so only the first few gaps are listed.
    expected = range(first, first + min(int(total), len(shards) + 100))
    return [f"{stem}{n:0{len(digits)}}{of}{total}{suffix}" for n in expected if n not in numbers]


def _label(shards: list[str]) -> str:
    return shards[0] if len(shards) == 1 else f"{shards[0]} to {shards[-1]}"


def _read_index(folder: Folder, index: str) -> FileSet:
    name = folder.path(index)
    contents = folder.read_json(index)
    if contents is None:
        folder.file(index)  # Says why, where it can.
        raise CheckpointError(f"{name} is missing. Check the path")
    weight_map = contents.get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise CheckpointError(
            f"{name} is not an index: it needs a weight_map from tensor names to file names. "
            "Download it again, or pass the model's folder or weights file"
        )
    if len(weight_map) > limits.MAX_TENSORS:
        raise CheckpointError(f"{name} lists over the limit of {limits.MAX_TENSORS:,} tensors. Replace it")
    entries = set(weight_map.values())
    if len(entries) > limits.MAX_FILES:
        raise CheckpointError(f"{name} lists over the limit of {limits.MAX_FILES:,} files. Replace it")
    plain = {entry: _inside_folder(entry, name) for entry in entries}
    if any(entry != filename for entry, filename in plain.items()):
        weight_map = {tensor: plain[entry] for tensor, entry in weight_map.items()}
    return FileSet(_in_natural_order(set(plain.values())), index, weight_map)


def _inside_folder(entry: str, index: str) -> str:
    parts = re.split(r"[/\\]", entry)
    filename = "/".join(part for part in parts if part not in ("", "."))
    if not parts[0] or not filename or ".." in parts or re.match(r"[\w+.-]+:[/\\]|\w:", entry) or "\0" in entry:
        raise CheckpointError(
            f"{index} lists {entry!r}, which is outside its folder. Put the shard beside the index, and list "
            "it by its file name"
        )
    return filename


def _in_natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def _no_weights(folder: Folder, present: Collection[str]) -> CheckpointError:
    found = ", ".join(sorted(present)[:8]) + (", ..." if len(present) > 8 else "")
    remedy = "Pass the folder or file that holds them"
    if isinstance(folder, LocalFolder) and (inside := folder.weights_below(weights_suffixes())):
        remedy = f"Pass the folder that holds them, such as {inside}"
    elif any(name.endswith(".distcp") for name in present):
        remedy = "The distributed checkpoint lacks its hidden .metadata file: copy that too, or let the save finish"
    elif any(name.endswith((".incomplete", ".part", ".crdownload", ".aria2")) for name in present):
        remedy = "Finish the download"
    return CheckpointError(
        f"{folder.name} has no weights ({', '.join(weights_suffixes())}): it holds {found or 'no files'}"
        f"{did_you_mean('model.safetensors', present)}. {remedy}"
    )
