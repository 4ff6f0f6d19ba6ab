"""Follows a loader into the threads that it hands work to, since torch's modes belong to one thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

_Work: TypeAlias = Callable[..., Any]

_lock = threading.Lock()
_followers = 0
_patches = contextlib.ExitStack()


class InheritedMode(TorchFunctionMode):
    """Within `following_threads`, work that is handed to a thread under this mode goes through `run_inherited`."""

    def run_inherited(self, work: _Work, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


@contextlib.contextmanager
def following_threads() -> Iterator[None]:
    """Python has no hook for this, so two methods are wrapped meanwhile. Other threads' calls pass through."""
    global _followers
    with _lock:
        if not _followers:
            _wrap(ThreadPoolExecutor, "submit", _submit)
            _wrap(threading.Thread, "start", _start)
        _followers += 1
    try:
        yield
    finally:
        with _lock:
            _followers -= 1
            if not _followers:
                _patches.close()


def _wrap(owner: type, name: str, wrapper: _Work) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    _patches.callback(setattr, owner, name, original)


def _submit(original: _Work, pool: ThreadPoolExecutor, work: _Work, /, *args: Any, **kwargs: Any) -> Any:
    work = _inheriting(work)
    # The pool's threads may outlive the load, so only the work inherits the mode.
    with torch._C.DisableTorchFunction():
        return original(pool, work, *args, **kwargs)


def _start(original: _Work, thread: threading.Thread) -> None:
    run = thread.run
    if (inheriting := _inheriting(run)) is not run:
        thread.run = inheriting  # type: ignore[method-assign]
    original(thread)


def _inheriting(work: _Work) -> _Work:
    if torch._C._is_torch_function_mode_enabled():
        for mode in _get_current_function_mode_stack():
            if isinstance(mode, InheritedMode):
                return partial(mode.run_inherited, work)
    return work
