"""Hugging Face Hub repositories, at one commit, through huggingface_hub's cache, tokens and offline mode."""

import errno
import logging
import os
import re
from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple, Self
from urllib.parse import unquote

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from weightlib.checkpoint.places.folder import Folder
from weightlib.checkpoint.places.hub_cache import COMMIT, NotedHandle, RepoCache
from weightlib.checkpoint.places.local import LocalFile, no_such_path
from weightlib.checkpoint.places.ranges import TIMEOUT, Filler, RangedFile, RangeIgnored, range_header
from weightlib.checkpoint.places.retry import BadResponse, describe, is_transient, status_of, with_retries
from weightlib.errors import CheckpointError, ConfigError, ReadError, WeightlibError, did_you_mean
from weightlib.lazy.storage import Handle, Storage

_log = logging.getLogger(__name__)

_URL = re.compile(r"hf://(?:models/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/?(.*)")
_OFFLINE = "offline mode is on. Unset HF_HUB_OFFLINE, or fetch it first with `hf download`"
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class _Entry(NamedTuple):
    size: int
    sha256: str | None


class HubFolder(Folder):
    """A Hub id, whose files are downloaded when needed, or an hf:// URL, whose files are read in place."""

    revision: str

    def __init__(self, repo: str, revision: str | None, *, in_place: bool = False) -> None:
        self.repo = self.name = repo
        self.in_place = in_place
        self.cache = RepoCache(repo)
        self._prefix = ""
        self._reachable, self._only_cached = not constants.HF_HUB_OFFLINE, False
        self.asked_revision = revision = revision or "main"
        try:
            self.revision = self._resolve(revision)
            self._entries = self._list()
        except WeightlibError:
            raise
        except Exception as cause:
            raise _explain(cause, repo, revision, CheckpointError) from None
        if not in_place:
            self.cache.record_commit(revision, self.revision)

    @classmethod
    def locate(cls, source: str, revision: str | None) -> tuple[Self, str | None]:
        if not source.startswith("hf://"):
            return cls(source, revision), None
        if not (match := _URL.fullmatch(source)):
            raise CheckpointError(f"{source} names no repository. Write hf://OWNER/NAME[@REVISION][/PATH]")
        repo, in_url, path = match[1], unquote(match[2] or ""), match[3].strip("/")
        if in_url and revision not in (None, in_url):
            raise ConfigError(f"{source} names a revision, and revision={revision!r} another. Leave one out")
        folder = cls(repo, in_url or revision, in_place=True)
        parent, _, filename = path.rpartition("/") if path in folder._entries else (path, "", "")
        folder._prefix, folder.name = f"{parent}/".lstrip("/"), f"hf://{repo}/{parent}".rstrip("/")
        return folder, filename or None

    def filenames(self) -> Collection[str]:
        inside = (path.removeprefix(self._prefix) for path in self._entries if path.startswith(self._prefix))
        return {name for name in inside if "/" not in name}

    def has(self, filename: str) -> bool:
        return self._prefix + filename in self._entries

    def file(self, filename: str) -> Storage:
        path = self._prefix + filename
        cached = self.cache.snapshot(self.revision) / path
        if path in self._entries and cached.is_file():
            return LocalFile(cached)
        if path in self._entries:
            return HubFile(self, path, self.path(filename), self._entries[path].size)
        if self._only_cached:
            # The listing is the cache's, not the Hub's.
            reason = _OFFLINE if constants.HF_HUB_OFFLINE else "the Hub cannot be reached. Check the network"
            raise CheckpointError(f"{self.path(filename)} is not in the local cache, and {reason}")
        raise CheckpointError(
            f"{self.path(filename)} is missing at commit {self.revision}{did_you_mean(path, self._entries)}. "
            "Try another revision"
        )

    def open_header(self, file: Storage) -> Handle:
        if isinstance(file, HubFile) and not self.in_place:
            return NotedHandle(file, self.cache, self.revision, file.path_in_repo)
        return file.open()

    def sha256(self, filename: str) -> str | None:
        entry = self._entries.get(self._prefix + filename)
        return entry.sha256 if entry else None

    def _resolve(self, revision: str) -> str:
        if COMMIT.fullmatch(revision):
            return revision
        known = self.cache.commit_of(revision)
        if known and not self._reachable:
            return known
        try:
            # huggingface_hub does not retry this call.
            info = with_retries(
                lambda: HfApi().model_info(self.repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT),
                attempts=3 if known else None,
            )
        except Exception as cause:
            if not known or not is_transient(cause):
                raise
            self._reachable = False
            _log.warning("The Hub did not answer (%s): using %s at cached commit %s", describe(cause), self.repo, known)
            return known
        if not COMMIT.fullmatch(info.sha or ""):
            raise CheckpointError(f"the Hub named no commit for {self.repo}. Check HF_ENDPOINT")
        return str(info.sha)

    def _list(self) -> dict[str, _Entry]:
        if noted := self.cache.read_note(self.revision, "listing"):
            return {path: _Entry(*entry) for path, entry in noted.items()}
        snapshot = self.cache.snapshot(self.revision)
        if self._reachable or not snapshot.is_dir():
            try:
                # Not every version of huggingface_hub retries a listing.
                return with_retries(self._list_hub, attempts=1 if snapshot.is_dir() else None)
            except Exception as cause:
                if not (snapshot.is_dir() and is_transient(cause)):
                    raise
        self._only_cached = True
        return {
            path.relative_to(snapshot).as_posix(): _Entry(path.stat().st_size, _blob_checksum(str(path)))
            for path in snapshot.rglob("*")
            if path.is_file()
        }

    def _list_hub(self) -> dict[str, _Entry]:
        entries = {
            item.path: _Entry(item.size, item.lfs.sha256 if item.lfs else None)
            for item in HfApi().list_repo_tree(self.repo, revision=self.revision, recursive=True)
            if isinstance(item, RepoFile)
        }
        if not self.in_place:
            self.cache.write_note(self.revision, "listing", entries)
        return entries


class HubFile(RangedFile):
    """A file that is not cached. It is read by range until `prepare` downloads it."""

    def __init__(self, folder: HubFolder, path_in_repo: str, name: str, size: int) -> None:
        self.name, self.size, self.path_in_repo = name, size, path_in_repo
        self.remote = folder.in_place
        self._repo, self._commit = folder.repo, folder.revision
        self._local: LocalFile | None = None
        self._signed_url: str | None = None

    def prepare(self) -> None:
        if self.remote or self._local is not None:
            return
        try:
            local = LocalFile(with_retries(self._download))
        except WeightlibError:
            raise
        except Exception as cause:
            raise self.explain(cause) from None
        if local.size != self.size:
            raise ReadError(
                f"{local.name} has {local.size:,} bytes, but the Hub lists {self.size:,}. "
                "Delete it from the cache, and load again"
            )
        self._local = local

    def open(self) -> Handle:
        return self._local.open() if self._local else super().open()

    def check_unchanged(self) -> None:
        if self._local:
            self._local.check_unchanged()

    def fetch(self, offset: int, buffer: memoryview) -> None:
        try:
            self._request(offset, buffer)
        except RangeIgnored:
            if self.remote:
                raise
            self.prepare()
            with closing(self.open()) as handle:
                handle.read_into(offset, buffer)

    def explain(self, cause: Exception) -> WeightlibError:
        return _explain(cause, self._repo, self._commit, ReadError, self.name)

    def _download(self) -> str:
        """huggingface_hub retries its first question and resumes a cut download, but gives up on a 503."""
        try:
            return hf_hub_download(self._repo, self.path_in_repo, revision=self._commit)
        except errors.HfHubHTTPError:
            raise
        except Exception as cause:
            raise self.explain(cause) from None

    def _request(self, offset: int, buffer: memoryview) -> None:
        """The Hub limits how often it may be asked, so the address that it redirects to is used while it lasts."""
        signed = self._signed_url
        url = signed or hf_hub_url(self._repo, self.path_in_repo, revision=self._commit)
        headers = {"Range": range_header(offset, len(buffer)), "Accept-Encoding": "identity"}
        headers |= {} if signed else build_hf_headers()
        with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True) as reply:
            if signed and reply.status_code in (400, 401, 403, 404, 410):
                self._signed_url = None
                raise BadResponse("the file's signed address has expired")
            if reply.status_code >= 400:
                reply.read()
                hf_raise_for_status(reply)
            if reply.history and reply.url.netloc != reply.history[0].url.netloc:
                self._signed_url = str(reply.url)
            self.check_reply(reply.status_code, reply.headers, offset, len(buffer))
            filler = Filler(buffer)
            for chunk in reply.iter_bytes():
                filler.add(chunk)
            filler.finish()


def _blob_checksum(path: str) -> str | None:
    """The cache names a large file after its SHA-256."""
    target = os.path.basename(os.readlink(path)) if os.path.islink(path) else ""
    return target if re.fullmatch(r"[0-9a-f]{64}", target) else None


def _explain(
    cause: BaseException, repo: str, revision: str, error: type[WeightlibError], file: str | None = None
) -> WeightlibError:
    if isinstance(cause, errors.LocalEntryNotFoundError) and cause.__cause__:
        cause = cause.__cause__
    status, subject = status_of(cause), file or repo
    as_path = "" if file else f" If you meant a folder: {no_such_path(repo)}"
    if isinstance(cause, errors.GatedRepoError):
        return CheckpointError(f"{repo} is gated. Request access on its Hub page, then {_LOG_IN}")
    if isinstance(cause, errors.RevisionNotFoundError):
        return CheckpointError(f"{repo} has no revision {revision!r}. Pass a branch, tag or commit that it has")
    if isinstance(cause, errors.HFValidationError):
        return CheckpointError(no_such_path(repo))
    if isinstance(cause, errors.RepositoryNotFoundError) or (status == 404 and not file):
        return CheckpointError(f"{repo} was not found on the Hub, or is private. Check the id, or {_LOG_IN}.{as_path}")
    if status in (401, 403):
        return CheckpointError(
            f"the Hub refused access to {subject} (HTTP {status}). Check the id and the token's rights: "
            f"{_LOG_IN}.{as_path}"
        )
    if constants.HF_HUB_OFFLINE:
        return error(f"{subject} is not in the local cache, and {_OFFLINE}.{as_path}")
    if isinstance(cause, OSError) and (cause.filename or cause.errno in (errno.ENOSPC, errno.EDQUOT)):
        return error(f"{subject} cannot be written to the cache: {describe(cause)}. Free space, or set HF_HUB_CACHE")
    return error(
        f"{subject} is not in the local cache, and the Hub cannot be reached ({describe(cause)}). "
        f"Check the network, the proxy and HF_ENDPOINT.{as_path}"
    )
