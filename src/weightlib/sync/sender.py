"""The trainer's side, or a running replica's."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from weightlib.checkpoint import ConfigSource
from weightlib.checkpoint.config import to_model_config
from weightlib.errors import ConfigError, at_resource_limits
from weightlib.loading.result import Weights
from weightlib.options import LoadConfig
from weightlib.sync.answering import Answering
from weightlib.sync.catalog import config_keys, publish
from weightlib.sync.holdings import Holdings
from weightlib.sync.link import Link
from weightlib.sync.replica import replica_holdings
from weightlib.sync.trainer import trainer_holdings

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Sender:
    """One rank of a trainer, or of a running replica, that sends its part of the model to a group's `Receiver`s."""

    def __init__(
        self,
        model: nn.Module | Mapping[str, torch.Tensor],
        group: "ProcessGroup",
        *,
        config: ConfigSource | None = None,
        dtype: torch.dtype | str | None = None,
        delta: bool = False,
    ) -> None:
        """Every rank of `group` makes a `Sender` or a `Receiver` at the same time.

        `model` is a module, a state dict of DTensors or whole tensors, or `Weights`. `config` replaces the module's.
        `dtype` casts as it does in `load`. `delta` sends only changes, and keeps a copy of what it sent for that.
        """
        self._model, self._link = model, Link(group)
        with self._link.together(), at_resource_limits():
            self._link.join("sender")
            self._config = None if config is None else config_keys(to_model_config(config))
            self._dtype, self._delta = LoadConfig(dtype=dtype).dtype, bool(delta)
            self._answering = Answering(self._link, self._delta)
            self._published = b""
        # Receivers ask for no weights yet, but they check the names, the shapes and the coverage.
        self._transfer()

    @property
    def version(self) -> int:
        """How many sends have begun."""
        return self._answering.version

    @property
    def bytes_sent(self) -> int:
        """Tensor data that this rank sent in the last `send`."""
        return self._answering.bytes_sent

    def send(self) -> None:
        """Send the current values, which must not change meanwhile. It returns when every receiver has them.

        Every sender calls it, and it pairs with one `load`, `load_into`, `reload` or `stage` on every receiver.
        """
        self._answering.version += 1
        self._transfer()

    def _transfer(self) -> None:
        published, self._published = self._published, b""
        with self._link.together(), at_resource_limits(), self._holding() as holdings:
            holdings.config = self._config or holdings.config
            catalog, blocks = publish(holdings, self._dtype, self._delta)
            is_new = catalog != published
            self._link.gather("open", catalog if is_new else b"")
            with torch.inference_mode():
                self._answering.run(blocks, is_new)
        self._published = catalog

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Holdings]:
        model: Any = self._model
        if isinstance(model, Weights):
            with model._resident.destination.unchanging():
                yield replica_holdings(model._resident)
        elif isinstance(model, nn.Module | Mapping):
            yield trainer_holdings(model)
        else:
            raise ConfigError(f"Sender takes a module, a state dict or Weights, not a {type(model).__name__}")
