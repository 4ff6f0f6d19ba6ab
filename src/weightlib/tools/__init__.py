"""The work around loading. Each function is also a `weightlib` subcommand."""

from weightlib.tools.synthesis import synth

__all__ = ["synth"]
