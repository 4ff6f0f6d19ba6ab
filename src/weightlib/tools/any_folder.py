"""Opens any folder that the tools look at: a model, an adapter or a pre-sharded output."""

from typing import NamedTuple

from weightlib.checkpoint import Checkpoint, Folder, Presharded, Source, StoredTensor, open_adapter_files, open_source
from weightlib.checkpoint.discovery import IsAdapter
from weightlib.checkpoint.places.local import LocalFile


class Opened(NamedTuple):
    #: "model", "adapter" or "pre-sharded".
    kind: str
    #: `None` for a pre-sharded folder, which is not one checkpoint.
    checkpoint: Checkpoint | None
    folder: Folder | None


def open_any(source: Source, revision: str | None) -> Opened:
    try:
        opened = open_source(source, revision)
    except IsAdapter:
        checkpoint = open_adapter_files(source, revision)
        return Opened("adapter", checkpoint, checkpoint.folder)
    if isinstance(opened, Presharded):
        return Opened("pre-sharded", None, opened.folder)
    return Opened("model", opened, opened.folder)


def stored_pieces(checkpoint: Checkpoint) -> list[StoredTensor]:
    """Every tensor, or for one that several files hold, each file's piece."""
    return [piece for name, first in checkpoint.tensors.items() for piece in checkpoint.pieces.get(name, [first])]


def read_in_place(source: Source, checkpoint: Checkpoint) -> None:
    """Keep planning from downloading a Hub file for the few bytes of a format's settings, as bitsandbytes has."""
    if not isinstance(source, Checkpoint) and checkpoint.revision is not None:
        for file in checkpoint.files:
            if not isinstance(file, LocalFile):
                file.remote = True
