"""Decides what kind of place a source names."""

import os
import re
from urllib.parse import unquote

from weightlib.checkpoint.discovery import WEIGHTS_SUFFIXES
from weightlib.checkpoint.folder import Folder
from weightlib.checkpoint.local import LocalFolder, no_such_path
from weightlib.errors import CheckpointError, DeclarationError, did_you_mean
from weightlib.plugins import load_plugins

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
    load_plugins()
    claims = [kind for kind in Folder._registry if kind.claims(source)]
    claims = [kind for kind in claims if not any(other is not kind and issubclass(other, kind) for other in claims)]
    if len(claims) > 1:
        names = " and ".join(f"{kind.__module__}.{kind.__qualname__}" for kind in claims)
        raise DeclarationError(f"{names} all claim the same source. Uninstall one, or narrow its claims()")
    if claims:
        return claims[0]
    # Each is imported only when needed, since their libraries are slow to import.
    hub_id = _is_hub_id(source) and (revision is not None or not _is_near_local_path(source))
    if hub_id or _HUB_MODEL_URL.match(source):
        from weightlib.checkpoint.hub import HubFolder

        return HubFolder
    if source.startswith(("http://", "https://")):
        from weightlib.checkpoint.web import WebFolder

        return WebFolder
    if "://" in source:
        from weightlib.checkpoint.remote import FsspecFolder

        return FsspecFolder
    if _is_hub_id(source):
        raise CheckpointError(f"{no_such_path(source)}. If you meant a Hub id, also pass revision='main'")
    return LocalFolder


def _path_of_file_url(url: str) -> str:
    """fsspec writes the path as it is, and browsers and `Path.as_uri` escape it."""
    path = url.removeprefix("file://")
    return path if os.path.lexists(path) else unquote(path)


def _is_hub_id(source: str) -> bool:
    return _HUB_ID.fullmatch(source) is not None and not source.endswith((*WEIGHTS_SUFFIXES, ".json"))


def _is_near_local_path(source: str) -> bool:
    """`models/lama` beside a folder `models`, or `modle` beside `model`, must not reach the network."""
    if owner := os.path.dirname(source):
        return os.path.isdir(owner)
    try:
        return bool(did_you_mean(source, filter(os.path.isdir, os.listdir())))
    except OSError:
        return False
