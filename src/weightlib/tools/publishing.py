"""Uploads a folder to a branch of a Hub repository."""

import copy
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from weightlib.checkpoint.places.retry import describe, status_of, with_retries
from weightlib.errors import CheckpointError, ConfigError, WriteError
from weightlib.planner.presharded import read_manifest
from weightlib.ranks import process_rank
from weightlib.tools.any_folder import open_any

#: Left on the branch from another model, one of these would be read with the new files, or in their place.
_DESCRIBES_WEIGHTS = re.compile(
    r"[^/]*\.(safetensors|index\.json)|(pytorch_model|adapter_model|consolidated)[^/]*\.(bin|pth)"
    r"|(weightlib-\w+|params|(adapter_|quantize_|quantization_|quant_|hf_quant_)?config)\.json"
)
T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Published:
    """What `publish` did. `collection` is the collection's slug."""

    repo: str
    branch: str
    #: `None` in a process other than rank 0, which does nothing.
    commit: str | None = None
    files: tuple[str, ...] = ()
    #: Another model's weights and configs, which the commit took off the branch.
    removed: tuple[str, ...] = ()
    collection: str | None = None


def publish(
    folder: str | os.PathLike[str],
    repo: str,
    *,
    branch: str = "main",
    private: bool = True,
    collection: str | None = None,
    message: str = "Upload weights",
    rank: int | None = None,
    progress: bool = True,
) -> Published:
    """Upload a folder in one commit, making the repository and the branch if needed. It is safe to repeat.

    `collection` is a collection's slug, or the title of one of the owner's, which is made if needed.
    """
    if process_rank(rank):
        return Published(repo, branch)
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
    from huggingface_hub import utils as hub_utils

    files = _files(Path(os.path.expanduser(folder)))
    if not branch.strip():
        raise ConfigError("branch is empty: give a name, such as main")
    api = HfApi()
    repo = _ask(f"create {repo}", lambda: api.create_repo(repo, private=private, exist_ok=True)).repo_id
    if branch != "main":
        _ask(f"create the branch {branch!r} of {repo}", lambda: api.create_branch(repo, branch=branch, exist_ok=True))
    removed: list[str] = []
    # Each attempt takes copies: they share the hashes, and forget what the branch held before.
    additions = _ask(f"read {folder}", lambda: [CommitOperationAdd(name, path) for name, path in files.items()])

    def commit() -> str:
        present = api.list_repo_files(repo, revision=branch)
        stale = [name for name in present if name not in files and _DESCRIBES_WEIGHTS.fullmatch(name)]
        removed.extend(name for name in stale if name not in removed)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *map(copy.copy, additions),
            *map(CommitOperationDelete, stale),
        ]
        return str(api.create_commit(repo, operations, commit_message=message, revision=branch).oid)

    hide_bars = not (progress or hub_utils.are_progress_bars_disabled())  # type: ignore[attr-defined]
    try:
        if hide_bars:
            hub_utils.disable_progress_bars()  # type: ignore[attr-defined]
        head = _ask(f"upload to {repo}", commit)
    finally:
        if hide_bars:
            hub_utils.enable_progress_bars()  # type: ignore[attr-defined]

    slug = collection
    if collection is not None:
        if "/" not in collection:
            owner = repo.partition("/")[0]
            slug = _ask(
                f"create the collection {collection!r}",
                lambda: api.create_collection(collection, namespace=owner, private=private, exists_ok=True),
            ).slug
        _ask(f"add {repo} to {slug}", lambda: api.add_collection_item(str(slug), repo, "model", exists_ok=True))
    return Published(repo, branch, head, tuple(files), tuple(removed), slug)


def _files(folder: Path) -> dict[str, Path]:
    """Everything but hidden files, from a folder that can be loaded."""
    if not os.path.isdir(folder):
        raise ConfigError(f"{folder} is not a local folder: pass the folder that holds the model")
    opened = open_any(folder, None)
    if opened.checkpoint is None and opened.folder is not None:
        for name, record in read_manifest(opened.folder).files.items():
            if opened.folder.file(name).size != record.size:
                raise CheckpointError(f"{folder / name} is not of the size that its manifest says: shard again")
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return {name.as_posix(): folder / name for name in names if not any(p.startswith(".") for p in name.parts)}


def _ask(action: str, request: Callable[[], T]) -> T:
    log.info("asking to %s", action)
    try:
        return with_retries(request)
    except Exception as cause:
        status = status_of(cause)
        if status is None and isinstance(cause, ValueError):
            raise ConfigError(f"cannot {action}: {describe(cause)}") from None
        remedy = "Check the names and the network, then run the same command again"
        if status in (401, 403):
            remedy = "Log in with `hf auth login`, or set HF_TOKEN, with a token that may write there"
        raise WriteError(f"cannot {action}: {describe(cause)}. {remedy}") from None
