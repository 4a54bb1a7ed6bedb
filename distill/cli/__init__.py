"""The `distill` command."""

from distill.cli.commands import cli, main
from distill.cli.training import train

__all__ = ["cli", "main", "train"]
