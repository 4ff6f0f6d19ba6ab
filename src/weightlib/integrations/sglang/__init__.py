"""The SGLang plugin behind `--load-format weightlib`."""

from collections.abc import Callable
from typing import Any

from weightlib.integrations.plugin.extra_config import FORMAT


def register() -> None:
    """SGLang calls this in each of its processes, through the `sglang.srt.plugins` entry point."""
    from sglang.srt.arg_groups.choices import add_load_format_choices
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    add_load_format_choices([FORMAT])
    hooks = {
        "configs.load_config.LoadConfig._verify_load_format": _verify_load_format,
        "model_loader.utils.should_async_load": _should_async_load,
        "model_executor.model_runner_components.weight_updater.WeightUpdater.update_weights_from_disk": _update,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _verify_load_format(original: Callable[..., None], load_config: Any) -> None:
    """SGLang's formats are a closed enum, but it accepts a loader's class in place of one."""
    if load_config.load_format == FORMAT:
        from weightlib.integrations.sglang.sglang_loader import WeightlibLoader

        load_config.load_format = WeightlibLoader
    original(load_config)


def _should_async_load(original: Callable[..., bool], weight: Any) -> bool:
    """Copying a placeholder only takes a note, for which threads would just hand the GIL around."""
    from weightlib.integrations.tracing.placeholder import Placeholder

    return not isinstance(weight, Placeholder) and original(weight)


def _update(
    original: Callable[..., Any], updater: Any, model_path: str, load_format: Any, *args: Any, **kwargs: Any
) -> Any:
    if not (isinstance(load_format, str) and load_format.partition(":")[0] == FORMAT):
        return original(updater, model_path, load_format, *args, **kwargs)
    from weightlib.integrations.sglang.sglang_loader import update_weights_from_disk

    return update_weights_from_disk(original, updater, model_path, load_format, *args, **kwargs)
