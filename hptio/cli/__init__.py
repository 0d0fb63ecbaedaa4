"""The command line: arguments and display, no logic."""

from hptio.cli.commands import main

__all__ = ["main"]
