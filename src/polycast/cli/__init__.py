"""The `polycast` command. It holds no mathematics, and imports NumPy only once a command runs."""

from polycast.cli.app import main

__all__ = ["main"]
