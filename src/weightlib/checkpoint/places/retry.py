"""Bounded retries for requests over a network, and messages that leak no credentials."""

import random
import re
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote

from weightlib.errors import WeightlibError

ATTEMPTS = 6
_FIRST_WAIT = 0.2
_LONGEST_WAIT = 30.0
#: Back ends retry too, so one attempt can be long. None is added after this many seconds.
_PATIENCE = 90.0
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError, ImportError)
# By name, so that no back end has to be imported.
_PERMANENT_NAMES = {"NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "InvalidURL"}
_PERMANENT_NAMES |= {"OfflineModeIsEnabled"}
# A password may hold a slash, but `host:8080/a@b` has no password.
_USER = re.compile(r"(?<=://)(?:[^/@:\s]*:(?!\d+/|:)[^@\s]*@)?(?:[^/@\s]*@)*")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")
_jitter = random.SystemRandom()  # The caller's seeded generator is left alone.

T = TypeVar("T")


class BadResponse(Exception):
    """A reply that was refused or cut short. It is retried, unless `status` says that it is final."""

    def __init__(self, message: str, status: int | None = None, headers: object = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def with_retries(request: Callable[[], T], attempts: int | None = None) -> T:
    """Call `request` until it succeeds, fails for good or runs out of attempts. Raises its last error."""
    deadline = time.monotonic() + _PATIENCE
    for attempt in range((attempts or ATTEMPTS) - 1):
        try:
            return request()
        except Exception as error:
            if not is_transient(error) or time.monotonic() > deadline:
                raise
            wait = max(_FIRST_WAIT * 2**attempt * _jitter.uniform(0.5, 1.5), _retry_after(error))
        time.sleep(min(wait, _LONGEST_WAIT))
    return request()


def is_transient(error: Exception) -> bool:
    """Back ends have many errors for a dropped connection, so all but the known final ones are retried."""
    if (status := status_of(error)) is not None:
        return status in _TRANSIENT_STATUSES
    if type(error).__name__ in _PERMANENT_NAMES:
        return False
    return not isinstance(error, (WeightlibError, ValueError, TypeError, MemoryError, *_PERMANENT))


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error from aiohttp, httpx or botocore, which s3fs wraps."""
    for candidate in (error, error.__cause__):
        response = getattr(candidate, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(candidate, "status", None)
        if isinstance(status, int) and status >= 400:
            return status
    return None


def _retry_after(error: Exception) -> float:
    headers = getattr(getattr(error, "response", error), "headers", None)
    value = str(headers.get("Retry-After", "")) if headers else ""
    return float(value) if value.isdecimal() else 0.0


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def describe(error: BaseException, url: str = "") -> str:
    """A back end's error on one line, without the secrets of `url` or of any URL that it quotes."""
    text = redact(" ".join(str(error).split()))
    secrets = [part for user in _USER.findall(url) for part in user.rstrip("@").split(":")]
    secrets += [field.rpartition("=")[2] for field in url.partition("?")[2].split("&") if len(field) > 8]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    text = text[:300].rstrip(".")
    return text if isinstance(error, BadResponse) else f"{type(error).__name__}: {text}".removesuffix(": ")
