"""The command shell, and what it offers to a solver's command."""

from hpcpar.cli.options import Options, command
from hpcpar.cli.progress import progress
from hpcpar.cli.summary import earlier_summary, write_summary

__all__ = ["Options", "command", "earlier_summary", "progress", "write_summary"]
