"""The command line. A command imports torch only once it needs tensors."""

from dcheckpoint.cli.commands import main

__all__ = ["main"]
