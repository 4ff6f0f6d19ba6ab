"""A model with a loader of its own, which narrows and copies each tensor: the least that an engine's does."""

import torch
from torch import nn

from benchmarks.checkpoints import read_header
from benchmarks.job import Job

_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "BF16": torch.bfloat16, "F32": torch.float32}


class EngineModel(nn.Module):
    """Has a parameter for each output of `job`, which no one has touched."""

    def __init__(self, job: Job, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__()
        self.outputs, self._places = {}, {}
        for n, (name, (shape, parts)) in enumerate(job.outputs.items()):
            parameter = nn.Parameter(torch.empty(shape, dtype=dtypes[parts[0].name], device=job.device), False)
            self.register_parameter(str(n), parameter)
            self.outputs[name] = parameter.data
            is_stack, row = len(shape) > len(parts[0].shape), 0
            for part in parts:
                axis = int(part.shape[1:] != part.stored_shape[1:])
                expert, first = divmod(row, shape[1]) if is_stack else (None, row)
                self._places[part.name] = (parameter, expert, first, axis, part.index[axis].start, part.shape)
                row += part.shape[0]

    def load_weights(self, pairs, copy=torch.Tensor.copy_) -> None:
        for name, loaded in pairs:
            if name not in self._places:
                continue
            parameter, expert, first, axis, start, shape = self._places[name]
            target = parameter.data if expert is None else parameter.data[expert]
            target = target.narrow(0, first, shape[0])
            loaded = loaded.narrow(axis, start, target.shape[axis])
            assert loaded.shape == target.shape
            copy(target, loaded)


def stored_dtypes(job: Job) -> dict[str, torch.dtype]:
    return {name: _DTYPES[entry["dtype"]] for file in job.files for name, entry in read_header(file)[1].items()}


def traced(job: Job):
    from weightlib.integrations import load_traced

    dtypes = stored_dtypes(job)

    def run() -> object:
        load_traced(model := EngineModel(job, dtypes), job.path)
        return model.outputs

    return run


def traced_without_reading(job: Job):
    """Opening, planning, tracing and accounting, with an executor that drops what it is given."""
    from unittest import mock

    from weightlib.integrations import load_traced
    from weightlib.runtime.executor import Executor

    job.work_out_share()
    model = EngineModel(job, stored_dtypes(job))

    def run() -> object:
        with mock.patch.object(Executor, "fill", lambda executor, fills: None):
            return load_traced(model, job.path)

    return run


def loader_alone(job: Job):
    """Parsing the headers, and the model's loader with its copies left out."""
    job.work_out_share()
    model = EngineModel(job, stored_dtypes(job))
    blanks = {shape: torch.empty(shape) for shape in {part.stored_shape for part in job.parts.values()}}

    def run() -> None:
        entries = (item for file in job.files for item in read_header(file)[1].items())
        model.load_weights(((name, blanks[tuple(entry["shape"])]) for name, entry in entries), lambda *_: None)

    return run
