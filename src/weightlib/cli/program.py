"""Runs a subcommand, and turns its outcome into output and an exit code."""

import contextlib
import json
import sys
from collections.abc import Sequence

from weightlib.cli.arguments import parse
from weightlib.cli.console import show, tell
from weightlib.cli.logs import logger, logging_to
from weightlib.errors import (
    ConfigError,
    ReadError,
    WeightlibError,
    WriteError,
    at_resource_limits,
    printable,
    public_kind,
)
from weightlib.ranks import process_rank

CHECK_FAILED, BAD_INPUT, IO_FAILED, INTERRUPTED = 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    as_json = "--json" in argv
    try:
        return _run(argv, as_json)
    except WeightlibError as error:
        tell(f"error: {error}")
        if as_json:
            with contextlib.suppress(WriteError):
                show([json.dumps({"error": public_kind(error), "problems": error.problems})])
        return IO_FAILED if isinstance(error, ReadError | WriteError) else BAD_INPUT
    except KeyboardInterrupt:
        tell("interrupted")
        return INTERRUPTED
    finally:
        tell()


def _run(argv: Sequence[str], as_json: bool) -> int:
    try:
        with at_resource_limits():
            invocation = parse(argv)
            rank = process_rank(getattr(invocation.settings, "rank", None))
            with logging_to(invocation.settings.log, rank):
                from weightlib.cli.reports import run

                logger.info("running %s", invocation.name)
                report = run(invocation, quiet=rank != 0)
    except OSError as error:
        raise ReadError(f"the system refused an operation: {error}. Put that right, and run again") from error
    except UnicodeError as error:
        raise ConfigError(f"an argument or a name is not valid Unicode ({error}). Correct or rename it") from error
    except SystemExit:
        show([])  # What --help has printed is still in the buffer.
        raise
    show([json.dumps(report.data, default=str)] if as_json else map(printable, report.lines))
    return 0 if report.passed else CHECK_FAILED
