"""Decides what kind of place a source names."""

import os
import re
from urllib.parse import unquote

from weightlib.checkpoint.discovery import weights_suffixes
from weightlib.checkpoint.places.folder import Folder
from weightlib.checkpoint.places.local import LocalFolder, no_such_path
from weightlib.errors import CheckpointError, did_you_mean
from weightlib.registry import claimants, most_specific, registered

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_MODEL_URL = re.compile(r"hf://(?!datasets/|spaces/|buckets/)")


def open_folder(source: str | os.PathLike[str], revision: str | None = None) -> tuple[Folder, str | None]:
    """The folder that `source` names, and the file's name too if it names one file."""
    text = os.fsdecode(source)
    if not text:
        raise CheckpointError("the source is an empty string. Pass a folder, a file, a Hub id or a URL")
    if text.startswith("file://"):
        return LocalFolder.locate(_path_of_file_url(text), revision)
    if not (isinstance(source, str) or "://" in text) or os.path.lexists(os.path.expanduser(text)):
        return LocalFolder.locate(text, revision)
    return _kind(text, revision).locate(text, revision)


def _kind(source: str, revision: str | None) -> type[Folder]:
    # A subclass that only inherits `claims` is no rival to its parent.
    if claims := claimants((kind for kind in registered(Folder) if "claims" in vars(kind)), "claims", source):
        return most_specific(claims, "the same source")
    # Each is imported only when needed, since their libraries are slow to import.
    hub_id = _is_hub_id(source) and (revision is not None or not _is_near_local_path(source))
    if hub_id or _HUB_MODEL_URL.match(source):
        from weightlib.checkpoint.places.hub import HubFolder

        return HubFolder
    if source.startswith(("http://", "https://")):
        from weightlib.checkpoint.places.web import WebFolder

        return WebFolder
    if "://" in source:
        from weightlib.checkpoint.places.remote import FsspecFolder

        return FsspecFolder
    if _is_hub_id(source):
        raise CheckpointError(
            f"{no_such_path(source)}. If you meant a Hub id, also pass revision='main' (for an adapter, to Adapter), "
            "or write it as hf://OWNER/NAME"
        )
    return LocalFolder


def _path_of_file_url(url: str) -> str:
    """fsspec writes the path as it is, and browsers and `Path.as_uri` escape it."""
    path = url.removeprefix("file://")
    return path if os.path.lexists(path) else unquote(path)


def _is_hub_id(source: str) -> bool:
    return _HUB_ID.fullmatch(source) is not None and not source.endswith((*weights_suffixes(), ".json"))


def _is_near_local_path(source: str) -> bool:
    """`models/lama` beside a folder `models`, or `modle` beside `model`, must not reach the network."""
    if owner := os.path.dirname(source):
        return os.path.isdir(owner)
    try:
        return bool(did_you_mean(source, filter(os.path.isdir, os.listdir())))
    except OSError:
        return False
