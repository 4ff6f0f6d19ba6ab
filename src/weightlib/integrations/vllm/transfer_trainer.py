"""The trainer's side of vLLM's weight transfer. Importing it registers the back end."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import torch
from typing_extensions import override
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory, base

from weightlib.checkpoint import ConfigSource
from weightlib.errors import CheckpointError, ConfigError
from weightlib.integrations.plugin.extra_config import FORMAT
from weightlib.loading.parameters import chunk_of
from weightlib.sync.connecting import check_port_is_free, connect
from weightlib.sync.holdings import HeldTensor, Holdings
from weightlib.sync.sender import Sender


@dataclass
class WeightlibTrainerInitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """For `WeightTransferTrainerFactory.trainer_init`. `rank` counts among the trainers, and rank 0 listens."""

    backend: ClassVar[str] = FORMAT

    address: str
    _: KW_ONLY
    #: How many ranks the trainer has, and how many workers the server has in all.
    trainers: int = 1
    workers: int = 1
    #: As for `connect`.
    group_backend: str = "gloo"
    timeout: float = 1800
    #: As for `Sender`.
    config: ConfigSource | None = None
    dtype: torch.dtype | str | None = None
    delta: bool = False


class WeightlibTrainerEngine(base.TrainerWeightTransferEngine):  # type: ignore[misc]
    """Every trainer rank sends its own slices. Rank 0 also makes the calls to the server."""

    init_info_cls = WeightlibTrainerInitInfo
    #: `None` after `shutdown`.
    sender: Sender | None = None

    @classmethod
    def trainer_init(cls, init_info: WeightlibTrainerInitInfo, *, client: Any, source: Any = None) -> Self:
        """`source` is one of vLLM's `WeightSource`s, or anything that `Sender` takes."""
        info = init_info
        if not (0 <= info.rank < info.trainers and info.workers > 0):
            raise ConfigError(
                f"rank={info.rank}, trainers={info.trainers} and workers={info.workers} do not make a group: "
                "count the trainer's ranks and the server's workers"
            )
        engine = cls(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        size = info.trainers + info.workers
        joining = {"address": info.address, "world_size": size, "rank_offset": info.trainers}
        joining |= {"group_backend": info.group_backend, "timeout": info.timeout}
        if engine.is_sender:
            # A taken port, or a server that is down or has another back end, fails here rather than at the timeout.
            check_port_is_free(info.address)
            client.init_weight_transfer_engine({"address": None})
        with engine._while_calling(lambda: client.init_weight_transfer_engine(joining)):
            group = connect(
                info.address, rank=info.rank, world_size=size, backend=info.group_backend, timeout=info.timeout
            )
            # The module itself has its buffers and adapters too, and its shards need no copying.
            model = source._module if type(source) is base.ModuleSource else source
            kind = _SourceSender if isinstance(model, base.WeightSource) else Sender
            engine.sender = kind(model, group, config=info.config, dtype=info.dtype, delta=info.delta)
        return engine

    def send_weights(self) -> None:
        if self.sender is None:
            raise ConfigError("this engine has been shut down: call trainer_init again")
        if self.is_sender:
            self.client.start_weight_update()
        with self._while_calling(lambda: self.client.update_weights({})):
            self.sender.send()
        if self.is_sender:
            self.client.finish_weight_update()

    def shutdown(self) -> None:
        self.sender = None

    @contextlib.contextmanager
    def _while_calling(self, call: Callable[[], None]) -> Iterator[None]:
        """The server answers only when the block has done its part. The block's own error says more than the call's."""
        with ThreadPoolExecutor(1, "weightlib-vllm") as pool:
            answer = pool.submit(call) if self.is_sender else None
            yield
            if answer is not None:
                answer.result()


class _SourceSender(Sender):
    """For a `WeightSource`, whose tensors may last only until the next is asked for. So each shard is copied."""

    @override
    @contextlib.contextmanager
    def _holding(self) -> Iterator[Holdings]:
        source: Any = self._model
        rank, is_local = self._link.rank, source.implements_iter_local()
        declared = {meta.name: meta for meta in source.metadata}
        holdings = Holdings()
        for name, tensor in source.iter_local() if is_local else source.iter_full():
            meta = declared.get(name)
            if meta is None or rank not in (owners := meta.owners or self._link.senders):
                raise CheckpointError(f"the WeightSource yields {name}, which its metadata does not give this rank")
            spans = _local_spans(meta, rank) if is_local else list(map(range, meta.shape))
            if list(tensor.shape) != list(map(len, spans)):
                raise CheckpointError(
                    f"the WeightSource yields {name} as {list(tensor.shape)}, but its metadata implies "
                    f"{list(map(len, spans))}: shard it as torch.chunk does"
                )
            if spans and not (is_local and meta.placements):
                # All owners have all of it, so each keeps only some rows.
                spans[0] = chunk_of(spans[0], owners.index(rank), len(owners))
                tensor = tensor[spans[0].start : spans[0].stop]
            block = tuple(span.start for span in spans), tensor.detach().to(meta.dtype, copy=True)
            holdings.tensors[name] = HeldTensor(meta.dtype, meta.shape, meta.shape, [block] if tensor.numel() else [])
        yield holdings


def _local_spans(meta: Any, rank: int) -> list[range]:
    spans = list(map(range, meta.shape))
    if meta.placements:
        coordinate = torch.unravel_index(torch.tensor(meta.owners.index(rank)), meta.mesh_shape)
        for placement, index, ways in zip(meta.placements, coordinate, meta.mesh_shape, strict=True):
            if isinstance(placement, base.Shard):
                spans[placement.dim] = chunk_of(spans[placement.dim], int(index), ways)
    return spans


WeightTransferTrainerFactory.register_engine(FORMAT, WeightlibTrainerEngine)
