"""Bounded retries for requests over a network, and messages that leak no credentials."""

import logging
import random
import re
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar
from urllib.parse import unquote

from weightlib.errors import WeightlibError
from weightlib.threads import interruptibly

_log = logging.getLogger(__name__)

ATTEMPTS = 6
_FIRST_WAIT = 0.2
_LONGEST_WAIT = 30.0
#: The Hub counts requests over five minutes, and says how much of that is left.
_LONGEST_WINDOW = 300
_SPENT_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")
#: Back ends retry too, so one attempt can be long. None is added after this many seconds.
_PATIENCE = 90.0
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError, ImportError)
# By name, so that no back end has to be imported.
_PERMANENT_NAMES = {"NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "InvalidURL"}
_PERMANENT_NAMES |= {"OfflineModeIsEnabled", "DefaultCredentialsError", "ClientAuthenticationError"}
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


def with_retries(request: Callable[[], T], attempts: int | None = None, *, within: float | None = None) -> T:
    """Call `request` until it succeeds, fails for good or runs out of attempts. Raises its last error.

    `within` is for a caller that can do without the answer: no attempt starts later than that many seconds.
    """
    started = time.monotonic()
    for attempt in range((attempts or ATTEMPTS) - 1):
        try:
            return interruptibly(request)
        except Exception as error:
            elapsed, window = time.monotonic() - started, _rest_of_window(error)
            wait = max(_FIRST_WAIT * 2**attempt * _jitter.uniform(0.5, 1.5), _retry_after(error))
            wait = window or min(wait, _LONGEST_WAIT)
            if not is_transient(error) or elapsed > _PATIENCE or (within is not None and elapsed + wait > within):
                raise
        if window:
            _log.warning("The server's rate limit is reached: waiting %d s for it to reset", window)
            started += window
        interruptibly(partial(time.sleep, wait))
    return interruptibly(request)


def is_transient(error: Exception) -> bool:
    """Back ends have many errors for a dropped connection, so all but the known final ones are retried."""
    if (status := status_of(error)) is not None:
        return status in _TRANSIENT_STATUSES
    if type(error).__name__ in _PERMANENT_NAMES:
        return False
    return not isinstance(error, (WeightlibError, ValueError, TypeError, MemoryError, *_PERMANENT))


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error from aiohttp, httpx, Azure, gcsfs or botocore, which s3fs wraps."""
    for candidate in (error, error.__cause__):
        if type(candidate) is OSError and str(candidate).startswith("Forbidden"):
            return 403  # gcsfs says it only in words.
        response = getattr(candidate, "response", None)
        if isinstance(response, dict):
            statuses = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            statuses = [getattr(response, "status_code", None), getattr(candidate, "status", None)]
        if type(candidate).__name__ == "HttpError":
            statuses.append(getattr(candidate, "code", None))
        for status in statuses:
            if isinstance(status, int) and status >= 400:
                return status
    return None


def _header(error: Exception, name: str) -> str:
    headers = getattr(getattr(error, "response", error), "headers", None)
    return str(headers.get(name, "")) if headers else ""


def _retry_after(error: Exception) -> float:
    value = _header(error, "Retry-After")
    return float(value) if value.isdecimal() else 0.0


def _rest_of_window(error: Exception) -> int:
    """The seconds until a rate limit resets, from a header such as `RateLimit: "api";r=0;t=55`."""
    spent = _SPENT_LIMIT.findall(_header(error, "RateLimit")) if status_of(error) == 429 else []
    return min(max(map(int, spent)), _LONGEST_WINDOW) + 1 if spent else 0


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
