"""Decides what kind of place a source names."""

import os
import re
from urllib.parse import unquote

from weightlib.checkpoint.discovery import WEIGHTS_SUFFIXES
from weightlib.checkpoint.folder import Folder
from weightlib.checkpoint.local import LocalFolder
from weightlib.errors import CheckpointError, DeclarationError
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
    return _kind(text).locate(text, revision)


def _kind(source: str) -> type[Folder]:
    load_plugins()
    claims = [kind for kind in Folder.registry if kind.claims(source)]
    claims = [
        kind for kind in claims if not any(other is not kind and issubclass(other, kind) for other in claims)
    ]
    if len(claims) > 1:
        names = " and ".join(f"{kind.__module__}.{kind.__qualname__}" for kind in claims)
        raise DeclarationError(f"{names} all claim the same source. Uninstall one, or narrow its claims()")
    if claims:
        return claims[0]
    # Each is imported only when needed, since their libraries are slow to import.
    if _is_hub_id(source) or _HUB_MODEL_URL.match(source):
        from weightlib.checkpoint.hub import HubFolder

        return HubFolder
    if source.startswith(("http://", "https://")):
        from weightlib.checkpoint.web import WebFolder

        return WebFolder
    if "://" in source:
        from weightlib.checkpoint.remote import FsspecFolder

        return FsspecFolder
    return LocalFolder


def _path_of_file_url(url: str) -> str:
    """fsspec writes the path as it is, and browsers and `Path.as_uri` escape it."""
    path = url.removeprefix("file://")
    return path if os.path.lexists(path) else unquote(path)


def _is_hub_id(source: str) -> bool:
    """`models/lama` is a mistyped path where a folder `models` exists, and never reaches the network."""
    return (
        _HUB_ID.fullmatch(source) is not None
        and not source.endswith((*WEIGHTS_SUFFIXES, ".json"))
        and not os.path.isdir(os.path.dirname(source))
    )
