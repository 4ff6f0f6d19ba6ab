"""A stream of (name, tensor) pairs as the source of a reload."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch

from weightlib.checkpoint import Checkpoint, open_checkpoint
from weightlib.errors import ConfigError

Stream: TypeAlias = Iterable[tuple[str, torch.Tensor]]


class IncomingStream:
    """Each pair as a checkpoint of its own."""

    def __init__(self, stream: object) -> None:
        self._stream = stream
        self._pairs: Iterator[object] | None = None
        #: Whether the stream may have more for this reload.
        self._is_open = isinstance(stream, Iterable)

    def __iter__(self) -> Iterator[Checkpoint]:
        kind = type(self._stream).__name__
        problem = ConfigError(f"reload cannot use a {kind}: pass a path, a Hub id, a mapping, or (name, tensor) pairs")
        if not self._is_open:
            raise problem
        for pair in self._rest():
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                self._is_open = False
                raise problem
            yield open_checkpoint({pair[0]: pair[1]})

    @contextlib.contextmanager
    def drained_on_failure(self) -> Iterator[None]:
        """Whoever produces the stream, with a broadcast or into a queue, would otherwise wait for ever."""
        try:
            yield
        except Exception as error:
            try:
                for _ in self._rest():
                    pass
            except Exception as later:
                error.add_note(f"The rest of the stream then failed too: {later!r}")
            raise

    def _rest(self) -> Iterator[object]:
        while self._is_open:
            # A stream that has ended or raised is not asked again.
            self._is_open = False
            if self._pairs is None:
                assert isinstance(self._stream, Iterable)
                self._pairs = iter(self._stream)
            for pair in self._pairs:
                self._is_open = True
                yield pair
                del pair
                break
