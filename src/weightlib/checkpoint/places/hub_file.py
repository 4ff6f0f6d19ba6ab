"""A file of a Hub repository that is not in the cache, and what the Hub's failures mean."""

import errno
import os
from contextlib import closing

from huggingface_hub import constants, errors, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from weightlib.checkpoint.places.local import LocalFile, no_such_path
from weightlib.checkpoint.places.ranges import TIMEOUT, Filler, RangedFile, RangeIgnored, range_header
from weightlib.checkpoint.places.retry import BadResponse, describe, status_of, with_retries
from weightlib.errors import CheckpointError, ReadError, WeightlibError
from weightlib.lazy.storage import Handle, read_bytes

OFFLINE = "offline mode is on. Unset HF_HUB_OFFLINE, or fetch it first with `hf download`"
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class HubFile(RangedFile):
    """A file that is not cached. It is read by range until `prepare` downloads it."""

    def __init__(self, repo: str, commit: str, path_in_repo: str, name: str, size: int, *, in_place: bool) -> None:
        self.name, self.size, self.path_in_repo = name, size, path_in_repo
        self.remote = in_place
        self._repo, self._commit = repo, commit
        self._local: LocalFile | None = None
        self._signed_url: str | None = None

    def prepare(self) -> None:
        if self.remote or self._local is not None:
            return
        try:
            local = LocalFile(with_retries(self._download))
        except Exception as cause:
            raise self.explain(cause) from None
        if local.size != self.size:
            raise ReadError(
                f"{local.name} has {local.size:,} bytes, but the Hub lists {self.size:,}. "
                f"Delete {os.path.realpath(local.path)}, and load again"
            )
        self._local = local

    def open(self) -> Handle:
        return self._local.open() if self._local else super().open()

    def check_unchanged(self) -> None:
        if self._local:
            self._local.check_unchanged()

    def fetch(self, offset: int, filler: Filler) -> None:
        try:
            self._request(offset, filler)
        except RangeIgnored:
            if self.remote:
                raise
            self.prepare()
            with closing(self.open()) as handle:
                filler.add(read_bytes(handle, offset, filler.count))

    def explain(self, cause: Exception) -> WeightlibError:
        return explain_failure(cause, self._repo, self._commit, ReadError, self.name)

    def _download(self) -> str:
        """huggingface_hub retries its first question and resumes a cut download, but gives up on a 503."""
        try:
            return hf_hub_download(self._repo, self.path_in_repo, revision=self._commit)
        except errors.HfHubHTTPError:
            raise
        except Exception as cause:
            raise self.explain(cause) from None

    def _request(self, offset: int, filler: Filler) -> None:
        """The Hub limits how often it may be asked, so the address that it redirects to is used while it lasts."""
        signed = self._signed_url
        url = signed or hf_hub_url(self._repo, self.path_in_repo, revision=self._commit)
        headers = {"Range": range_header(offset, filler.count), "Accept-Encoding": "identity"}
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
            self.check_reply(reply.status_code, reply.headers, offset, filler.count)
            for chunk in reply.iter_bytes():
                filler.add(chunk)


def explain_failure(
    cause: BaseException, repo: str, revision: str, error: type[WeightlibError], file: str | None = None
) -> WeightlibError:
    if isinstance(cause, WeightlibError):
        return cause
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
    if status == 429:
        return error(
            f"{subject} is not in the local cache, and the Hub's rate limit is reached (HTTP 429). "
            f"Wait five minutes, or {_LOG_IN} for a higher limit"
        )
    if constants.HF_HUB_OFFLINE:
        return error(f"{subject} is not in the local cache, and {OFFLINE}.{as_path}")
    if isinstance(cause, OSError) and (cause.filename or cause.errno in (errno.ENOSPC, errno.EDQUOT)):
        return error(f"{subject} cannot be written to the cache: {describe(cause)}. Free space, or set HF_HUB_CACHE")
    return error(
        f"{subject} is not in the local cache, and the Hub cannot be reached ({describe(cause)}). "
        f"Check the network, the proxy and HF_ENDPOINT.{as_path}"
    )
