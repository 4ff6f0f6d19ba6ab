"""What the tests run inside each rank."""

from types import SimpleNamespace

from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from tests.support.tiny import assert_same
from weightlib.integrations.plugin.snapshot import tensors_of


def compare(engine, folder, *flags, extra=None, reference=None):
    """Require the stock loader's tensors, for `reference` if it is given. Returns weightlib's report."""
    stock, _, _ = engine.load(reference or folder, *flags)
    ours, _, loader = engine.load(folder, *flags, extra=extra or {})
    assert_same(_tensors(ours), _tensors(stock))
    return loader.report


def load(engine, folder, *flags, extra=None):
    return engine.load(folder, *flags, extra=extra or {})[2].report


def updates(engine, folder, steps, *flags, extra=None):
    """Each step has the arguments of `update_weights_from_disk`, and then the checkpoint that must be served.

    Returns SGLang's answers.
    """
    expected = [_tensors(engine.load(reference, *flags)[0]) for *_, reference in steps]
    model, config, loader = engine.load(folder, *flags, extra=extra or {})
    runner = SimpleNamespace(load_config=loader.load_config)
    updater = WeightUpdater(
        tp_rank=engine.rank,
        device="cpu",
        gpu_id=0,
        model_config=config,
        custom_weight_loaders={},
        get_model=lambda: model,
        update_model_fields=lambda _, **fields: vars(runner).update(fields),
        recapture_cuda_graph=None,
        get_model_runner=lambda: runner,
    )
    answers = []
    for (path, *arguments, _), tensors in zip(steps, expected, strict=True):
        answers.append(updater.update_weights_from_disk(str(path), *arguments or ["weightlib"]))
        assert_same(_tensors(model), tensors)
    return answers


def _tensors(model):
    """With what the model derives as it loads, such as DeepSeek's absorbed projections."""
    return {str(n): tensor for n, tensor in enumerate(tensors_of(model))}
