"""The `weightlib` command. Nothing here imports torch until a subcommand runs."""

from weightlib.cli.program import main

__all__ = ["main"]
