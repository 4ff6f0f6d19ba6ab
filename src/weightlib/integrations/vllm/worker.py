"""The methods that vLLM's executors call on each worker to update its weights."""

from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from weightlib.errors import WeightlibError
from weightlib.integrations.plugin.extra_config import FORMAT

logger = init_logger("vllm.weightlib")


def reload_weights(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """The worker's own, which here also takes `lora=`: another adapter from now on, or `None` or "" for none."""
    config = wrapper.worker.vllm_config
    load_config = config.load_config
    if load_config.load_format != FORMAT:
        return wrapper.worker.reload_weights(*args, **kwargs)
    extra = load_config.model_loader_extra_config
    if "lora" in kwargs:
        load_config.model_loader_extra_config = {**extra, "lora": kwargs.pop("lora") or None}
    try:
        return wrapper.worker.reload_weights(*args, **kwargs)
    except BaseException as error:
        load_config.model_loader_extra_config = extra
        return _raise_on_one_rank(wrapper, error)


def transferring(method: str) -> Callable[..., Any]:
    """One of the worker's own methods for weight transfer."""

    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(wrapper.worker, method)(*args, **kwargs)
        except WeightlibError as error:
            if getattr(wrapper.worker.vllm_config.weight_transfer_config, "backend", None) != FORMAT:
                raise
            return _raise_on_one_rank(wrapper, error)

    return call


def _raise_on_one_rank(wrapper: Any, error: BaseException) -> None:
    """The mp executor stops reading answers at the first error, and would take the unread ones for the next call's.

    Every rank has the same error, so the last one speaks for all.
    """
    parallel = wrapper.worker.vllm_config.parallel_config
    is_last = wrapper.global_rank == parallel.world_size - 1
    if is_last or parallel.distributed_executor_backend != "mp" or not isinstance(error, WeightlibError):
        raise error
    logger.error("weightlib could not update the weights: %s", error)
