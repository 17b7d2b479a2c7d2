"""A case, from its file to its results."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hpcpar as hp
from hpcpar import cli
from hpcpar.io import case as case_file
from hpcpar.io import clock
from hpcpar.io.durations import Duration
from hpcpar.io.together import together
from hpcpar.solvers.tsunami.case import PRESENTATION, Case
from hpcpar.solvers.tsunami.gauges import Gauges
from hpcpar.solvers.tsunami.outputs import Outputs
from hpcpar.solvers.tsunami.water import Water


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
    solver = cli.Solver(Case, _solve, "result.nc", "max_surface")
    options: Any = {"overwrite": overwrite, "checkpoint_every": checkpoint_every, "max_wall": max_wall}
    return cli.run_case(world or hp.init(), Path(case), Path(out), solver, **options)


def _solve(
    world: hp.World,
    path: Path,
    settings: Case,
    changes: Mapping[str, Any],
    folder: Path,
    *,
    checkpoint_every: Any,
    **options: Any,
) -> dict[str, Any]:
    with clock.span("file", "set up the case"):
        with together(world.comm, f"read {path}"):
            outputs = Outputs(folder, path, settings, changes)
        water = Water(world, settings)
        identity = case_file.identity(world.comm, settings, exclude=PRESENTATION)
    gauges, end = Gauges(water, settings.gauge, settings.output.gauge_interval), settings.time.end
    gauges.note()
    volume, state = water.volume(), {"water": water, "gauges": gauges, "seconds": 0.0, "snapshots": 0}

    run = hp.Run(world, folder, state=state, case=identity, **options)
    with contextlib.closing(run):
        if water.time > end:
            raise hp.InputError(f"{folder} is already at t = {water.time:g} s, past time.end; use --overwrite")
        expected = {"end_time": end, "case_sha256": outputs.case_digest}
        if summary := cli.earlier_summary(world, folder, outputs.files, trust=run.restored, **expected):
            return summary
        outputs.clear(world, snapshots_from=run.state["snapshots"])
        seconds, steps = _advance(run, water, gauges, outputs, end, checkpoint_every)
        outputs.write(water, gauges)
        keys = {"steps": steps, "cells": list(water.grid.shape[::-1]), "volume_initial": volume}
        return cli.write_summary(world, folder, seconds, **keys, volume_final=water.volume(), **expected)


def _advance(run: hp.Run, water: Water, gauges: Gauges, outputs: Outputs, end: float, every: Any) -> tuple[float, int]:
    """Run to the end. Returns the seconds and the steps that took, over all attempts."""
    world, state, begun = water.grid.world, run.state, clock.working_time() - run.state["seconds"]

    def snapshot_if_due() -> None:
        if outputs.snapshot_time(state["snapshots"]) <= water.time * (1 + 1e-12):
            outputs.snapshot(state["snapshots"], water)
            state["snapshots"] += 1

    def step_to(time: float) -> None:
        water.step_to(time)
        gauges.note()
        snapshot_if_due()
        show(time, f"t = {time:.6g} s, step {run.step + 1}")

    snapshot_if_due()
    with cli.progress(world, "tsunami", end, water.time) as show:
        for step in run.steps(checkpoint_every=every):
            if (time := min(water.next_time(), outputs.snapshot_time(state["snapshots"]))) >= end:
                break
            step_to(time)
            if step % 64 == 0:
                state["seconds"] = world.broadcast(clock.working_time() - begun)
        # The last step is cut short to land on the end. It stays out of the checkpoint, so that
        # raising the end later gives the bits of a run that never paused there.
        run.checkpoint()
        if last := end > water.time:
            step_to(end)
            water.next_time()  # raises if that step went wrong
    gauges.flush()
    return float(clock.working_time() - begun), run.step + last
