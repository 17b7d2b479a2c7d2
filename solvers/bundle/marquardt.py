"""Levenberg-Marquardt iterations on the whole problem."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar.solvers.bundle import schur
from hpcpar.solvers.bundle.cameras import Cameras, Flags, Unknowns, Values
from hpcpar.solvers.bundle.partition import Partition
from hpcpar.solvers.bundle.problem import Problem, Settings
from hpcpar.solvers.bundle.projection import LOSSES, Array, Loss
from hpcpar.solvers.bundle.reduced import Reduced
from hpcpar.solvers.bundle.schur import Scene, Tracks

FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-4, 1e-10, 1e10
"""Of the diagonal of J'J, which makes steps independent of units.

Any part of a scene that nothing holds can be moved, turned and scaled at no cost. The gradient has no share in those
directions, so the least damping keeps the system positive, far above rounding, and the steps out of them.
"""


class Solver:
    """The estimate, and its iterations. All methods are collective."""

    def __init__(self, world: hp.World, problem: Problem, unknowns: Unknowns, held: Flags, settings: Settings) -> None:
        self.world, self._unknowns, self._tolerance = world, unknowns, settings.tolerance
        self.part = part = Partition(world, problem, held)
        self._share, xp, count = len(held), world.xp, len(part.rows)
        self._tracks, self._held = Tracks(*map(xp.asarray, part.tracks)), xp.asarray(part.deal(held))
        self.system = Reduced(world, part, self._tracks, unknowns, settings.method)
        self._loss = Loss(LOSSES.index(settings.loss), float(settings.loss_scale))
        self._factors, self._y, self._each = xp.empty((count, schur.FACTOR)), xp.empty((count, 3)), xp.empty(count)
        self.cameras = problem.cameras
        self._scene = self._scene_of(self.cameras, xp.asarray(part.deal(problem.points)))
        self.cost = self._cost_of(self._scene)
        self.damping, self._growth, self.stopped = FIRST_DAMPING, 2.0, ""

    def _scene_of(self, cameras: Cameras, points: Array) -> Scene:
        return Scene(self.world.xp.asarray(cameras.table(self.part.images)), points, self._loss)

    def _cost_of(self, scene: Scene, squares: Array = None) -> float:
        squares = self._each[:0] if squares is None else squares
        self.world.apply(schur.measure, len(self._each), self._each, squares, self._tracks, scene, cost=30)
        return float(self.world.sum(self._each.sum().item()))

    def iterate(self) -> None:
        """Try a step. Damping follows Nielsen's rule. May set `stopped` to a reason."""
        world, scene, count, negligible = self.world, self._scene, len(self._each), self._tolerance * self.cost
        world.apply(schur.eliminate, count, self._factors, self._held, self._tracks, scene, self.damping, cost=100)
        fall, predicted = -math.inf, math.inf
        solved = self.system.solve(self.cameras, scene, self._factors, self.damping, negligible)
        if solved and np.isfinite(solved[0]).all():
            step, x, gain = solved
            points, given = world.xp.empty_like(scene.points), (self._factors, self._tracks, scene, self.system.width)
            world.apply(schur.to_points, count, self._y, x, *given, cost=100)
            world.apply(schur.move, count, points, self._each, scene.points, self._y, self._factors)
            predicted = world.sum(gain + self._each.sum().item())
            cameras = self._unknowns.moved(self.cameras, step)
            trial = self._scene_of(cameras, points)
            fall = self.cost - (cost := self._cost_of(trial))
        if predicted > 0 and fall > 1e-3 * predicted:
            self.cameras, self._scene, self.cost, self._growth = cameras, trial, cost, 2.0
            self.damping = max(self.damping * max(1 / 3, 1 - (2 * min(fall / predicted, 1) - 1) ** 3), LEAST_DAMPING)
        else:
            self.damping, self._growth = self.damping * self._growth, 2 * self._growth
        if max(fall, abs(predicted)) <= negligible:
            self.stopped = f"converged: a step changes the cost by less than {self._tolerance:g} of it"
        elif self.damping > MOST_DAMPING:
            self.stopped = "converged: no step lowers the cost"

    def points(self) -> Values:
        """This rank's points, in the partition's order."""
        return self.world.to_host(self._scene.points)

    def squares(self) -> Values:
        """Each observation's squared residual, with its sign bit set if the point is not in front of the camera."""
        self._cost_of(self._scene, squares := self.world.xp.empty(len(self._tracks.image)))
        return self.world.to_host(squares)

    def checkpoint(self) -> dict[str, Any]:
        """All that changes, for `hp.Run`. Points are in the input's order."""
        points = hp.Shard(self.part.collect(self.points()), (self.part.first, 0), (self.part.total, 3))
        cameras = {name: getattr(self.cameras, name) for name in ("frames", "sensors", "lenses")}
        return {"points": points, **cameras, "damping": self.damping, "growth": self._growth, "stopped": self.stopped}

    def restore(self, saved: Any) -> None:
        """Take up the state of a checkpoint."""
        points = np.empty((self._share, 3))
        saved.fill("points", hp.Shard(points, (self.part.first, 0), (self.part.total, 3)))
        cameras = {name: saved[name] for name in ("frames", "sensors", "lenses")}
        self.cameras = dataclasses.replace(self.cameras, **cameras)
        self._scene = self._scene_of(self.cameras, self.world.xp.asarray(self.part.deal(points)))
        self.cost = self._cost_of(self._scene)
        self.damping, self._growth, self.stopped = saved["damping"], saved["growth"], saved["stopped"]
