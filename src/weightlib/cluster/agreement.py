"""Checks that ranks have the same files and options, before any of them trusts another's bytes."""

import contextlib
import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from weightlib.checkpoint import Checkpoint, Storage, StoredTensor
from weightlib.checkpoint.places.local import LocalFile
from weightlib.cluster.channel import Channel
from weightlib.errors import AdapterError, CheckpointError, ConfigError, ReadError, WeightlibError
from weightlib.lazy.storage import read_bytes
from weightlib.options import LoadConfig
from weightlib.runtime.handles import Handles
from weightlib.runtime.workers import run_in_threads

#: A rank's own affair, or compared by what they lead to.
_FREE_OPTIONS = {"device", "reader", "compute", "progress", "lora", "revision"}
_SAMPLED_TENSORS = 256
_SAMPLE_BYTES = 64
_SAMPLING_THREADS = 16

#: An adapter's files, and whatever else decides what it does, such as its config and weight, as JSON values.
AdapterFacts: TypeAlias = tuple[Checkpoint, object]
#: The size and checksum of each file of a pre-sharded folder, of which a rank opens only its own.
Listing: TypeAlias = Mapping[str, tuple[int, str | None]]


class _Subject(NamedTuple):
    label: str
    checkpoint: Checkpoint
    settings: object
    error: type[WeightlibError]


def agree(
    channel: Channel,
    checkpoint: Checkpoint,
    options: LoadConfig,
    adapters: Sequence[AdapterFacts],
    listing: Listing | None,
) -> Sequence[Storage | int]:
    """Collective. Returns the files in an order that all ranks share, with a size for one that only others have."""
    stated = options.model_dump(mode="json", exclude=_FREE_OPTIONS)
    stated = {name: value for name, value in stated.items() if not name.endswith("_rank")}
    stated |= {"the number of adapters": len(adapters), "whether the source is pre-sharded": listing is not None}
    by_rank = channel.gather_json("agree on options", stated)
    if differences := list(_option_differences(channel, by_rank)):
        raise channel.refuse(ConfigError(*differences))

    config = checkpoint.config.raw if checkpoint.config else {}
    # transformers notes the path that it loaded from under such a key.
    config = {key: value for key, value in config.items() if not key.startswith("_")}
    subjects = [_Subject("checkpoint", checkpoint, config, CheckpointError)]
    if listing is not None:
        return _agree_on_shares(channel, subjects[0], listing)
    subjects += [_Subject("adapter", files, settings, AdapterError) for files, settings in adapters]
    return [file for subject in subjects for file in _agree_on(channel, subject)]


def _option_differences(channel: Channel, by_rank: Sequence[Mapping[str, object]]) -> Iterator[str]:
    for name in by_rank[0]:
        agreeing = _ranks_by_value([json.dumps(options.get(name), sort_keys=True) for options in by_rank])
        if len(agreeing) > 1:
            values = "; ".join(f"{value} on {channel.name(ranks)}" for value, ranks in agreeing.items())
            yield f"the ranks disagree on {name}: {values}. Give every rank of the group the same options"


def _agree_on(channel: Channel, subject: _Subject) -> Sequence[Storage]:
    checkpoint = subject.checkpoint
    places = {id(file): n for n, file in enumerate(checkpoint.files)}
    tensors = [checkpoint[name] for name in sorted(checkpoint)]
    facts = {
        "revision": checkpoint.revision,
        "config": subject.settings,
        "tensor names, shapes or dtypes": [(t.name, t.shape, str(t.dtype)) for t in tensors],
        "files": [
            [file.size for file in checkpoint.files],
            [(places.get(id(t.storage)), t.offset, t.strides) for t in tensors if isinstance(t.storage, Storage)],
        ],
    }
    names, identities = zip(*channel.gather_json("locate", [checkpoint.name, _identity(checkpoint)]), strict=True)
    _compare(channel, subject, names, facts)
    # Two steps of one training run have the same headers, and mixing them would go unnoticed.
    if checkpoint.files and (None in identities or len(set(identities)) > 1):
        # A reload may have no use for files that are gone by now. If it has, reading them raises.
        if not all(channel.gather_json("check files", _is_intact(checkpoint))):
            return ()
        _compare(channel, subject, names, {"values": _sample([t for t in tensors if id(t.storage) in places])})
    return checkpoint.files


def _agree_on_shares(channel: Channel, subject: _Subject, listing: Listing) -> list[Storage | int]:
    checkpoint = subject.checkpoint
    own = dict(zip(checkpoint.filenames, checkpoint.files, strict=True))
    if odd := [file.name for filename, file in own.items() if file.size != listing[filename][0]]:
        raise CheckpointError(f"{odd[0]} is not of the size that its manifest says: copy the whole folder again")
    names = channel.gather_json("locate", checkpoint.name)
    _compare(channel, subject, names, {"config": subject.settings, "checksums": listing})
    return [own.get(filename, size) for filename, (size, _) in sorted(listing.items())]


def _compare(channel: Channel, subject: _Subject, names: Sequence[str], facts: Mapping[str, object]) -> None:
    by_rank = channel.gather_json("compare", {what: _digest(fact) for what, fact in facts.items()})
    for what in facts:
        agreeing = _ranks_by_value([digests[what] for digests in by_rank]).values()
        if len(agreeing) > 1:
            sides = "; ".join(f"{names[ranks[0]]} on {channel.name(ranks)}" for ranks in agreeing)
            raise channel.refuse(
                subject.error(
                    f"the ranks' {subject.label}s differ in their {what}: {sides}. "
                    f"Give every rank of the group the same {subject.label}, and do not write to it meanwhile"
                )
            )


def _identity(checkpoint: Checkpoint) -> str | None:
    """Equal on two ranks only if they have the very same files. `None` if there is no telling."""
    if checkpoint.revision is not None:
        return _digest([checkpoint.revision, checkpoint.filenames])
    local = [(file.path, file.identity) for file in checkpoint.files if isinstance(file, LocalFile)]
    return _digest(local) if len(local) == len(checkpoint.files) else None


def _is_intact(checkpoint: Checkpoint) -> bool:
    try:
        for file in checkpoint.files:
            if isinstance(file, LocalFile):
                file.check_unchanged()
    except ReadError:
        return False
    return True


def _sample(tensors: Sequence[StoredTensor]) -> dict[str, str]:
    """A few bytes from the middle of many tensors."""
    stored = [t for t in tensors if t.nbytes]
    chosen = random.Random(0).sample(stored, min(len(stored), _SAMPLED_TENSORS))
    samples: dict[str, str] = {}

    def read(tensor: StoredTensor) -> None:
        assert isinstance(tensor.storage, Storage)
        # A strided tensor may repeat its elements, and so take less room than `nbytes`.
        size = tensor.nbytes if tensor.strides is None else tensor.dtype.itemsize
        count = min(size, _SAMPLE_BYTES)
        with handles.of(tensor.storage) as handle:
            samples[tensor.name] = read_bytes(handle, tensor.offset + (size - count) // 2, count).hex()

    with contextlib.closing(Handles()) as handles:
        run_in_threads(read, chosen, _SAMPLING_THREADS)
    return samples


def _ranks_by_value(values: Sequence[str]) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return ranks


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
