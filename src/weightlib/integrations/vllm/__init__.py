"""The vLLM plugin behind `--load-format weightlib`, and the weight-transfer back end of the same name."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightlib.integrations.vllm.transfer_trainer import WeightlibTrainerInitInfo as WeightlibTrainerInitInfo


def __getattr__(name: str) -> Any:
    if name != "WeightlibTrainerInitInfo":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from weightlib.integrations.vllm import transfer_trainer

    return transfer_trainer.WeightlibTrainerInitInfo


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from weightlib.integrations.plugin.extra_config import FORMAT
    from weightlib.integrations.vllm.loader import WeightlibModelLoader
    from weightlib.integrations.vllm.worker import reload_weights, transferring

    register_model_loader(FORMAT)(WeightlibModelLoader)
    # The wrapper otherwise passes this call straight on to its worker.
    WorkerWrapperBase.reload_weights = reload_weights
    if find_spec("vllm.distributed.weight_transfer"):
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        if FORMAT not in WeightTransferEngineFactory._registry:
            WeightTransferEngineFactory.register_engine(
                FORMAT, f"{__name__}.transfer_worker", "WeightlibTransferEngine"
            )
        for method in ("init_weight_transfer_engine", "update_weights", "finish_weight_update"):
            setattr(WorkerWrapperBase, method, transferring(method))
