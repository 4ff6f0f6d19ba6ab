"""Compares an index with its shards. Tools drop tensors that few loads use, and leave the index as it was."""

from collections.abc import Mapping

from weightlib.checkpoint.containers.headers import Header
from weightlib.checkpoint.discovery import NUMBERED_SHARD, FileSet
from weightlib.checkpoint.places.folder import Folder
from weightlib.errors import CheckpointError, did_you_mean

_HINTED_PROBLEMS = 5


def lost_extras(folder: Folder, chosen: FileSet) -> dict[str, str]:
    """The files that the index lists beside its numbered shards, such as mtp.safetensors, and why they are missing."""
    extras = [name for name in chosen.filenames if not NUMBERED_SHARD.fullmatch(name)]
    if chosen.weight_map is None or len(chosen.filenames) == 1 or not extras:
        return {}
    lost = {}
    for filename in extras:
        try:
            if not folder.has(filename):
                folder.file(filename)
        except CheckpointError as error:
            lost[filename] = error.problems[0]
    return lost if len(lost) < len(chosen.filenames) else {}


def absent_tensors(
    folder: Folder, chosen: FileSet, headers: Mapping[str, Header], lost: Mapping[str, str]
) -> dict[str, str]:
    """What to say of each tensor that is listed and is in no shard. One in another shard is refused at once."""
    held = {filename: header.tensors for filename, header in headers.items()}
    absent: dict[str, str] = {}
    is_stale = False
    for key, filename in (chosen.weight_map or {}).items():
        if key in held.get(filename, ()):
            continue
        elsewhere = next((other for other in held if key in held[other]), None)
        is_stale |= elsewhere is not None
        if filename in lost:
            absent[key] = lost[filename]
            continue
        hint = f" (it is in {elsewhere})" if elsewhere else ""
        if not hint and len(absent) < _HINTED_PROBLEMS:
            hint = did_you_mean(key, held[filename])
        absent[key] = (
            f"{folder.path(str(chosen.index_name))} lists {key!r} in {filename}, which does not hold it{hint}. "
            "Download the index and its shards again, from one revision"
            + ("" if elsewhere else ". To load without the tensor, list it in ignore=")
        )
    if is_stale:
        raise CheckpointError(*dict.fromkeys(absent.values()))
    return absent
