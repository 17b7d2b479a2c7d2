"""`result.nc`."""

from __future__ import annotations

import math
from pathlib import Path

import h5py
import numpy as np

import hpcpar as hp
from hpcpar.io import netcdf
from hpcpar.solvers.tsunami import scheme
from hpcpar.solvers.tsunami.water import Water

_ABOUT = {
    "bed": ("elevation of the bed at the end", "m"),
    "depth": ("depth of water at the end", "m"),
    "max_surface": ("highest elevation of the surface", "m"),
    "max_depth": ("greatest depth of water", "m"),
    "max_speed": ("greatest speed of the flow", "m s-1"),
    "arrival_time": ("time at which the wave arrived", "s"),
}


def write(path: Path, water: Water, title: str) -> None:
    """Write the final state and the maxima. Collective."""
    grid = water.grid
    components = scheme.MAX_SURFACE, scheme.MAX_DEPTH, scheme.MAX_SPEED, scheme.ARRIVAL
    fields = [water.bed, water.depth, *(grid.wrap(water.record.data[c]) for c in components)]

    def describe(file: h5py.File) -> None:
        axes = {
            name: (lo + (np.arange(n) + 0.5) * step, {"units": "m", "axis": name.upper()})
            for name, (lo, _), step, n in zip("yx", grid.extent, grid.spacing, grid.shape, strict=True)
        }
        variables = {
            name: {"long_name": text, "units": units, "_FillValue": math.nan} for name, (text, units) in _ABOUT.items()
        }
        about = {"title": title, "source": f"hpcpar {hp.__version__}", "end_time": water.time}
        netcdf.describe(file, axes, variables, about)

    hp.save(path, dict(zip(_ABOUT, fields, strict=True)), describe=describe)
