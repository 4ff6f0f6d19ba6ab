"""Matches a trainer's tensors, which come a few at a time, with the names of the last complete source."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from weightlib.checkpoint import Checkpoint, StoredTensor
from weightlib.checkpoint.wrappers import PEFT_PREFIX, clean_name, peft_state_refusal
from weightlib.errors import CheckpointError, Problems, did_you_mean
from weightlib.lazy.storage import Pieces
from weightlib.lazy.tensor import Lazy
from weightlib.loading.borrowed import checksum
from weightlib.loading.stored_forms import FormTensor, Regrouping, form_tensors
from weightlib.planner.planner import Planner
from weightlib.runtime.executor import Executor
from weightlib.weights.contents import can_cast
from weightlib.weights.names import EXPERT, any_of

_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,5})(?=\.|$)")


class Spellings:
    """A trainer may have a weight under any name and in any form that is declared, or repeat a tied tensor."""

    def __init__(self, base: Checkpoint, planner: Planner | None) -> None:
        """`planner` has the base's weights, unless they are loaded as stored."""
        family = planner.family if planner else None
        self.base = base
        self.roots = family.roots if family else ("",)
        self.ignored = list(family.ignored()) if family else []
        self.read_early = set(planner.names.read_early) if planner else set()
        #: The tensors that stand for two tied names.
        self.tied: set[str] = set()
        #: By name, which may hold `{expert_id}`.
        self._forms: dict[str, list[FormTensor]] = {}
        for bound in planner.bound if planner else ():
            self.tied.update(name for experts in bound.parts if (name := experts[0].stored.borrowed_from))
            for tensor in form_tensors(bound):
                if tensor.loaded.has("weight") or not tensor.differs_only_in_name:
                    for name in tensor.names(self.roots):
                        self._forms.setdefault(name, []).append(tensor)

    def knows(self, name: str) -> bool:
        return name in self.base.tensors or bool(self.forms_of(name)[0])

    def forms_of(self, name: str) -> tuple[Sequence[FormTensor], int]:
        """What is declared under this name, and the expert's number in it, or else 0."""
        if name in self._forms and EXPERT not in name:
            return self._forms[name], 0
        for number in _NUMBER.finditer(name):
            found = self._forms.get(name[: number.start()] + EXPERT + name[number.end() :])
            if found and int(number[0]) < found[0].bound.first.axes[0].extent:
                return found, int(number[0])
        return (), 0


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
        self._regrouping = Regrouping()

    def accept(self, given: Checkpoint, *, more_follow: bool = False) -> dict[str, StoredTensor]:
        """The given tensors under the base's names and in its forms, checked against its headers.

        If `more_follow`, pieces of a tensor wait for the rest of it, and `check_complete` must end the update.
        """
        wanted = {name: tensor for name, tensor in given.tensors.items() if not self._is_left_out(name)}
        if not self._seen:
            self.prefix = self._common_prefix(wanted)
        accepted = {}
        problems = Problems()
        for name, tensor in wanted.items():
            with problems.collect():
                if isinstance(tensor.storage, Pieces):
                    raise CheckpointError(f"{name} is in several files of {given.name}: keep one")
                for part in self._translated(tensor, given.name, more_follow):
                    if self._is_new(part):
                        accepted[part.name] = part
        problems.raise_any()
        if not more_follow:
            self.check_complete()
        return accepted

    def check_complete(self) -> None:
        self._regrouping.check_complete()

    def _common_prefix(self, given: Mapping[str, object]) -> str:
        """As in a first load: what precedes the model's root in every name, unless the base has such a module."""
        spellings, roots = self._spellings, tuple(filter(None, self._spellings.roots))
        for name in (name for name in given if not spellings.knows(name) and not self._is_spare(name)):
            for outer in prefixes_of(name):
                inner = clean_name(name.removeprefix(outer))
                if inner.startswith(roots) and spellings.knows(inner) and all(n.startswith(outer) for n in given):
                    is_own_module = outer not in roots and any(own.startswith(outer) for own in self._base)
                    return "" if is_own_module else outer
        usual = self._base.dropped_prefix
        return usual if all(name.startswith(usual) and not spellings.knows(name) for name in given) else ""

    def _translated(self, tensor: StoredTensor, source: str, more_follow: bool) -> Iterator[StoredTensor]:
        spellings, name = self._spellings, tensor.name
        if not spellings.knows(name):
            name = clean_name(name.removeprefix(self.prefix))
        if self._is_left_out(name):
            return
        own = self._base.tensors.get(name)
        forms, expert = ((), 0) if own is not None and own.shape == tensor.shape else spellings.forms_of(name)
        # Forms of one name differ in orientation, which the shape shows.
        form = next((form for form in forms if form.shape == tensor.shape), forms[0] if forms else None)
        if own is not None and (form is None or form.shape != tensor.shape):
            yield tensor._replace(name=name)
        elif form is not None:
            yield from self._regrouping.add(form, tensor, expert, copy=more_follow)
        elif tensor.name.startswith(PEFT_PREFIX) and (".base_layer." in name or ".lora_" in name):
            raise peft_state_refusal(source)
        elif not self._is_spare(name):
            raise self._unknown(tensor.name)

    def _unknown(self, name: str) -> CheckpointError:
        prefix = next((outer for outer in prefixes_of(name) if name.removeprefix(outer) in self._base.tensors), None)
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
        if tensor.shape != old.shape or not can_cast(tensor.dtype, old.dtype):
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


def prefixes_of(name: str) -> Iterator[str]:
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
