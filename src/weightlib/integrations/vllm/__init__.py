"""The vLLM plugin behind `--load-format weightlib`."""


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from weightlib.integrations.plugin.extra_config import FORMAT
    from weightlib.integrations.vllm.loader import WeightlibModelLoader
    from weightlib.integrations.vllm.worker import reload_weights

    register_model_loader(FORMAT)(WeightlibModelLoader)
    # The wrapper otherwise passes this call straight on to its worker.
    WorkerWrapperBase.reload_weights = reload_weights
