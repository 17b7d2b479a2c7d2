"""The mapper's tracks as problems for the solver of `hpcpar bundle`."""

from __future__ import annotations

import numpy as np

from hpcpar.solvers.bundle import observation, schur, segments
from hpcpar.solvers.bundle.cameras import Cameras, Unknowns
from hpcpar.solvers.bundle.mapper.inputs import Inputs
from hpcpar.solvers.bundle.mapper.tracks import Observations
from hpcpar.solvers.bundle.marquardt import INITIAL_DAMPING, Solver
from hpcpar.solvers.bundle.problem import Problem, Settings
from hpcpar.solvers.bundle.projection import Array, Loss


def problem_of(inputs: Inputs, cameras: Cameras, tracks: Observations, points: Array) -> Problem:
    """For the `cameras` of the `inputs`, and this rank's `tracks` with their `points`. Collective."""
    first = inputs.world.exscan(len(points))
    ids = inputs.image_ids, inputs.lens_ids
    point = first + tracks.track.astype(np.int64)
    return Problem(
        cameras, inputs.models, *ids, points, first + np.arange(len(points)), tracks.image, point, tracks.pixel
    )


def minimize(
    inputs: Inputs, problem: Problem, unknowns: Unknowns, settings: Settings, damping: float = INITIAL_DAMPING
) -> tuple[Cameras, Array]:
    """The cameras, and this rank's points on the device, at which LM from this `damping` stops. Collective."""
    world = inputs.world
    if not world.sum(len(problem.image)):
        assert isinstance(problem.cameras, Cameras)
        return problem.cameras, problem.points
    solver = Solver(world, problem, unknowns, np.zeros(len(problem.points), bool), settings)
    solver.damping = damping
    for _ in range(settings.max_iterations):
        solver.iterate(corrects=True)
        if solver.stopped:
            break
    return solver.cameras, world.xp.asarray(solver.part.to_input(solver.points()))


def squares(inputs: Inputs, cameras: Cameras, tracks: Observations, points: Array) -> Array:
    """As `Solver.squares`, but on the device, for these `cameras`, `tracks` and `points`. Not collective."""
    world, xp = inputs.world, inputs.world.xp
    order = segments.layout(world)
    images = xp.asarray(cameras.table(np.arange(len(cameras.frame_of))), order=order)
    lenses, kinds = observation.needs_lenses(inputs.models), observation.kinds_of(inputs.models)
    scene = schur.Scene(images, xp.asarray(points, order=order), Loss(0, 1.0), lenses, kinds=kinds)
    unindexed = schur.Tracks(
        tracks.starts, tracks.image, tracks.track, tracks.pixel, tracks.track[:0], tracks.starts[:1]
    )
    found = xp.empty(len(tracks.image))
    world.apply(schur.evaluate_cost, len(points), xp.empty(len(points)), found, unindexed, scene, cost=30)
    return found
