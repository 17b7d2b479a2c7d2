"""Fluxes, polar fields and dipoles over time, and their picture."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from hpcpar import cli
from hpcpar.io.parallel.atomic import replacing
from hpcpar.io.parallel.hdf5 import open_for_reading
from hpcpar.solvers.flux.surface import RADIUS, Surface

COLUMNS = "hours", "positive_flux", "negative_flux", "north_field", "south_field", "axial_dipole", "equatorial_dipole"
_CAP = math.radians(30)
_BANDS = 180


def measure(surface: Surface, hours: float) -> Any:
    """The `COLUMNS` of `surface` at `hours`, then the mean field on 180 circles of latitude. Collective.

    Each row of nodes is summed on one rank, and the rows on all, so the bits do not depend on the ranks.
    """
    by_row = np.array([surface.theta[:, 0], surface.areas, *surface.sums.moments(surface.b)])
    theta, area, net, positive, x, y = surface.all_rows(by_row)
    maxwells = (RADIUS * 1e5) ** 2
    dipole = 3 / (4 * math.pi) * area
    count = surface.grid.shape[1]
    fluxes = (maxwells * math.fsum(area * part) for part in (positive, net - positive))
    caps = (
        math.fsum((area * net)[cap]) / math.fsum(area[cap]) / count for cap in (theta < _CAP, theta > math.pi - _CAP)
    )
    equatorial = math.hypot(*(math.fsum(dipole * np.sin(theta) * part) for part in (x, y)))
    bands = np.interp(np.linspace(0, math.pi, _BANDS), theta, net / count)
    return np.array([hours, *fluxes, *caps, math.fsum(dipole * np.cos(theta) * net), equatorial, *bands])


def write(folder: Path, rows: Any) -> None:
    """Write `history.csv` and `overview.png` into `folder`, from its `map.h5` and `measure`'s `rows`. For one rank."""
    with replacing(folder / "history.csv") as partial:
        np.savetxt(partial, rows[:, : len(COLUMNS)], "%.17g", ",", header=",".join(COLUMNS), comments="")
    if cli.draws(folder / "overview.png"):
        _draw(folder, rows)


def _draw(folder: Path, rows: Any) -> None:
    with cli.figure(folder / "overview.png", (11, 8.5)) as figure:
        with open_for_reading(folder / "map.h5") as file:
            stride = -(-file["Data"].shape[1] // 1100)
            field = file["Data"][::stride, ::stride]
        axes = figure.subplot_mosaic(
            [["map", "map"], ["butterfly", "dipole"]], height_ratios=(5, 3), width_ratios=(3, 2)
        )
        days = rows[:, 0] / 24
        bands = rows[:, len(COLUMNS) :].T
        meshes = {"map": (np.linspace(0, 360, field.shape[1]), field), "butterfly": (days, bands)}
        for name, (x, values) in meshes.items():
            top = np.quantile(abs(values), 0.98) or 1
            mesh = axes[name].pcolormesh(
                x, np.linspace(90, -90, len(values)), values, cmap="RdBu_r", vmin=-top, vmax=top
            )
            figure.colorbar(mesh, label="gauss", extend="both", pad=0.01)
            axes[name].set(ylabel="latitude", yticks=range(-90, 91, 45), ylim=(-90, 90))
        axes["map"].set(xlabel="longitude", title=f"radial field after {days[-1]:g} days")
        axes["butterfly"].set(xlabel="days", title="mean along each latitude")
        for name in COLUMNS[3:]:
            axes["dipole"].plot(days, rows[:, COLUMNS.index(name)], label=name.replace("_", " "))
        axes["dipole"].set(xlabel="days", ylabel="gauss")
        axes["dipole"].legend(frameon=False, fontsize=9, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
