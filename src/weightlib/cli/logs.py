"""Logging for the command line. The library itself configures none."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

from weightlib.cli.commands import Log
from weightlib.cli.console import tell
from weightlib.errors import ConfigError, printable

logger = logging.getLogger("weightlib")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class _LogFile(logging.FileHandler):
    """A log that cannot be written is reported once, and does not stop the command."""

    _has_failed = False

    def handleError(self, record: logging.LogRecord | None) -> None:
        if not self._has_failed:
            self._has_failed, error = True, sys.exception()
            tell(printable(f"warning: cannot log to {self.baseFilename}: {getattr(error, 'strerror', error)}"))

    def close(self) -> None:
        try:
            super().close()
        except OSError:
            self.handleError(None)


@contextlib.contextmanager
def logging_to(settings: Log, rank: int) -> Iterator[None]:
    """Only rank 0 logs to the terminal. Every rank logs to the file, which also gets the final error."""
    terminal = logging.StreamHandler(sys.stderr)
    terminal.addFilter(lambda record: rank == 0 and record.levelno < logging.CRITICAL)
    handlers: list[logging.Handler] = [terminal]
    if settings.file is not None:
        path = os.path.expanduser(settings.file.replace("{rank}", str(rank)))
        try:
            handlers.append(_LogFile(path, encoding="utf-8", errors="backslashreplace"))
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot log to {path}: {getattr(error, 'strerror', error)}. Check the path") from None
    level = logger.level
    logger.setLevel(settings.level.upper())
    for handler in handlers:
        handler.setFormatter(_Formatter(f"%(asctime)s [rank {rank}] %(levelname)s %(message)s"))
        logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    except Exception as error:
        logger.critical("%s", error, exc_info=logger.isEnabledFor(logging.DEBUG))
        raise
    finally:
        logger.setLevel(level)
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()
