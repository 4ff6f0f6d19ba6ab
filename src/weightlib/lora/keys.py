"""Sorts an adapter's tensors by the parameter of the base model that they change."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from weightlib.checkpoint import Checkpoint, StoredTensor
from weightlib.checkpoint.wrappers import clean_name
from weightlib.errors import AdapterError, Problems
from weightlib.lora.adapter_config import AdapterConfig
from weightlib.models.conventions import EXPERT_PARAMETERS

A, B, B_BIAS = "lora_A", "lora_B", "lora_B.bias"
TOKENS = "trainable_tokens_delta"
#: A copy that was trained in place of the parameter, and so is not shared with a tied one.
SAVED = "modules_to_save"
#: New values for the parameter itself.
BASE = "base_layer"

_PREFIX = re.compile(r"^(?:base_model\.model\.)+")
_ADDED = (
    r"(?P<module>.+?)(?P<depth>(?:\.base_layer)*)(?:\.token_adapter)?\.(?P<part>lora_\w+|%s)"
    r"(?:\.(?!(?:weight|bias)$)(?P<adapter>[^.]+))?(?:\.(?P<last>weight|bias))?"
)
_WRAPPERS = re.compile(r"\.(?:base_layer|original_module|token_adapter)(?=\.)")
_SAVED = re.compile(r"\.modules_to_save(?:\.default|\.[^.]+(?=\.[^.]+$))?(?=\.)")


@dataclass(eq=False)
class Entry:
    """What an adapter holds for one parameter."""

    #: The parameter's name in the model that the adapter was trained on.
    name: str
    #: What the config's patterns are matched against.
    module: str
    parts: dict[str, StoredTensor] = field(default_factory=dict)
    #: The factors are those of an embedding, whose update is the transpose of their product.
    is_embedding: bool = False
    #: For an entry that was restated for a stored tensor: whether B's rows lie along that tensor's last axis.
    outputs_are_columns: bool | None = None
    rank: int = 0
    scale: float = 0.0

    @property
    def has_factors(self) -> bool:
        """Whether it changes the parameter's values, rather than only replacing some."""
        return not self.parts.keys() <= {SAVED, BASE, TOKENS}


def read_entries(files: Checkpoint, config: AdapterConfig) -> list[Entry]:
    problems = Problems()
    for key in files.pieces:
        problems.add(AdapterError(f"{key} is in several files of {files.name}. Remove the stale file"))
    entries: dict[str, Entry] = {}
    for name, module, part, tensor in _parts(files, config):
        entry = entries.setdefault(name, Entry(name, module))
        if part.startswith("lora_embedding_"):
            part, entry.is_embedding = part.replace("_embedding", ""), True
        if part == A:
            entry.module = module
        if (other := entry.parts.setdefault(part, tensor)) is not tensor:
            problems.add(AdapterError(f"{files.name} holds both {other.name} and {tensor.name}. Keep one of them"))
    for entry in entries.values():
        with problems.collect():
            _check_factors(entry, config, files.name)
    problems.raise_any()
    _check_trained(list(entries.values()), config, files.name)
    config.warn_of_idle_patterns([entry.module for entry in entries.values() if entry.has_factors])
    return list(entries.values())


def _parts(files: Checkpoint, config: AdapterConfig) -> Iterator[tuple[str, str, str, StoredTensor]]:
    """For each tensor: its parameter, that parameter's name for patterns, and which part it is."""
    keys = {key: clean_name(_PREFIX.sub("", key)) for key in files.tensors}
    pattern = re.compile(_ADDED % "|".join(map(re.escape, (TOKENS, *config.kind.others))))
    added = {key: found for key, name in keys.items() if (found := pattern.fullmatch(name))}
    if len(adapters := {found["adapter"] for found in added.values()} - {None}) > 1:
        raise AdapterError(
            f"{files.name} mixes the adapters {sorted(adapters)}. Pass one, as get_peft_model_state_dict gives it"
        )
    depths = defaultdict(set)
    for found in added.values():
        depths[found["module"]].add(found["depth"].count("."))
    present = set(keys.values())
    for key, name in keys.items():
        tensor = files.tensors[key]
        if found := added.get(key):
            module = found["module"]
            part = f"{found['part']}.bias" if found["last"] == "bias" else found["part"]
            if parameters := _targeted_parameters(module, depths[module], config):
                parameter = f"{module}.{parameters[-1 - found['depth'].count('.')]}"
                yield parameter, parameter, part, tensor
            else:
                yield f"{module}.weight", module, part, tensor
            continue
        unmarked = _SAVED.sub("", name)
        if unmarked != name and unmarked in present:
            continue  # PEFT saves a resized embedding a second time, and reads only the unmarked one.
        parameter = _WRAPPERS.sub("", unmarked)
        is_saved = unmarked != name or (parameter == name and bool(config.saved_as(name)))
        yield parameter, parameter.rpartition(".")[0], SAVED if is_saved else BASE, tensor


def _targeted_parameters(module: str, depths: set[int], config: AdapterConfig) -> list[str]:
    """The module's `target_parameters`, innermost first. Keys do not name them: each wraps the one before."""
    names = set()
    for target in config.target_parameters:
        owner, _, name = target.rpartition(".")
        if f".{module}".endswith(f".{owner or 'experts'}"):
            names.add(name)
    if "gate_up_proj" in names:
        names -= {"gate_proj", "up_proj"}
    if not names:
        return []
    if depths != set(range(len(names))) or (len(names) > 1 and not names <= set(EXPERT_PARAMETERS)):
        raise AdapterError(
            f"{config.where}: cannot tell which of the {len(depths)} pairs of factors under {module} belongs to "
            f"which of the target_parameters {sorted(names)}. Use the config that was saved with these tensors, "
            "or merge the adapter with PEFT"
        )
    return [name for name in EXPERT_PARAMETERS if name in names] or list(names)


def _check_trained(entries: list[Entry], config: AdapterConfig, adapter: str) -> None:
    """A save that went wrong can leave out what was trained, and keep only copies of the base's embeddings."""
    parts = {part for entry in entries for part in entry.parts}
    if config.has_targets and parts == {BASE} and not any(entry.name.endswith("bias") for entry in entries):
        lacking = f"{A} or {B}" if config.kind.has_pair else "factors"
        raise AdapterError(
            f"{adapter} has no {lacking}, though its config lists target_modules. Save the adapter again, "
            "from the model without its compiled or sharded wrapper"
        )
    if (config.trainable_token_indices or config.token_indices) and TOKENS not in parts:
        raise AdapterError(
            f"{adapter} has no {TOKENS}, though its config lists trainable tokens. "
            "Save the adapter again, or remove the token indices from its config"
        )


def _check_factors(entry: Entry, config: AdapterConfig, adapter: str) -> None:
    has_pair, others = config.kind
    held = [entry.parts[part] for part in ((A, B, B_BIAS) if has_pair else others) if part in entry.parts]
    if not held:
        return
    required = (A, B, B_BIAS) if config.lora_bias else (A, B)
    for part in required if has_pair else ():
        if part not in entry.parts:
            raise AdapterError(
                f"{held[0].name} in {adapter} has no {part} beside it. The adapter is incomplete: save it again"
            )
    for tensor in held:
        if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
            raise AdapterError(f"{tensor.name} in {adapter} is {tensor.dtype}. Save the adapter unquantized")
    if has_pair or config.r or config.rank_pattern:
        entry.rank, entry.scale = config.rank_and_scale(entry.module)
