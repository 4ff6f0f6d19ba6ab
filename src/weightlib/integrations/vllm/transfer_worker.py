"""The server's side of `--weight-transfer-config '{"backend": "weightlib"}'`."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import nn
from typing_extensions import override
from vllm.distributed.weight_transfer import base
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from weightlib.checkpoint import Checkpoint
from weightlib.errors import CheckpointError, ConfigError, ReadError
from weightlib.integrations.plugin.extra_config import FORMAT
from weightlib.integrations.plugin.serving import CheckedUpdate
from weightlib.integrations.vllm.loader import TracedReload
from weightlib.integrations.vllm.vllm_hooks import Vllm
from weightlib.loading.incoming_names import IncomingNames, Spellings
from weightlib.options import LoadConfig
from weightlib.planner.model import bind_model
from weightlib.sync.connecting import connect
from weightlib.sync.receiver import Receiver

logger = init_logger("vllm.weightlib")


@dataclass
class WorkerInitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    """The arguments of `connect`. Without an address, the workers only leave their group."""

    address: str | None
    world_size: int = 0
    #: The group rank of this server's first worker.
    rank_offset: int = 0
    group_backend: str = "gloo"
    timeout: float = 1800


@dataclass
class WorkerUpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    """Empty, since the senders say what they hold."""


class WeightlibTransferEngine(base.WeightTransferEngine):  # type: ignore[misc]
    """All of vLLM's reload lifecycle runs inside `update_weights`.

    So the model is taken apart only once every rank has accepted the senders' tensors, and no request sees it so.
    """

    init_info_cls = WorkerInitInfo
    update_info_cls = WorkerUpdateInfo
    supports_draft_weight_update = False
    _receiver: Receiver | None = None
    _has_received = False

    def init_transfer_engine(self, info: WorkerInitInfo) -> None:
        self.shutdown()
        if info.address is not None:
            parallel = self.parallel_config
            rank = info.rank_offset + parallel.data_parallel_index * parallel.world_size + parallel.rank
            group = connect(
                info.address, rank=rank, world_size=info.world_size, backend=info.group_backend, timeout=info.timeout
            )
            self._receiver = Receiver(group)

    def start_weight_update(self) -> None:
        self._has_received = False

    def receive_weights(self, _: WorkerUpdateInfo) -> None:
        if (receiver := self._receiver) is None:
            raise ConfigError("no trainer has joined this server: call trainer_init first")
        with receiver.transfer():
            engine = _FromSenders(*self._settings(), self._under_stored_names(receiver.checkpoint))
            # Errors travel in the senders' group. A rank that waited in one of vLLM's could hold up a fetch.
            update = CheckedUpdate(engine, self.model, collective=False)
            receiver.wait_for_others()
            reload = TracedReload(update, self.model_config, self.model, partial(logger.debug, "weightlib %s"))
            start_reload(self.model)
            # Layer by layer, vLLM loads a padded weight only as it finishes, so the senders must still be there.
            reload.write(partial(finish_reload, self.model, self.model_config, self.device))
        self._has_received = True
        logger.info("weightlib received %s bytes", f"{receiver.bytes_received:,}")

    def finish_weight_update(self) -> None:
        if not self._has_received:
            raise ConfigError("this update has brought no weights: call the trainer's send_weights")

    def shutdown(self) -> None:
        self._receiver = None

    def _settings(self) -> tuple[Any, Any, Any]:
        load = self.vllm_config.load_config
        return load, self.model_config, load.model_loader_extra_config if load.load_format == FORMAT else {}

    @cached_property
    def _spellings(self) -> Spellings | None:
        """`None` where the served model's files cannot be had, as after `--load-format dummy`."""
        try:
            stored = Vllm(*self._settings()).primary_checkpoints(self.model)[0]
            return Spellings(stored, bind_model(stored, LoadConfig()))
        except (CheckpointError, ReadError) as error:
            logger.info("weightlib passes the senders' names to vLLM as they are: %s", error)
            return None

    def _under_stored_names(self, sent: Checkpoint) -> Checkpoint:
        """vLLM is sure to know the files' names. Any that the family does not know are left for vLLM to judge."""
        if (spellings := self._spellings) is None:
            return sent
        known = {name: tensor for name, tensor in sent.tensors.items() if spellings.knows(name)}
        others = {name: tensor for name, tensor in sent.tensors.items() if name not in known}
        renamed = IncomingNames(spellings, ()).accept(replace(sent, tensors=known))
        return replace(sent, tensors=renamed | others, config=sent.config or spellings.base.config)


class _FromSenders(Vllm):
    def __init__(self, load_config: Any, model_config: Any, extra: Any, sent: Checkpoint) -> None:
        super().__init__(load_config, model_config, extra)
        self._sent = sent

    @override
    def primary_checkpoints(self, model: nn.Module | None) -> list[Checkpoint]:
        return [self._sent]
