"""From a case's files to this rank's block of the grid."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

import hpcpar as hp
from hpcpar.io import esri
from hpcpar.io.raster import Raster
from hpcpar.io.together import together
from hpcpar.solvers.tsunami.case import Case
from hpcpar.solvers.tsunami.scheme import HALO


def load(world: hp.World, case: Case) -> tuple[hp.Grid, NDArray[np.float64], NDArray[np.float64]]:
    """The grid, with a cell centered on each of the bed's values, and this rank's bed and surface. Collective."""
    with together(world.comm, "read the bed"):
        raster = esri.open(case.bed.file)
    (dx, dy), x, y = raster.spacing, raster.x, raster.y
    extent = (y[0] - dy / 2, y[-1] + dy / 2), (x[0] - dx / 2, x[-1] + dx / 2)
    grid = hp.Grid(world, (len(y), len(x)), extent=extent, halo=HALO)
    with together(world.comm, "read the bed and the surface"):
        bed = raster.read(*grid.slices) * (-1 if case.bed.positive == "down" else 1)
        if len(holes := np.argwhere(np.isnan(bed))):
            j, i = holes[0] + [owned.start for owned in grid.slices]
            raise hp.InputError(f"{raster.path} has no value at x = {x[i]:.10g}, y = {y[j]:.10g}")
        surface = np.full_like(bed, case.initial.sea_level or 0)
        if case.initial.surface:
            surface = _on_same_points(esri.open(case.initial.surface), raster).read(*grid.slices)
    return grid, bed, surface


def _on_same_points(surface: Raster, bed: Raster) -> Raster:
    for ours, theirs, step in zip((surface.x, surface.y), (bed.x, bed.y), bed.spacing, strict=True):
        if len(ours) != len(theirs) or np.abs(ours - theirs).max() > step / 100:
            raise hp.InputError(f"{surface.path} must have the same rows, columns and corner as {bed.path}")
    return surface
