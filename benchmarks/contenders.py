"""The loaders. Each function does its imports and set-up, and returns the call that is timed."""

import functools
import importlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from benchmarks import engine, floor
from benchmarks.checkpoints import read_header
from benchmarks.job import DTYPE, Job

LATENCY = 0.002
BANDWIDTH = 1e9

Timed = Callable[[], object]


@dataclass(frozen=True)
class Contender:
    label: str
    prepare: Callable[[Job], Timed]
    #: Imported before the clock starts, as "module" or "module:name". If one is missing, the run is skipped.
    imports: tuple[str, ...] = ()
    warm_environment: dict[str, str] = field(default_factory=dict)
    cold_environment: dict[str, str] = field(default_factory=dict)
    needs_cuda: bool = False

    def do_imports(self) -> None:
        for module, _, name in (entry.partition(":") for entry in self.imports):
            imported = importlib.import_module(module)
            if name:
                getattr(imported, name)


def weightlib(job: Job, **options: object) -> Timed:
    import weightlib as wl

    return lambda: dict(wl.load(job.path, device=job.device, progress=False, **job.options, **options))


def reload(job: Job) -> Timed:
    import weightlib as wl

    weights = wl.load(job.path, device=job.device, progress=False, **job.options)
    for tensor in weights.values():
        tensor.zero_()

    def run() -> object:
        weights.reload(job.path)
        return dict(weights)

    return run


def map_and_copy(job: Job) -> Timed:
    """vLLM's default: map each file, narrow each tensor and copy it into the model's parameter."""
    return lambda: _copy_mapped(job, *job.allocate())


def map_into_resident(job: Job) -> Timed:
    outputs, places = job.allocate()
    for tensor in outputs.values():
        tensor.zero_()
    return lambda: _copy_mapped(job, outputs, places)


def _copy_mapped(job: Job, outputs: dict[str, torch.Tensor], places: dict[str, torch.Tensor]) -> object:
    from safetensors import safe_open

    for file in job.files:
        with safe_open(file, "pt") as opened:
            for name in opened.offset_keys():
                if name in places:
                    places[name].copy_(opened.get_tensor(name)[job.parts[name].index])
    return outputs


def pread_backend(job: Job) -> Timed:
    from safetensors import safe_open

    def tensors():
        for file in job.files:
            with safe_open(file, "pt", backend="pread") as opened:
                yield from ((n, opened.get_tensor(n)) for n in opened.offset_keys() if n in job.parts)

    return lambda: job.keep(tensors())


def read_all_then_cut(job: Job) -> Timed:
    """rtp-llm's method: read the tensors of an output whole, fuse them, and then cut."""
    from safetensors.torch import load_file

    def run() -> object:
        stored = {name: tensor.clone() for file in job.files for name, tensor in load_file(file).items()}
        outputs = {}
        for name, (shape, parts) in job.outputs.items():
            wholes = [stored.pop(part.name) for part in parts]
            if len(wholes) > 1:
                wholes = torch.cat(wholes).split([len(whole) for whole in wholes])
            cuts = [whole[part.index] for whole, part in zip(wholes, parts, strict=True)]
            outputs[name] = torch.cat(cuts).view(shape).to(job.device)
        return outputs

    return run


def transformers(job: Job) -> Timed:
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()

    def run() -> object:
        tensors = LlamaForCausalLM.from_pretrained(job.path, dtype=DTYPE, device_map=job.device).state_dict()
        for tensor in tensors.values():
            if tensor.is_cpu:
                tensor.view(-1)[:: 4096 // tensor.itemsize].sum()  # They may be mapped and still on disk.
        return dict(tensors)

    return run


def fastsafetensors(job: Job) -> Timed:
    from fastsafetensors import SafeTensorsFileLoader

    def run() -> object:
        loader = SafeTensorsFileLoader(None, job.device, nogds=True)
        if job.options.get("ep_size", 1) > 1:
            loader.set_tensor_filter(job.parts.__contains__)
        loader.add_filenames({0: job.files})
        buffers = loader.copy_files_to_device()
        return job.keep((name, buffers.get_tensor(name)) for name in job.parts)

    return run


def runai(job: Job) -> Timed:
    from runai_model_streamer import SafetensorsStreamer

    owned = job.is_whole and job.device == "cpu"
    if not owned:
        os.environ["RUNAI_STREAMER_MEMORY_LIMIT"] = str(512 << 20)  # Reusing buffers is faster.

    def run() -> object:
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(job.files, tensor_names=job.parts, owned=owned)
            return job.keep(streamer.get_tensors())

    return run


def instanttensor(job: Job) -> Timed:
    from instanttensor import safe_open

    def run() -> object:
        with safe_open(job.files, "pt", job.device, copy=job.is_whole) as opened:
            return job.keep((name, tensor) for name, tensor in opened.tensors() if name in job.parts)

    return run


def throttled_weightlib(job: Job) -> Timed:
    """Every request waits for `LATENCY`, and then for its turn on a link of `BANDWIDTH`."""
    from weightlib.checkpoint.places.local import LocalFile
    from weightlib.lazy.storage import Handle

    lock, open_file, free_at = threading.Lock(), LocalFile.open, 0.0

    class Throttled(Handle):
        def __init__(self, file: LocalFile) -> None:
            self._handle = open_file(file)

        def read_into(self, offset: int, buffer: memoryview) -> None:
            nonlocal free_at
            with lock:
                done = free_at = max(free_at, time.perf_counter() + LATENCY) + buffer.nbytes / BANDWIDTH
            self._handle.read_into(offset, buffer)
            time.sleep(max(done - time.perf_counter(), 0))

        def close(self) -> None:
            self._handle.close()

    LocalFile.open = lambda file: Throttled(file)
    return weightlib(job)


def link(job: Job) -> Timed:
    """The time that the rank's bytes take at `BANDWIDTH`."""
    return lambda: time.sleep(job.nbytes / BANDWIDTH)


def plan(job: Job) -> Timed:
    import weightlib as wl

    return lambda: wl.plan(job.path, **job.options)


def parse_headers(job: Job) -> Timed:
    return lambda: [read_header(file) for file in job.files]


_WEIGHTLIB = ("weightlib:load",)
_TRACING = ("weightlib.integrations:load_traced",)
_SAFETENSORS = ("safetensors.torch",)
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}

CONTENDERS = {
    "weightlib": Contender("weightlib", weightlib, _WEIGHTLIB),
    "map": Contender("map and copy", map_and_copy, _SAFETENSORS),
    "map-huge": Contender("map and copy, huge pages", map_and_copy, _SAFETENSORS, _HUGE_PAGES, _HUGE_PAGES),
    "reload": Contender("weightlib", reload, _WEIGHTLIB),
    "map-resident": Contender("map and copy, huge pages", map_into_resident, _SAFETENSORS, _HUGE_PAGES),
    "pread": Contender("safetensors pread", pread_backend, _SAFETENSORS),
    "read-all": Contender("read all, then shard", read_all_then_cut, _SAFETENSORS),
    "transformers": Contender("transformers", transformers, ("transformers:LlamaForCausalLM", "accelerate")),
    "fastsafetensors": Contender(
        "fastsafetensors", fastsafetensors, ("fastsafetensors",), {"FASTSAFETENSORS_ODIRECT": "0"}
    ),
    "runai": Contender(
        "Run:ai Model Streamer", runai, ("runai_model_streamer",), {"RUNAI_STREAMER_FS_STRATEGY": "sync_buffered"}
    ),
    "instanttensor": Contender("InstantTensor", instanttensor, ("instanttensor",), needs_cuda=True),
    "floor": Contender("floor: bare read", floor.bare_read),
    "pinned": Contender("floor: pinned copy", floor.pinned_copy, needs_cuda=True),
    "throttled": Contender("weightlib", throttled_weightlib, _WEIGHTLIB),
    "link": Contender("floor: the link", link),
    "plan": Contender("weightlib", plan, _WEIGHTLIB),
    "traced": Contender("weightlib", engine.traced, _TRACING),
    "tracing": Contender("weightlib", engine.traced_without_reading, _TRACING),
    "loader": Contender("floor: the engine's loader", engine.loader_alone),
    "json": Contender("floor: parse the headers", parse_headers),
    **{
        f"weightlib-{method}": Contender(
            f'weightlib, reader="{method}"', functools.partial(weightlib, reader=method), _WEIGHTLIB
        )
        for method in ("pread", "direct", "mapped")
    },
}
