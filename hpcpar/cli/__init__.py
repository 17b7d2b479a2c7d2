"""The command shell, and what it offers to a solver's command."""

from hpcpar.cli.cases import Solver, conclude, run_case
from hpcpar.cli.options import Options, command
from hpcpar.cli.progress import progress
from hpcpar.cli.summary import earlier_summary, write_summary

__all__ = ["Options", "Solver", "command", "conclude", "earlier_summary", "progress", "run_case", "write_summary"]
