"""Hugging Face Hub repositories, at one commit, through huggingface_hub's cache, tokens and offline mode."""

import contextlib
import logging
import re
import shlex
from collections.abc import Collection
from typing import Any, Self
from urllib.parse import quote, unquote

from huggingface_hub import HfApi, ResolvedRevision, constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id  # type: ignore[attr-defined]

from weightlib.checkpoint.discovery import INDEX_SUFFIX, weights_suffixes
from weightlib.checkpoint.places.folder import Folder
from weightlib.checkpoint.places.hub_cache import COMMIT, Listed, NotedHandle, RepoCache
from weightlib.checkpoint.places.hub_file import OFFLINE, HubFile, explain_failure
from weightlib.checkpoint.places.local import LocalFile, blob_checksum
from weightlib.checkpoint.places.retry import describe, is_transient, with_retries
from weightlib.errors import CheckpointError, ConfigError, did_you_mean, printable
from weightlib.lazy.storage import Handle, Storage

_log = logging.getLogger(__name__)

_URL = re.compile(r"hf://(?:models/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/?(.*)")
#: Where the cache can stand in for the Hub, no attempt starts after this many seconds.
_PATIENCE_IF_CACHED = 3.0


class HubFolder(Folder):
    """A Hub id, whose files are downloaded when needed, or an hf:// URL, whose files are read in place."""

    revision: str
    asked_revision: str

    def __init__(self, repo: str, revision: str | None, *, in_place: bool = False) -> None:
        self.repo = self.name = repo
        self.in_place = in_place
        self.cache = RepoCache(repo)
        self._prefix = ""
        self._reachable = not constants.HF_HUB_OFFLINE
        #: Whether the entries are only the files in the cache, and whether they lack the Hub's checksums.
        self._only_cached = self._lacks_checksums = False
        revision = revision or "main"
        self.asked_revision = str(revision)
        try:
            validate_repo_id(repo)
            self.revision = self._pinned(revision) or self._resolve(str(revision))
            self._entries = self._list()
        except Exception as cause:
            raise explain_failure(cause, repo, str(revision), CheckpointError) from None

    @classmethod
    def locate(cls, source: str, revision: str | None) -> tuple[Self, str | None]:
        if not source.startswith("hf://"):
            return cls(source, revision), None
        if not (match := _URL.fullmatch(source)):
            raise CheckpointError(f"{source} names no repository. Write hf://OWNER/NAME[@REVISION][/PATH]")
        repo, in_url, path = match[1], unquote(match[2] or ""), match[3].strip("/")
        if in_url and revision not in (None, in_url):
            raise ConfigError(f"{source} names a revision, and revision={revision!r} another. Leave one out")
        folder = cls(repo, revision or in_url, in_place=True)
        parent, _, filename = path.rpartition("/") if path in folder._entries else (path, "", "")
        folder._prefix, folder.name = f"{parent}/".lstrip("/"), f"hf://{repo}/{parent}".rstrip("/")
        return folder, filename or None

    def filenames(self) -> Collection[str]:
        if self._only_cached and not any(map(_describes_weights, self._names())):
            self._complete_listing(f"the weights file of {self.name}")
        return self._names()

    def has(self, filename: str) -> bool:
        return self._prefix + filename in self._entries

    def why_unknown(self, filename: str) -> str | None:
        if self._only_cached and self.cache.may_exist(self.revision, self._prefix + filename):
            return f"is not in the local cache, and {_why_cut_off()}"
        return None

    def refetch_hint(self, filename: str) -> str:
        path = self._prefix + filename
        if not (self.cache.snapshot(self.revision) / path).is_file():
            return ""
        command = f"hf download {self.repo} {shlex.quote(path)} --revision {self.revision} --force-download"
        return f". To replace the cached copy, run `{command}`"

    def file(self, filename: str) -> Storage:
        path = self._prefix + filename
        if path not in self._entries and self.why_unknown(filename):
            self._complete_listing(self.path(filename))
        if path not in self._entries:
            raise CheckpointError(
                f"{self.path(filename)} is missing at commit {self.revision}{did_you_mean(path, self._entries)}. "
                "Try another revision"
            )
        cached = self.cache.snapshot(self.revision) / path
        if cached.is_file():
            return LocalFile(cached)
        size = self._entries[path].size
        return HubFile(self.repo, self.revision, path, self.path(filename), size, in_place=self.in_place)

    def open_header(self, file: Storage) -> Handle:
        if isinstance(file, HubFile) and not self.in_place:
            return NotedHandle(file, self.cache, self.revision, file.path_in_repo)
        return file.open()

    def sha256(self, filename: str) -> str | None:
        if self._lacks_checksums:
            self._lacks_checksums = False
            self._entries = self._list_hub_if_quick() or self._entries
        path = self._prefix + filename
        entry = self._entries.get(path)
        return (entry.sha256 or blob_checksum(self.cache.snapshot(self.revision) / path)) if entry else None

    def _names(self) -> set[str]:
        inside = (path.removeprefix(self._prefix) for path in self._entries if path.startswith(self._prefix))
        return {name for name in inside if "/" not in name}

    def _pinned(self, revision: str) -> str | None:
        """The commit, if the caller has chosen it."""
        if isinstance(revision, ResolvedRevision):
            with contextlib.suppress(errors.RevisionResolutionError):
                # It comes back as it is, unless it was resolved for another repository.
                if HfApi().resolve_revision(self.repo, revision=revision, local_files_only=True) is revision:
                    return revision.resolved
        return str(revision) if COMMIT.fullmatch(revision) else None

    def _resolve(self, revision: str) -> str:
        known = self.cache.commit_of(revision)
        if known and not self._reachable:
            return known
        stands_in = known is not None and self._has_cached_weights(known)
        try:
            commit = with_retries(
                lambda: self._commit_on_hub(revision),
                attempts=3 if known else None,
                within=_PATIENCE_IF_CACHED if stands_in else None,
            )
        except Exception as cause:
            if not known or not is_transient(cause):
                raise
            self._reachable = False
            reason = printable(describe(cause))
            _log.warning("The Hub did not answer (%s): using %s at cached commit %s", reason, self.repo, known)
            return known
        if not COMMIT.fullmatch(commit):
            raise CheckpointError(f"the Hub named no commit for {self.repo}. Check HF_ENDPOINT")
        if not self.in_place:
            self.cache.record_commit(revision, commit)
        return commit

    def _has_cached_weights(self, commit: str) -> bool:
        return any(map(_describes_weights, self.cache.files(commit)))

    def _list(self) -> dict[str, Listed]:
        if noted := self.cache.read_note(self.revision, "listing"):
            return {path: Listed(*entry) for path, entry in noted.items()}
        if self._reachable and (tree := self.cache.tree(self.revision)):
            self._lacks_checksums = True
            return tree
        if not (cached := self.cache.files(self.revision)):
            return with_retries(self._list_hub)
        if self._reachable and (listed := self._list_hub_if_quick()):
            return listed
        self._only_cached = True
        return cached

    def _complete_listing(self, subject: str) -> None:
        """The cache has proved not to be enough, so the Hub is now worth waiting for."""
        if constants.HF_HUB_OFFLINE:
            raise CheckpointError(f"{subject} is not in the local cache, and {OFFLINE}")
        try:
            self._entries, self._only_cached = with_retries(self._list_hub), False
        except Exception as cause:
            raise explain_failure(cause, self.repo, self.revision, CheckpointError, subject) from None

    def _list_hub_if_quick(self) -> dict[str, Listed] | None:
        try:
            return with_retries(self._list_hub, attempts=2, within=_PATIENCE_IF_CACHED)
        except Exception as cause:
            if not is_transient(cause):
                raise explain_failure(cause, self.repo, self.revision, CheckpointError) from None
            return None

    def _list_hub(self) -> dict[str, Listed]:
        items = self._tree(self.revision)
        if items is None and self.asked_revision != self.revision:
            # Some mirrors list only branches. That is this commit's list, if the branch has not moved since.
            items = self._tree(self.asked_revision)
            if items is not None and self._commit_on_hub(self.asked_revision) != self.revision:
                items = None
        if items is None:
            raise CheckpointError(
                f"the server does not list the files of {self.repo} at commit {self.revision} (HTTP 404), so it "
                "may be an incomplete mirror. Check the id and HF_ENDPOINT, or pass a local copy's folder"
            )
        entries = {
            item["path"]: Listed(item["size"], (item.get("lfs") or {}).get("oid"))
            for item in items
            if item["type"] == "file"
        }
        if not self.in_place:
            self.cache.write_note(self.revision, "listing", entries)
        return entries

    def _tree(self, revision: str) -> list[dict[str, Any]] | None:
        """Not `list_repo_tree`, which waits for ever."""
        url: str | None = f"{HfApi().endpoint}/api/models/{self.repo}/tree/{quote(revision, safe='')}?recursive=true"
        items: list[dict[str, Any]] = []
        while url:
            reply = get_session().get(url, headers=build_hf_headers(), timeout=constants.HF_HUB_ETAG_TIMEOUT)
            # The Hub itself says whether it is the repository or the revision that it lacks.
            if reply.status_code == 404 and "X-Error-Code" not in reply.headers:
                return None
            hf_raise_for_status(reply)
            items += reply.json()
            url = reply.links.get("next", {}).get("url")
        return items

    def _commit_on_hub(self, revision: str) -> str:
        """Not `resolve_revision`, which neither retries nor times out."""
        return HfApi().model_info(self.repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha or ""


def _describes_weights(filename: str) -> bool:
    return filename.endswith((*weights_suffixes(), INDEX_SUFFIX))


def _why_cut_off() -> str:
    return OFFLINE if constants.HF_HUB_OFFLINE else "the Hub cannot be reached. Check the network, and load again"
