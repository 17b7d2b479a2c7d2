"""A case, from its file to its results."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hpcpar as hp
from hpcpar import cli
from hpcpar.io import case as case_file
from hpcpar.io import clock
from hpcpar.io.durations import Duration
from hpcpar.io.together import together
from hpcpar.solvers.tsunami import results, terrain
from hpcpar.solvers.tsunami.case import Case
from hpcpar.solvers.tsunami.gauges import MOST_VALUES, Gauges
from hpcpar.solvers.tsunami.scheme import Physics
from hpcpar.solvers.tsunami.water import Water

_RESULTS = ("result.nc", "gauges.csv", "overview.png")


def simulate(
    case: str | os.PathLike[str],
    out: str | os.PathLike[str],
    world: hp.World | None = None,
    *,
    overwrite: bool = False,
    checkpoint_every: int | Duration | None = "10min",
    max_wall: Duration | None = None,
) -> dict[str, Any]:
    """Run a case file, or resume it; write the results into the folder `out`, and return the summary. Collective."""
    world, path, folder = world or hp.init(), Path(case), Path(out)
    with clock.span("file", "read the case"):
        with together(world.comm, f"read {path}"):
            settings = case_file.read(path, Case)
        identity = case_file.identity(world.comm, settings, exclude={"title": True, "time": {"end"}})
    end, interval = settings.time.end, settings.output.gauge_interval
    if interval and end / interval * (1 + len(settings.gauge)) > MOST_VALUES:
        raise hp.InputError(f"{path}: output.gauge_interval asks for more than {MOST_VALUES:,} values")
    water = _set_up(world, settings)
    gauges = Gauges(water, settings.gauge, interval)
    gauges.note()
    volume, state = water.volume(), {"water": water, "gauges": gauges, "seconds": 0.0}

    run = hp.Run(world, folder, state=state, case=identity, overwrite=overwrite, max_wall=max_wall)
    with contextlib.closing(run):
        if water.time > end:
            raise hp.InputError(f"{folder} is already at t = {water.time:g} s, past time.end; use --overwrite")
        if summary := cli.earlier_summary(world, folder, _RESULTS, trust=run.restored, end_time=end):
            return summary
        seconds = _advance(run, water, gauges, end, checkpoint_every)
        with clock.span("file", "write the results"):
            _write_results(folder, water, gauges, settings, settings.title or path.stem)
        keys = {"steps": run.step + (end > 0), "cells": list(water.grid.shape[::-1]), "end_time": end}
        return cli.write_summary(world, folder, seconds, **keys, volume_initial=volume, volume_final=water.volume())


def _advance(run: hp.Run, water: Water, gauges: Gauges, end: float, checkpoint_every: Any) -> float:
    """Run to the end, and return the seconds that took, over all attempts."""
    begun = clock.working_time() - run.state["seconds"]
    world = water.grid.world
    with cli.progress(world, "tsunami", end, water.time) as show:
        for step in run.steps(checkpoint_every=checkpoint_every):
            if (time := water.time + water.stable_step()) >= end:
                break
            water.step_to(time)
            gauges.note()
            show(water.time, f"t = {water.time:.6g} s, step {step + 1}")
            if step % 64 == 0:
                run.state["seconds"] = world.broadcast(clock.working_time() - begun)
        # The last step is cut short to land on the end. It stays out of the checkpoint, so that
        # raising the end later gives the bits of a run that never paused there.
        run.checkpoint()
        if end > water.time:
            water.step_to(end)
            water.stable_step()
            gauges.note()
        show(end, f"t = {end:.6g} s, step {run.step + 1}")
    gauges.flush()
    return float(clock.working_time() - begun)


def _write_results(folder: Path, water: Water, gauges: Gauges, case: Case, title: str) -> None:
    world = water.grid.world
    results.write(folder / "result.nc", water, title)
    with together(world.comm, f"write into {folder}"):
        if world.rank == 0:
            from hpcpar.solvers.tsunami import picture

            gauges.write(folder / "gauges.csv")
            picture.draw(folder / "overview.png", folder / "result.nc", title, case.gauge, gauges.rows)


def _set_up(world: hp.World, case: Case) -> Water:
    with clock.span("file", "read the terrain"):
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
