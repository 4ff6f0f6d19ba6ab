"""Tells whether a written file still stands for its inputs, which a job's sizes and dates cannot."""

import hashlib
import json
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from weightlib.checkpoint import Checkpoint, Storage
from weightlib.checkpoint.places.local import LocalFile
from weightlib.planner.manifest import FileRecord
from weightlib.tools.files import digest_of

#: Makes one file's bytes, when the file's turn comes.
Contents = Callable[[], Iterator[bytes | torch.Tensor]]


class _Stamp(NamedTuple):
    #: Of what every copy of the source has in common: its side files, and samples of its weights.
    portable: str
    host: str
    #: Of what any write to these very files changes.
    exact: str


class Inputs:
    """A file with the present stamp is current. Any other is made again in memory, and compared by its checksum.

    So a source that was only touched or copied keeps its output, and so does an output that has no stamps.
    """

    def __init__(self, checkpoint: Checkpoint, makers: Mapping[str, Contents], companions: Iterable[str]) -> None:
        """`makers` has every file of the output. `companions` names the small ones, such as the tokenizer's."""
        self._makers = makers
        self._verdicts: dict[tuple[str, str | None], bool] = {}
        folder, files = checkpoint.folder, checkpoint.files
        copies = {} if checkpoint.revision else {name: digest_of(makers[name]()) for name in companions}
        sides = [folder and folder.documents, copies]
        # The job has the commit that pins a repository's files, and the checksum of tensors in memory.
        loose = () if checkpoint.revision else files
        samples = [file.sample.hex() if isinstance(file, LocalFile) and file.sample else None for file in loose]
        self._stamp = _Stamp(_short([sides, samples]), _short(socket.gethostname()), _short([*map(_state, loose)]))

    @property
    def stamp(self) -> str:
        return "-".join(self._stamp)

    def casts_doubt_on(self, record: FileRecord) -> bool:
        """Whether the file was made from inputs that surely differed, though perhaps not where it matters."""
        return record.inputs is not None and not record.inputs.startswith(self._stamp.portable)

    def would_give(self, filename: str, record: FileRecord, trust_other_hosts: bool = False) -> bool:
        """Another host may have a copy of the source of its own, which only it can vouch for."""
        portable, host, exact = _Stamp(*f"{record.inputs or ''}--".split("-")[:3])
        is_vouched_for = exact == self._stamp.exact or (trust_other_hosts and host != self._stamp.host)
        if portable == self._stamp.portable and is_vouched_for:
            return True
        if (key := (filename, record.sha256)) not in self._verdicts:
            self._verdicts[key] = digest_of(self._makers[filename]()) == record.sha256
        return self._verdicts[key]


def _state(file: Storage) -> object:
    """A file that tells no version matches no earlier stamp."""
    return file.identity if isinstance(file, LocalFile) else file.version or uuid.uuid4().hex


def _short(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
