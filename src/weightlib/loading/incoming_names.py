"""Matches a trainer's tensors, which come a few at a time, with the names of the last complete source."""

from collections.abc import Iterable, Iterator, Mapping

import torch

from weightlib.checkpoint import Checkpoint, StoredTensor
from weightlib.checkpoint.wrappers import PEFT_PREFIX, clean_name, peft_state_refusal
from weightlib.errors import CheckpointError, Problems, did_you_mean
from weightlib.lazy.storage import Pieces
from weightlib.lazy.tensor import Lazy, in_memory, patchwork
from weightlib.loading.borrowed import checksum
from weightlib.planner.binding import Bound
from weightlib.planner.planner import Planner
from weightlib.runtime.executor import Executor
from weightlib.splits import Fused
from weightlib.weights.contents import Plain, is_ordinary_float
from weightlib.weights.names import EXPERT, any_of, fill_layer


class Spellings:
    """A trainer may spell a name differently, stack experts that the files hold apart, or repeat a tied tensor."""

    def __init__(self, base: Checkpoint, planner: Planner | None) -> None:
        """`planner` has the base's weights, unless they are loaded as stored."""
        family = planner.family if planner else None
        self.base = base
        self.roots = family.roots if family else ("",)
        self.ignored = list(family.ignored()) if family else []
        self.read_early = set(planner.names.read_early) if planner else set()
        self.respelled: dict[str, str] = {}
        self.stacked: dict[str, Bound] = {}
        #: The tensors that may come with their last two axes swapped.
        self.either_way: set[str] = set()
        #: The tensors that stand for two tied names.
        self.tied: set[str] = set()
        for bound in planner.bound if planner else ():
            self._learn(bound)

    def knows(self, name: str) -> bool:
        return name in self.base.tensors or name in self.respelled or name in self.stacked

    def _learn(self, bound: Bound) -> None:
        modules = [experts[0].stored for experts in bound.parts]
        self.tied.update(stored.borrowed_from for stored in modules if stored.borrowed_from)
        for infos in (bound.declaration.weights, *bound.declaration.alternatives):
            if any(EXPERT in spelling for info in infos for spelling in info.spellings):
                continue
            if modules[0].experts is not None:
                rows = (bound.declaration.axes or (None, None))[1]
                if len(infos) == 1 and not infos[0].transposed and not (isinstance(rows, Fused) and rows.repeat > 1):
                    self.stacked |= dict.fromkeys(self._names(infos[0].spellings, bound.layer), bound)
            elif len(infos) == len(modules):
                for info, stored in zip(infos, modules, strict=True):
                    if info.transposed == stored.info.transposed and stored.has("weight"):
                        self.respelled |= dict.fromkeys(self._names(info.spellings, bound.layer), stored.label())
                    elif info.spellings == stored.info.spellings and isinstance(bound.first.content, Plain):
                        self.either_way.add(stored.label())

    def _names(self, spellings: Iterable[str], layer: int | None) -> Iterator[str]:
        for spelling in spellings:
            name = fill_layer(spelling, layer)
            yield name
            if name.startswith(self.roots[0]):
                yield from (root + name.removeprefix(self.roots[0]) for root in self.roots)


class IncomingNames:
    """The tensors of one update."""

    def __init__(self, spellings: Spellings, ignore: Iterable[str]) -> None:
        self._spellings, self._base = spellings, spellings.base
        self._is_left_out, self._is_spare = any_of(ignore), any_of(spellings.ignored)
        #: What the trainer's own module puts before every name.
        self.prefix = ""
        self._seen: set[str] = set()
        #: Of each tied tensor: its checksum if its memory may be reused, and otherwise where it is.
        self._tied: dict[str, bytes | StoredTensor] = {}

    def accept(self, given: Checkpoint) -> dict[str, StoredTensor]:
        """The given tensors under the base's names, checked against its headers."""
        wanted = {name: tensor for name, tensor in given.tensors.items() if not self._is_left_out(name)}
        if not self._seen:
            self.prefix = self._common_prefix(wanted)
        accepted = {}
        problems = Problems()
        for name, tensor in wanted.items():
            with problems.collect():
                if isinstance(tensor.storage, Pieces):
                    raise CheckpointError(f"{name} is in several files of {given.name}: keep one")
                for part in self._translated(tensor, given.name):
                    if self._is_new(part):
                        accepted[part.name] = part
        problems.raise_any()
        return accepted

    def _common_prefix(self, given: Mapping[str, object]) -> str:
        """As in a first load: what precedes the model's root in every name, unless the base has such a module."""
        spellings, roots = self._spellings, tuple(filter(None, self._spellings.roots))
        for name in (name for name in given if not spellings.knows(name) and not self._is_spare(name)):
            for outer in _prefixes(name):
                inner = clean_name(name.removeprefix(outer))
                if inner.startswith(roots) and spellings.knows(inner) and all(n.startswith(outer) for n in given):
                    is_own_module = outer not in roots and any(own.startswith(outer) for own in self._base)
                    return "" if is_own_module else outer
        usual = self._base.dropped_prefix
        return usual if all(name.startswith(usual) and not spellings.knows(name) for name in given) else ""

    def _translated(self, tensor: StoredTensor, source: str) -> Iterator[StoredTensor]:
        spellings, name = self._spellings, tensor.name
        if not spellings.knows(name):
            name = clean_name(name.removeprefix(self.prefix))
        if self._is_left_out(name):
            return
        if name in self._base.tensors or name in spellings.respelled:
            own = self._base.tensors[name if name in self._base.tensors else spellings.respelled[name]]
            is_turned = own.name in spellings.either_way and tensor.shape != own.shape
            yield _transposed(tensor, own) if is_turned else tensor._replace(name=own.name)
        elif name in spellings.stacked:
            yield from _unstacked(spellings.stacked[name], tensor)
        elif tensor.name.startswith(PEFT_PREFIX) and (".base_layer." in name or ".lora_" in name):
            raise peft_state_refusal(source)
        elif not self._is_spare(name):
            raise self._unknown(tensor.name)

    def _unknown(self, name: str) -> CheckpointError:
        prefix = next((outer for outer in _prefixes(name) if name.removeprefix(outer) in self._base.tensors), None)
        hint = f" (it is one without the prefix {prefix!r})" if prefix else did_you_mean(name, self._base.tensors)
        return CheckpointError(
            f"{name} is not a tensor of the loaded model{hint}: use the names of its checkpoint, or list it in ignore="
        )

    def _is_new(self, tensor: StoredTensor) -> bool:
        name, old = tensor.name, self._base.tensors[tensor.name]
        if name in self._spellings.read_early or isinstance(old.storage, Pieces):
            why = "is stored in pieces" if isinstance(old.storage, Pieces) else "describes its module's format"
            raise CheckpointError(
                f"{name} {why}, so it cannot come in a stream or a partial update: pass a complete source"
            )
        converts = tensor.dtype == old.dtype or (is_ordinary_float(tensor.dtype) and is_ordinary_float(old.dtype))
        if tensor.shape != old.shape or not converts:
            raise CheckpointError(
                f"{name} is {list(tensor.shape)} {tensor.dtype}, but the loaded model's is {list(old.shape)} "
                f"{old.dtype}: pass the full tensor, not a rank's share, in the form that the checkpoint has"
            )
        is_tied = name in self._spellings.tied
        if name not in self._seen:
            self._seen.add(name)
            if is_tied:
                self._tied[name] = _checksum(tensor) if isinstance(tensor.storage, torch.Tensor) else tensor
            return True
        if not is_tied or not _has_values_of(tensor, self._tied[name]):
            why = "is tied to another tensor that came with other values" if is_tied else "came twice"
            raise CheckpointError(f"{name} {why}: pass it once")
        return False


def _prefixes(name: str) -> Iterator[str]:
    return (name[: n + 1] for n, character in enumerate(name) if character == ".")


def _has_values_of(tensor: StoredTensor, first: bytes | StoredTensor) -> bool:
    if isinstance(first, bytes):
        return _checksum(tensor) == first
    # A sender lists tied tensors in one place, and then nothing needs to be fetched.
    is_one = not isinstance(tensor.storage, torch.Tensor) and tensor == first
    return is_one or _checksum(tensor) == _checksum(first)


def _checksum(tensor: StoredTensor) -> bytes:
    if isinstance(tensor.storage, torch.Tensor):
        return checksum(tensor.storage)
    return checksum(Executor().tensors([Lazy.stored(tensor)], torch.device("cpu"))[0])


def _transposed(tensor: StoredTensor, own: StoredTensor) -> StoredTensor:
    """`tensor` in the orientation of the base's `own`, if that makes it fit."""
    if tensor.shape != (*own.shape[:-2], own.shape[-1], own.shape[-2]):
        return tensor._replace(name=own.name)
    if isinstance(tensor.storage, torch.Tensor):
        return in_memory(tensor.storage.mT, own.name)
    return patchwork(own.name, Lazy.stored(tensor).transposed())


def _unstacked(bound: Bound, stack: StoredTensor) -> Iterator[StoredTensor]:
    names = [[own for module in experts for own in module.stored.own_names()] for experts in bound.parts]
    rows = [experts[0].content.shape[1] for experts in bound.parts]
    if stack.shape[:2] != (len(names[0]), sum(rows)) or not bound.first.stored.has("weight"):
        raise CheckpointError(
            f"{stack.name} is {list(stack.shape)}, but the loaded model has {len(names[0])} experts of {sum(rows)} "
            "rows: pass the full tensor, in the form that the checkpoint has"
        )
    start = 0
    for count, part_names in zip(rows, names, strict=True):
        if isinstance(stack.storage, torch.Tensor):
            yield from map(in_memory, stack.storage.narrow(1, start, count).unbind(), part_names)
        else:
            part = Lazy.stored(stack).narrow(1, start, start + count)
            yield from (patchwork(name, part.element(expert)) for expert, name in enumerate(part_names))
        start += count
