"""Voronoi and radical cells of points in three dimensions."""

from hpcpar.solvers.voronoi.cells import Cells
from hpcpar.solvers.voronoi.files import tessellate_file
from hpcpar.solvers.voronoi.tessellation import tessellate

__all__ = ["Cells", "tessellate", "tessellate_file"]
