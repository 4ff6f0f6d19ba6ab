"""Run as a program: plans each folder under a hard cap on memory, and prints each outcome as a line of JSON."""

import json
import resource
import sys
from pathlib import Path

import weightlib as wl


def main(headroom, clean, *folders):
    wl.plan(clean)  # Imports everything.
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + int(headroom),) * 2)
    for folder in (*folders, clean):
        try:
            wl.plan(folder)
            print(json.dumps("planned"))
        except wl.WeightlibError as error:
            print(json.dumps(error.problems[0][:1000]))


if __name__ == "__main__":
    main(*sys.argv[1:])
