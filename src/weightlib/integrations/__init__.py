"""Loading through an inference engine's own `load_weights`."""

from weightlib.integrations.engine_run import TraceReport
from weightlib.integrations.iterator import iter_weights
from weightlib.integrations.traced import load_traced

__all__ = ["TraceReport", "iter_weights", "load_traced"]
