"""A case, from its file to its results."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hpcpar as hp
from hpcpar import cli
from hpcpar.io import case as case_file
from hpcpar.io.together import together
from hpcpar.solvers.tsunami import results, terrain
from hpcpar.solvers.tsunami.case import Case
from hpcpar.solvers.tsunami.gauges import MOST_VALUES, Gauges
from hpcpar.solvers.tsunami.scheme import Physics
from hpcpar.solvers.tsunami.water import Water


def simulate(
    case: str | os.PathLike[str], out: str | os.PathLike[str], world: hp.World | None = None
) -> dict[str, Any]:
    """Run a case file, write the results into the folder `out`, and return the summary. Collective."""
    world, path, folder = world or hp.init(), Path(case), Path(out)
    with together(world.comm, f"read {path}"):
        settings = case_file.read(path, Case)
    end, interval = settings.time.end, settings.output.gauge_interval
    if interval and end / interval * (1 + len(settings.gauge)) > MOST_VALUES:
        raise hp.InputError(f"{path}: output.gauge_interval asks for more than {MOST_VALUES:,} values")
    water = _set_up(world, settings)
    gauges = Gauges(water, settings.gauge, interval)
    make_folder(world, folder)

    volume, steps, begun = water.volume(), 0, time.perf_counter()
    gauges.note()
    with cli.progress(world, "tsunami", end) as show:
        while water.time < end:
            water.step(end)
            gauges.note()
            steps += 1
            show(water.time, f"t = {water.time:.6g} s, step {steps}")
    gauges.flush()
    seconds = time.perf_counter() - begun

    title = settings.title or path.stem
    results.write(folder / "result.nc", water, title)
    with together(world.comm, f"write into {folder}"):
        if world.rank == 0:
            from hpcpar.solvers.tsunami import picture

            gauges.write(folder / "gauges.csv")
            picture.draw(folder / "overview.png", folder / "result.nc", title, settings.gauge, gauges.rows)
    return cli.write_summary(
        world,
        folder,
        seconds,
        steps=steps,
        cells=water.grid.shape[::-1],
        volume_initial=volume,
        volume_final=water.volume(),
    )


def make_folder(world: hp.World, folder: Path) -> None:
    """Make the folder for the results before the work, not after it."""
    with together(world.comm, f"make {folder}"):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise hp.InputError(f"cannot make the folder {folder}: {error.strerror}") from error


def _set_up(world: hp.World, case: Case) -> Water:
    grid, bed, surface = terrain.load(world, case)
    water = Water(grid, case.boundary.model_dump(), _physics(world, case, bed, surface), case.numerics.precision)
    water.fill(bed, surface, case.initial.sea_level)
    return water


def _physics(world: hp.World, case: Case, bed: NDArray[np.float64], surface: NDArray[np.float64]) -> Physics:
    """The constants, with the thresholds that the case leaves open scaled to its water."""
    wet = surface > bed
    deepest = world.max((surface - bed)[wet].max(initial=0))
    dry = case.physics.dry_depth or min(1e-3, 1e-5 * deepest or 1e-3)
    highest, lowest = world.max(surface[wet].max(initial=-np.inf)), world.min(surface[wet].min(initial=np.inf))
    level = min(
        max(case.initial.sea_level or 0, lowest), highest
    )  # the sea's, or the nearest to it that this water reaches
    amplitude = max(highest - level, level - lowest) if deepest else 0
    arrival = case.output.arrival_threshold or max(0.01 * amplitude, dry if amplitude <= 0 else 0)
    return Physics(case.physics.gravity, case.physics.gravity * case.physics.manning**2, dry, arrival)
