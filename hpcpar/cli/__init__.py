"""The command shell, and what it offers to a solver's command."""

from hpcpar.cli.attempt import Attempt, RunOptions, earlier_case
from hpcpar.cli.cases import Solver, run_case
from hpcpar.cli.figures import draws, figure, no_pictures
from hpcpar.cli.options import Options, command
from hpcpar.cli.progress import compiling, progress, silence
from hpcpar.cli.stopping import stopping
from hpcpar.cli.summary import claim, conclude, earlier_summary, write_summary
from hpcpar.run.checkpoint import AFRESH

__all__ = [
    "AFRESH",
    "Attempt",
    "Options",
    "RunOptions",
    "Solver",
    "claim",
    "command",
    "compiling",
    "conclude",
    "draws",
    "earlier_case",
    "earlier_summary",
    "figure",
    "no_pictures",
    "progress",
    "run_case",
    "silence",
    "stopping",
    "write_summary",
]
