"""Transport of the Sun's surface magnetic field; see docs/flux.md."""

from hpcpar.solvers.flux.evolution import evolve

__all__ = ["evolve"]
