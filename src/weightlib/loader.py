"""The entry points for whole models."""

import time
from typing import Any

from weightlib.checkpoint import Source, open_checkpoint
from weightlib.loading.model import plan_model
from weightlib.loading.plan import Plan
from weightlib.loading.result import Weights
from weightlib.options import LoadConfig, resolve_options
from weightlib.runtime.executor import Executor
from weightlib.weights.blueprint import PostProcess


def plan(source: Source, config: LoadConfig | None = None, **options: Any) -> Plan:
    """Work out a rank's load from headers alone. Options are `LoadConfig`'s fields, and override `config`."""
    config = resolve_options(config, options)
    checkpoint = open_checkpoint(source, revision=config.revision)
    return Plan(checkpoint, plan_model(checkpoint, config))


def load(
    source: Source,
    config: LoadConfig | None = None,
    *,
    post_process: PostProcess | None = None,
    **options: Any,
) -> Weights:
    """Load a rank's share of a model. Options are `LoadConfig`'s fields, and override `config`.

    `post_process(module, tensors)` runs last, on the device, once for each module.
    """
    started = time.perf_counter()
    planned = plan(source, config, **options)
    return planned._run(Executor(planned.config.reader, planned.config.progress), post_process, started)
