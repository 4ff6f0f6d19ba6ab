"""One process of `benchmarks.gpu`: python -m benchmarks.gpu_worker RESULTS FOLDER MODEL WHAT [ROW]"""

import gc
import os
import platform
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks import checkpoints, contenders, gpu_report
from benchmarks.job import Job
from benchmarks.rows import ROWS
from benchmarks.runner import warm
from tests import simcuda

DEVICE = "cuda:0"
SLOT_MIB, WORKERS = (4, 8, 16, 32), (4, 8, 16, 32)
_WARM_RUNS = 3
_LORA_RANK = 16


def main(results: str, folder: str, model: str, what: str, row: str = "") -> None:
    record = partial(gpu_report.append, Path(results))
    if what == "machine":
        if not torch.cuda.is_available():
            sys.exit(f"error: torch {torch.__version__} sees no CUDA device. To rehearse: make test-gpu SIMULATE=1")
        versions = {"python": platform.python_version(), "torch": torch.__version__}
        device, cpus = torch.cuda.get_device_name(0), len(os.sched_getaffinity(0))
        record(step=what, device=device, simulated=simcuda.is_active(), cpus=cpus, model=model, **versions)
        return
    path = checkpoints.prepare_filled(model, Path(folder))
    if what == "checkpoint":
        return
    job = Job(str(path), ROWS[row].options, DEVICE, ROWS[row].cold)
    job.work_out_share()
    if not job.cold:
        with ThreadPoolExecutor(len(job.files)) as pool:
            list(pool.map(warm, ([file] for file in job.files)))
    torch.zeros(1, device=DEVICE)  # A server has its context before it loads.
    measure = partial(_measure, job, partial(record, row=row))
    if what == "computed":
        _computed(job, measure)
    elif what == "sweep":
        _sweep(job, measure)
    else:
        contender = contenders.CONTENDERS[what]
        os.environ.update(contender.cold_environment if job.cold else contender.warm_environment)
        contender.do_imports()
        measure(contender.prepare(job), contender=what)


def _computed(job: Job, measure: Callable) -> None:
    import weightlib as wl

    factors = {}
    for part in job.parts.values():
        if "_proj" in part.name:
            module, (rows, columns) = part.name.removesuffix(".weight"), part.stored_shape
            factors[f"{module}.lora_A.weight"] = torch.randn(_LORA_RANK, columns, dtype=torch.bfloat16) / 100
            factors[f"{module}.lora_B.weight"] = torch.randn(rows, _LORA_RANK, dtype=torch.bfloat16) / 100
    work = {
        "merge": {"lora": wl.Adapter(factors, config={"r": _LORA_RANK, "lora_alpha": _LORA_RANK})},
        "fp8_block": {"quantize": "fp8_block"},
        "int4_group": {"quantize": "int4_group"},
        "float16": {"dtype": "float16"},
    }
    for name, options in work.items():
        measure(contenders.weightlib(job, **options), contender="computed", work=name)


def _sweep(job: Job, measure: Callable) -> None:
    from weightlib.runtime import pipeline, reader

    for workers in WORKERS:
        for mib in SLOT_MIB:
            with (
                mock.patch.object(pipeline, "SLOT_BYTES", mib << 20),
                mock.patch.multiple(reader, MAX_THREADS=workers, usable_cpus=partial(int, workers)),
            ):
                measure(contenders.weightlib(job), contender="sweep", slot_mib=mib, workers=workers)


def _measure(job: Job, record: Callable, timed: Callable, **about: object) -> None:
    """The first run also pins memory and loads kernels. Every run allocates its outputs from the driver."""
    for run in range(1 if job.cold else _WARM_RUNS):
        gc.collect()
        if not simcuda.is_active():
            torch.cuda.empty_cache()
        if job.cold:
            checkpoints.evict(job.files)
        torch.cuda.synchronize()
        started = time.perf_counter()
        outputs = timed()
        torch.cuda.synchronize()
        result = {"seconds": time.perf_counter() - started, "bytes": job.nbytes}
        if isinstance(outputs, Mapping) and not run and about["contender"] != "computed":
            result["digest"] = _digest(outputs)
        record(**about, **result)
        del outputs


def _digest(outputs: Mapping[str, torch.Tensor]) -> int:
    """A checksum that depends on the order of the bytes, and is taken on the device."""
    sums = []
    for _, tensor in sorted(outputs.items()):
        words = tensor.reshape(-1).view(torch.int64)
        sums.append(words.mul(torch.arange(1, 2 * len(words), 2, device=words.device)).sum())
    return hash(tuple(torch.stack(sums).tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
