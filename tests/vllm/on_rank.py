"""What the tests run inside each rank."""

import functools
import gc
import importlib.util
import json
import os
import resource
import time
from collections import defaultdict
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model, get_model_loader

import weightlib as wl
from tests.support.tiny import assert_same
from tests.vllm.engine import CPU_OPS
from weightlib.integrations.tracing.layout import strided_parts
from weightlib.integrations.vllm import loader as plugin
from weightlib.runtime import host
from weightlib.runtime.executor import Executor


def compare(engine, folder, *flags, extra=None, reference=None):
    """Require the stock loader's tensors, for `reference` if it is given. Returns weightlib's report."""
    stock, _ = engine.load(reference or folder, *flags)
    ours, loader = engine.load(folder, *flags, *_ours(extra))
    assert_same(_tensors(ours), _tensors(stock))
    return loader.report


def compare_claiming_amx(engine, *args, **kwargs):
    """vLLM builds block FP8 and packed experts only where it has a kernel, though none runs here."""
    with (
        mock.patch("torch.cpu._is_amx_tile_supported", return_value=True),
        mock.patch(f"{CPU_OPS}._supports_cpu_fp8_w8a16", True),
    ):
        return compare(engine, *args, **kwargs)


def load(engine, folder, *flags, extra=None):
    return engine.load(folder, *flags, *_ours(extra))[1].report


def download(engine, folder, *flags):
    with engine.configured(folder, *flags, *_ours(None)) as config:
        get_model_loader(config.load_config).download_model(config.model_config)


def compare_as_integrated(engine, *args):
    with mock.patch("vllm.model_executor.utils._is_integrated_gpu", return_value=True):
        return compare(engine, *args)


def has(engine, module, name):
    return hasattr(importlib.import_module(module), name)


def local_ranks_seen(engine, folder, *flags):
    seen, count = set(), host.local_ranks
    with mock.patch("weightlib.runtime.reader.local_ranks", lambda: seen.add(count()) or count()):
        load(engine, folder, *flags)
    return seen


def compare_served(engine, folder, *flags):
    """The same through `get_model`, as a worker loads."""
    with engine.configured(folder, *flags) as config:
        stock = get_model(vllm_config=config)
    with engine.configured(folder, *flags, *_ours(None)) as config:
        assert_same(_tensors(get_model(vllm_config=config)), _tensors(stock))


def reloads(engine, folder, steps, *flags, extra=None, mode="layerwise"):
    """Each step is a path to reload, and the checkpoint that must be served afterwards, if any must.

    Returns for each the report or the error.
    """
    outcomes = []
    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode):
        with engine.configured(folder, *flags, *_ours(extra)) as config:
            ours = get_model(vllm_config=config)
        addresses = [parameter.data_ptr() for parameter in ours.parameters()]
        for path, reference in steps:
            with set_current_vllm_config(config), mock.patch.object(plugin, "logger") as logger:
                try:
                    _reload(config, ours, path and str(path))
                    outcomes.append(logger.info.call_args.args[1])
                except wl.WeightlibError as error:
                    outcomes.append(error)
            assert [parameter.data_ptr() for parameter in ours.parameters()] == addresses
            if reference is not None:
                with engine.configured(reference, *flags) as stock:
                    assert_same(_tensors(ours), _tensors(get_model(vllm_config=stock)))
    return outcomes


def reloads_quantizing(engine, *args):
    with mock.patch("vllm._custom_ops.scaled_fp8_quant", _quantize):
        return reloads(engine, *args, "--quantization", "fp8_per_tensor")


def _reload(config, model, path):
    if importlib.util.find_spec("vllm.model_executor.model_loader.reload.inplace"):
        from vllm.model_executor.model_loader.reload.inplace import reload_weights

        return reload_weights(config, model, None, path, True)
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    configs = {name: getattr(config, name) for name in ("load_config", "model_config", "lora_config")}
    return GPUModelRunner.reload_weights(mock.Mock(get_model=lambda: model, **configs), weights_path=path)


def compare_quantizing(engine, folder, *flags):
    """With a stand-in for the one kernel that quantizing to FP8 calls."""
    with mock.patch("vllm._custom_ops.scaled_fp8_quant", _quantize):
        return compare(engine, folder, *flags, "--quantization", "fp8_per_tensor")


def unlike_fused(engine, folder, flags, options):
    """The fused layout's tensors that no vLLM parameter equals, and the parameters that no tensor equals.

    They are matched by value, since vLLM's names drift and every value is random. Floats are compared
    as bfloat16, to which vLLM casts most of them.
    """
    model, _ = engine.load(folder, *flags)
    ranks = {key.replace("size", "rank"): engine.rank for key in options if key.endswith("_size")}
    fused = wl.load(folder, layout="fused", **options, **ranks)
    ours, theirs = _by_value(fused.items()), _by_value(model.named_parameters())
    return _only_in(ours, theirs), _only_in(theirs, ours)


def timed(engine, folder, *flags):
    """The seconds of `load_weights`, the bytes that it read or mapped, and those that came from the disk."""
    gc.collect()  # vLLM's models are full of cycles, so earlier ones would pile up until memory ran out.
    with engine.configured(folder, *flags) as config:
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        for parameter in model.parameters():
            parameter.data.zero_()  # Otherwise page faults, which a GPU's memory lacks, swamp the rest.
        torch.distributed.barrier()
        fetched, started = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
        loader.load_weights(model, config.model_config)
        seconds = time.perf_counter() - started
    fetched = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - fetched)
    stored = sum(tensor.nbytes for tensor in wl.open_checkpoint(folder).values())
    return seconds, loader.report.bytes_read if hasattr(loader, "report") else stored, fetched


def tracing_cost(engine, folder, *flags):
    """CPU seconds for a tensor: of vLLM's loader on blank tensors, and of a traced load that reads nothing."""
    stored = wl.open_checkpoint(folder)
    blank = functools.cache(lambda shape, dtype: torch.zeros(shape, dtype=dtype))
    pairs = [(name, blank(tensor.shape, tensor.dtype)) for name, tensor in stored.items()]
    with engine.configured(folder, *flags, *_ours(None)) as config:
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        with mock.patch.object(torch.Tensor, "copy_", lambda target, *_, **__: target):
            alone = min(_cpu_seconds(model.load_weights, pairs) for _ in range(3))
        with mock.patch.object(Executor, "fill", lambda executor, fills: None):
            traced = min(_cpu_seconds(loader.load_weights, model, config.model_config) for _ in range(3))
    return alone / len(stored), traced / len(stored)


def _cpu_seconds(function, *args):
    started = time.process_time()
    function(*args)
    return time.process_time() - started


def _quantize(weight, scale):
    return (weight / scale).to(torch.float8_e4m3fn), scale


def _ours(extra):
    return "--load-format", "weightlib", "--model-loader-extra-config", json.dumps(extra or {}, default=str)


def _tensors(model):
    tensors = dict(model.named_parameters()) | model.state_dict()
    return {f"{name}/{n}": part for name, tensor in tensors.items() for n, part in enumerate(strided_parts(tensor))}


def _by_value(pairs):
    found = defaultdict(list)
    for name, tensor in pairs:
        values = tensor.detach().to(torch.bfloat16 if tensor.is_floating_point() else tensor.dtype).double()
        found[tuple(values.squeeze().shape), values.numpy().tobytes()].append(name)
    return found


def _only_in(found, other):
    return {name: key[0] for key, names in found.items() if key not in other for name in names}
