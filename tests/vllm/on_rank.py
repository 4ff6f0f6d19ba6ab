"""What the tests run inside each rank."""

import json
import resource
import time
from collections import defaultdict
from unittest import mock

import torch
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights

import weightlib as wl
from tests.support.tiny import assert_same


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
        mock.patch("vllm._cpu_ops._supports_cpu_fp8_w8a16", True),
    ):
        return compare(engine, *args, **kwargs)


def load(engine, folder, *flags, extra=None):
    return engine.load(folder, *flags, *_ours(extra))[1].report


def download(engine, folder, *flags):
    with engine.configured(folder, *flags, *_ours(None)) as config:
        get_model_loader(config.load_config).download_model(config.model_config)


def compare_served(engine, folder, *flags, extra=None, reload_from=None, reference=None):
    """The same through `get_model`, as a worker loads, and then through `reload_weights` if asked."""
    with engine.configured(reference or reload_from or folder, *flags) as config:
        stock = get_model(vllm_config=config)
    with engine.configured(folder, *flags, *_ours(extra)) as config:
        ours = get_model(vllm_config=config)
        if reload_from is not None:
            reload_weights(config, ours, None, str(reload_from), True)
    assert_same(_tensors(ours), _tensors(stock))


def compare_quantizing(engine, folder, *flags):
    """With a stand-in for the one kernel that quantizing to FP8 calls."""

    def quantize(weight, scale):
        return (weight / scale).to(torch.float8_e4m3fn), scale

    with mock.patch("vllm._custom_ops.scaled_fp8_quant", quantize):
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


def _ours(extra):
    return "--load-format", "weightlib", "--model-loader-extra-config", json.dumps(extra or {}, default=str)


def _tensors(model):
    return dict(model.named_parameters()) | model.state_dict()


def _by_value(pairs):
    found = defaultdict(list)
    for name, tensor in pairs:
        values = tensor.detach().to(torch.bfloat16 if tensor.is_floating_point() else tensor.dtype).double()
        found[tuple(values.squeeze().shape), values.numpy().tobytes()].append(name)
    return found


def _only_in(found, other):
    return {name: key[0] for key, names in found.items() if key not in other for name in names}
