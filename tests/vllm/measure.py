"""Times weightlib and the stock loader in the same vLLM processes, with two ranks loading at once.

.venv-vllm/bin/python -m tests.vllm.measure FOLDER [--cold] [vLLM's flags, by default -tp 2]
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from tests.support.engine_ranks import Ranks


def evict(folder):
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as handle:
            os.fsync(handle.fileno())
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache before each load")
    parser.add_argument("--repeats", type=int, default=3)
    args, flags = parser.parse_known_args()
    # The ranks share the cores, as in a server. Spare threads would spin, and slow the stock loader tenfold.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // 2)))
    runs = {"auto": [], "weightlib": []}
    with tempfile.TemporaryDirectory() as scratch:
        ranks = Ranks("tests.vllm", Path(scratch) / "store")
        for _ in range(args.repeats + 1):
            for load_format, results in runs.items():
                if args.cold:
                    evict(args.folder)
                results.append(ranks.run("timed", args.folder, *(flags or ["-tp", "2"]), "--load-format", load_format))
        alone, traced = ranks.run("tracing_cost", args.folder, *(flags or ["-tp", "2"]))[0]
        ranks.close()
    print(f"CPU time for a tensor: vLLM's loader {1e6 * alone:.0f} µs, and tracing adds {1e6 * (traced - alone):.0f}")
    print(f"{sum(file.stat().st_size for file in args.folder.glob('*.safetensors')) / 1e6:,.0f} MB stored")
    for load_format, (_, *results) in runs.items():
        seconds = [max(rank[0] for rank in result) for result in results]
        asked, fetched = (statistics.mean(rank[n] for result in results for rank in result) for n in (1, 2))
        print(
            f"{load_format}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}); for each "
            f"rank {asked / 1e6:,.0f} MB read or mapped, {fetched / 1e6:,.0f} MB from the disk"
        )


if __name__ == "__main__":
    main()
