"""Runs a subcommand, and turns its outcome into output and an exit code."""

import json
import os
import sys
from collections.abc import Iterable, Sequence

from weightlib.cli.arguments import parse
from weightlib.cli.logs import logger, logging_to
from weightlib.errors import ReadError, WeightlibError, WriteError, printable, public_kind
from weightlib.ranks import process_rank

CHECK_FAILED, BAD_INPUT, IO_FAILED, INTERRUPTED = 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    as_json = "--json" in argv
    try:
        invocation = parse(argv)
        rank = process_rank(getattr(invocation.settings, "rank", None))
        with logging_to(invocation.settings.log, rank):
            from weightlib.cli.reports import run

            logger.info("running %s", invocation.name)
            report = run(invocation, quiet=rank != 0)
    except WeightlibError as error:
        print(f"weightlib: error: {error}", file=sys.stderr)
        if as_json:
            _show([json.dumps({"error": public_kind(error), "problems": error.problems})])
        return IO_FAILED if isinstance(error, ReadError | WriteError) else BAD_INPUT
    except KeyboardInterrupt:
        print("weightlib: interrupted", file=sys.stderr)
        return INTERRUPTED
    _show([json.dumps(report.data, default=str)] if as_json else map(printable, report.lines))
    return 0 if report.passed else CHECK_FAILED


def _show(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    text = "".join(f"{line}\n" for line in lines).encode(encoding, "backslashreplace").decode(encoding)
    try:
        # One write, so that the reports of several ranks do not interleave.
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        # As after `| head`. Python would otherwise complain when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
