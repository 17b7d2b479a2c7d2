"""Bundle adjustment by exact Levenberg-Marquardt; see docs/bundle.md."""

from hpcpar.solvers.bundle.arrays import Adjusted, adjust
from hpcpar.solvers.bundle.files import adjust_model
from hpcpar.solvers.bundle.problem import Settings

__all__ = ["Adjusted", "Settings", "adjust", "adjust_model"]
