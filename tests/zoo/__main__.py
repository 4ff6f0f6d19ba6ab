"""Checks tiny models of the named types. With no names, checks all of them and writes the table in the docs."""

import argparse
import gc
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.zoo import table
from tests.zoo.catalog import OTHERS, TYPES
from tests.zoo.checks import CHECKS, WRONG, judge


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="model_type")
    parser.add_argument("--check", action="append", choices=CHECKS, help="run only this check; may be repeated")
    parser.add_argument("--write", action="store_true", help="put these verdicts into the table")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--width", type=int, default=600, help="how much of each reason to print")
    arguments = parser.parse_args()
    names = arguments.types or [*TYPES, *OTHERS]

    rows = {}
    gc.freeze()  # Or every collection walks all of transformers.
    with ProcessPoolExecutor(arguments.jobs) as pool:
        judged = pool.map(partial(judge, checks=arguments.check or list(table.COLUMNS)), names)
        for name, verdicts in zip(names, judged, strict=True):
            rows[name] = {check: verdict.word for check, verdict in verdicts.items()}
            print(name, *(f"{check}={word}" for check, word in rows[name].items()), flush=True)
            for check, verdict in verdicts.items():
                if verdict.reason:
                    print(textwrap.indent(f"{check}: {verdict.reason[: arguments.width]}", "    "), flush=True)
    if arguments.write or not (arguments.types or arguments.check):
        print(table.update(rows))
    return any(WRONG in row.values() for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
