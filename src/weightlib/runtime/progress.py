"""A progress bar that appears only on a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    total_bytes: Callable[[], int], wanted: bool, label: str = "Loading"
) -> Iterator[Callable[[int], None] | None]:
    """Yields a thread-safe function that advances the bar, or `None` when there is no bar."""
    if not (wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield None
        return
    from tqdm import tqdm

    # tqdm's monitor thread would outlive the load.
    unmonitored = type("Bar", (tqdm,), {"monitor_interval": 0})
    lock = threading.Lock()
    with unmonitored(total=total_bytes(), desc=label, unit="B", unit_scale=True, unit_divisor=1024, leave=False) as bar:

        def advance(nbytes: int) -> None:
            with lock:
                bar.update(nbytes)

        yield advance
