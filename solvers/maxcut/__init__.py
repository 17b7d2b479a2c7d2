"""Maximum cuts and Ising ground states, by annealing or parallel tempering; see docs/maxcut.md."""

from hpcpar.solvers.maxcut.search import Settings, Solution, solve

__all__ = ["Settings", "Solution", "solve"]
