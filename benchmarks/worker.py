"""One run of one contender: python -m benchmarks.worker NAME. `runner.Worker` is the other end."""

import gc
import json
import os
import sys
import time
import traceback
import zlib

import torch

from benchmarks.checkpoints import evict
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.job import Job


def serve(contender: Contender) -> None:
    # A contender may print, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        contender.do_imports()
    except (ImportError, OSError) as error:
        print(json.dumps({"skipped": str(error)}), file=replies)
        return
    print("{}", file=replies)
    try:
        result = _measure(contender, json.loads(sys.stdin.readline()))
    except Exception as error:
        traceback.print_exc()
        result = {"error": repr(error)[:500]}
    print(json.dumps(result), file=replies)


def _measure(contender: Contender, request: dict) -> dict:
    job = Job(request["path"], request["options"], request["device"], request["cold"])
    if request["loads"]:
        job.work_out_share()
    on_gpu = job.device != "cpu"
    if on_gpu:
        torch.zeros(1, device=job.device)  # A server has its context before it loads.
    timed = contender.prepare(job)
    gc.collect()  # What the imports left behind is no part of the load.
    if job.cold:
        evict(job.files)
    if on_gpu:
        torch.cuda.synchronize(job.device)
    before, disk = anonymous_bytes("self"), _disk_bytes()
    started = time.perf_counter()
    outputs = timed()
    if on_gpu:
        torch.cuda.synchronize(job.device)
    result = {
        "seconds": time.perf_counter() - started,
        "disk_bytes": _disk_bytes() - disk,
        "anonymous_before": before,
        "anonymous_after": anonymous_bytes("self"),
    }
    if isinstance(outputs, dict):
        result["kept_bytes"] = sum(tensor.nbytes for tensor in outputs.values())
        result["file_backed"] = _is_file_backed(outputs, job.files)
        result["digest"] = _digest(outputs)
    return result


def _digest(outputs: dict[str, torch.Tensor]) -> int:
    """A quick checksum of names, shapes and bytes. Summing both ways makes it depend on their order."""
    digest = 0
    for name, tensor in sorted(outputs.items()):
        digest = zlib.crc32(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode(), digest)
        words = tensor.reshape(-1).view(torch.uint8).cpu().numpy().view("u8")
        table = words.reshape(-1, 512) if len(words) % 512 == 0 else words.reshape(1, -1)
        digest = zlib.crc32(table.sum(0).tobytes() + table.sum(1).tobytes(), digest)
    return digest


def _is_file_backed(outputs: dict[str, torch.Tensor], files: list[str]) -> bool:
    paths = tuple(os.path.realpath(file) for file in files)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if line.rstrip().endswith(paths)]
    return any(int(a, 16) <= t.data_ptr() < int(b, 16) for a, b in spans for t in outputs.values())


def _field(path: str, name: str) -> int:
    with open(path) as lines:
        return next((int(line.split()[1]) for line in lines if line.startswith(name)), 0)


def anonymous_bytes(pid: int | str) -> int:
    return _field(f"/proc/{pid}/status", "RssAnon:") << 10


def _disk_bytes() -> int:
    return _field("/proc/self/io", "read_bytes:")


if __name__ == "__main__":
    serve(CONTENDERS[sys.argv[1]])
