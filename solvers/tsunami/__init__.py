"""Tsunamis and floods by the nonlinear shallow-water equations."""

from hpcpar.solvers.tsunami.simulation import simulate

__all__ = ["simulate"]
