"""What huggingface_hub's cache holds of one repository, and the notes that weightlib keeps beside it.

The notes are a commit's file listing and the headers of files that were never downloaded. With them, a
rank that fetched only its own files can start again offline. A commit never changes, so they never go stale.
"""

import base64
import contextlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants, errors, get_cached_repo_tree

from weightlib.lazy.storage import Handle, Storage

COMMIT = re.compile(r"[0-9a-f]{40}")


class Listed(NamedTuple):
    size: int
    sha256: str | None = None


class RepoCache:
    def __init__(self, repo: str) -> None:
        self._repo = repo
        self.root = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.root / "snapshots" / commit

    def files(self, commit: str) -> dict[str, Listed]:
        """The files that have been downloaded."""
        snapshot = self.snapshot(commit)
        paths = (path for path in snapshot.rglob("*") if path.is_file())
        return {path.relative_to(snapshot).as_posix(): Listed(path.stat().st_size) for path in paths}

    def tree(self, commit: str) -> dict[str, Listed] | None:
        """All of the commit's files, if `snapshot_download` has left their listing."""
        try:
            files = get_cached_repo_tree(self._repo, revision=commit, cache_dir=self.root.parent)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path: Listed(file.size) for file in files}

    def may_exist(self, commit: str, path: str) -> bool:
        """False if huggingface_hub has recorded that the commit has no such file."""
        tree = self.tree(commit)
        return path in tree if tree is not None else not (self.root / ".no_exist" / commit / path).exists()

    def commit_of(self, revision: str) -> str | None:
        """What `revision` meant when it was last resolved."""
        if not COMMIT.fullmatch(revision):
            with contextlib.suppress(OSError, ValueError):
                revision = (self.root / "refs" / revision).read_text().strip()
        return revision if COMMIT.fullmatch(revision) else None

    def record_commit(self, revision: str, commit: str) -> None:
        """huggingface_hub does this itself, but not for downloads that name the commit."""
        if self.commit_of(revision) != commit and ".." not in revision and not os.path.isabs(revision):
            _write(self.root / "refs" / revision, commit)

    def read_note(self, commit: str, name: str) -> dict[str, Any]:
        try:
            note = json.loads(self._note(commit, name).read_bytes())
        except (OSError, ValueError):
            return {}
        return note if isinstance(note, dict) else {}

    def write_note(self, commit: str, name: str, note: dict[str, Any]) -> None:
        _write(self._note(commit, name), json.dumps(note))

    def _note(self, commit: str, name: str) -> Path:
        return self.root / ".weightlib" / commit / f"{name}.json"


class NotedHandle(Handle):
    """Reads a file's header from the notes, or else from the file, adding to the notes."""

    def __init__(self, file: Storage, cache: RepoCache, commit: str, filename: str) -> None:
        self._file, self._cache, self._key = file, cache, (commit, f"headers/{filename}")
        self._ranges = cache.read_note(*self._key)
        self._added = False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        key = f"{offset}+{len(buffer)}"
        with contextlib.suppress(KeyError, ValueError, TypeError):
            buffer[:] = base64.b64decode(self._ranges[key], validate=True)
            return
        with contextlib.closing(self._file.open()) as handle:
            handle.read_into(offset, buffer)
        self._ranges[key], self._added = base64.b64encode(buffer).decode(), True

    def close(self) -> None:
        if self._added:
            self._cache.write_note(*self._key, self._ranges)


def _write(path: Path, text: str) -> None:
    """Other ranks read at the same time. A cache that is read-only only loses a shortcut."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(text)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
