"""Decides which of a folder's files hold the model, from their names and the index."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from weightlib.checkpoint import limits
from weightlib.checkpoint.folder import Folder
from weightlib.errors import CheckpointError, did_you_mean

_FORMATS = ((".safetensors",), (".bin", ".pt", ".pth", ".ckpt"))  # In order of preference.
INDEX_SUFFIX = ".index.json"
WEIGHTS_SUFFIXES = tuple(suffix for suffixes in _FORMATS for suffix in suffixes)
ADAPTER = "adapter_model"
#: The stems that transformers and diffusers look for.
_USUAL = re.compile(r"(model|pytorch_model|diffusion_pytorch_model)(-\d+-of-\d+)?\.[a-z]+(\.index\.json)?")
_VARIANT = re.compile(r"(model|pytorch_model|diffusion_pytorch_model)\.(fp16|bf16|fp32|ema|non_ema)[.-].*")
_SHARD = re.compile(r"(.*[-_.])(\d{1,9})([-_]of[-_])(\d{1,9})(\..+)")
_NOT_WEIGHTS = re.compile(
    r"\.|(optim|optimizer|scheduler|lr_scheduler|scaler|rng_state|random_states|sampler|dl_state_dict"
    r"|training_args|training_state|trainer_state|custom_checkpoint|tokenizer|openvino|ggml)s?[-_.\d]"
    r"|.*optim_states\.pt$"
)
_PICK_ONE = "Pass the wanted file or index as the source to pick one, or remove the other"


class Selection(NamedTuple):
    """The files of one set of weights, in natural order, and the index that lists them, if any."""

    filenames: list[str]
    index_name: str | None = None
    weight_map: dict[str, str] | None = None


def select_file(folder: Folder, filename: str) -> Selection:
    """The weights of a source that names one file or index."""
    return _read_index(folder, filename) if filename.endswith(".json") else Selection([filename])


def select_model(folder: Folder) -> Selection:
    present = folder.filenames()
    names = [name for name in present if not _NOT_WEIGHTS.match(name)]
    if selection := _select(folder, [name for name in names if not name.startswith(ADAPTER)]):
        return selection
    if any(name.startswith(ADAPTER) or name == "adapter_config.json" for name in names):
        raise adapter_is_not_a_model(folder.name)
    raise _no_weights(folder, present)


def select_adapter(folder: Folder) -> Selection:
    present = folder.filenames()
    if selection := _select(folder, [name for name in present if name.startswith(ADAPTER)]):
        return selection
    raise CheckpointError(
        f"{folder.name} has no {ADAPTER}.safetensors or {ADAPTER}.bin"
        f"{did_you_mean(f'{ADAPTER}.safetensors', present)}. Pass the folder that PEFT saved the adapter in"
    )


def adapter_is_not_a_model(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} holds a LoRA adapter, not a model. Pass its base model as the source, and this as lora="
    )


def _select(folder: Folder, names: Collection[str]) -> Selection | None:
    orphaned_indexes: list[str] = []
    for suffixes in _FORMATS:
        own = _without_copies([name for name in names if name.removesuffix(INDEX_SUFFIX).endswith(suffixes)])
        indexes = [name for name in own if name.endswith(INDEX_SUFFIX)]
        files = _in_natural_order(name for name in own if not name.endswith(INDEX_SUFFIX))
        if selection := _select_among(folder, files, indexes):
            return selection
        orphaned_indexes += indexes
    # Reading it reports its shards as missing.
    return _read_index(folder, min(orphaned_indexes)) if orphaned_indexes else None


def _without_copies(names: list[str]) -> list[str]:
    """Drop what publishers ship beside the main weights: other precisions and their own layout."""
    if not any(_USUAL.fullmatch(name) for name in names):
        return names
    if any(name.startswith("pytorch_model") and _USUAL.fullmatch(name) for name in names):
        # Beside pytorch_model.bin, any file may be a .bin or .pt. Only model.* is a rival.
        return [name for name in names if _USUAL.fullmatch(name) or name.endswith(".safetensors")]
    return [name for name in names if not name.startswith("consolidated") and not _VARIANT.fullmatch(name)]


def _select_among(folder: Folder, files: list[str], indexes: list[str]) -> Selection | None:
    indexed = [_read_index(folder, index) for index in sorted(indexes)]
    # An index with none of its shards is left over from the model that this one was made from.
    live = [s for s in indexed if any(map(folder.has, s.filenames))]
    listed = {name for selection in live for name in selection.filenames}
    unlisted = [name for name in files if name not in listed]
    series = _numbered_series(unlisted)
    single = [name for name in unlisted if _USUAL.fullmatch(name) and not _SHARD.fullmatch(name)]
    complete = [shards for shards in series if not _missing_shards(shards)]
    if live:
        rivals = [str(s.index_name) for s in live] + single + [_label(s) for s in complete if _USUAL.fullmatch(s[0])]
    else:
        rivals = single + [_label(shards) for shards in series if _USUAL.fullmatch(shards[0])]
    if len(rivals) > 1:
        raise CheckpointError(
            f"{folder.name} holds {len(rivals)} sets of weights that may differ: {' and '.join(rivals)}. {_PICK_ONE}"
        )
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
    return Selection(files)


def _numbered_series(files: list[str]) -> list[list[str]]:
    series = defaultdict(list)
    for name in files:
        if match := _SHARD.fullmatch(name):
            series[match[1], int(match[4]), match[5]].append(name)
    return list(series.values())


def _missing_shards(shards: list[str]) -> list[str]:
    parts = [match for name in shards if (match := _SHARD.fullmatch(name))]
    numbers = {int(match[2]) for match in parts}
    stem, digits, of, total, suffix = parts[0].groups()
    first = 0 if 0 in numbers else 1
    # A name may claim a billion shards, so only the first few gaps are listed.
    expected = range(first, first + min(int(total), len(shards) + 100))
    return [f"{stem}{n:0{len(digits)}}{of}{total}{suffix}" for n in expected if n not in numbers]


def _label(shards: list[str]) -> str:
    return shards[0] if len(shards) == 1 else f"{shards[0]} to {shards[-1]}"


def _read_index(folder: Folder, index: str) -> Selection:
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
    return Selection(_in_natural_order(set(plain.values())), index, weight_map)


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
    if any(name.endswith(".gguf") for name in present):
        remedy = "weightlib does not read GGUF, so use the model's safetensors release"
    elif any(name.endswith(".distcp") for name in present):
        remedy = "Join the distributed checkpoint with torch.distributed.checkpoint.format_utils.dcp_to_torch_save"
    elif any(name.endswith((".incomplete", ".part", ".crdownload", ".aria2")) for name in present):
        remedy = "Finish the download"
    return CheckpointError(
        f"{folder.name} has no weights ({', '.join(WEIGHTS_SUFFIXES)}): it holds {found or 'no files'}"
        f"{did_you_mean('model.safetensors', present)}. {remedy}"
    )
