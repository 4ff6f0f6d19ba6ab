"""The vLLM plugin behind `--load-format weightlib`."""


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    from vllm.model_executor.model_loader import register_model_loader

    from weightlib.integrations.vllm.loader import WeightlibModelLoader

    register_model_loader("weightlib")(WeightlibModelLoader)
