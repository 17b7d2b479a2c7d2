"""Levenberg-Marquardt (LM) iterations on the whole problem.

With the residuals r, their Jacobian J, the gradient g = J'r and D = diag(J'J), a step solves

    (J'J + damping D) step = -g

`schur` eliminates the points from that, `reduced` solves for the cameras, and back-substitution gives the points. The
gain ratio is the actual decrease of the cost over the decrease that the linear model predicts. A step is accepted if
that is above 1e-3, and the damping follows it by Nielsen's rule. The damping is the inverse of Ceres's trust region
radius.

A robust loss reweights r and J (IRLS). That overstates the curvature along a large residual, so steps fall short and
converge linearly. The true curvature there, of Triggs's correction, is zero or negative, and steps overshoot. So the
curvature is kept above a floor, which starts at that of IRLS, falls while steps gain more than was predicted, and
rises when they gain much less.

Where the cost has a curved valley, as when a block bends against its lens's distortion, a long step ends on the slope,
and is rejected although it is right to first order. A second-order correction is one more step from there, with enough
damping to go straight down the slope. The two are then judged as one.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import hpcpar as hp
from hpcpar.solvers.bundle import point_batches, schur, segments, triangulation
from hpcpar.solvers.bundle.camera_shares import CameraShare
from hpcpar.solvers.bundle.cameras import Cameras, Flags, Selection, Unknowns, Values
from hpcpar.solvers.bundle.observation import kinds_of, needs_lenses
from hpcpar.solvers.bundle.partition import Partition
from hpcpar.solvers.bundle.priors import CenterTerms, ControlTerms
from hpcpar.solvers.bundle.problem import Problem, Settings
from hpcpar.solvers.bundle.projection import LOSSES, Array, Loss
from hpcpar.solvers.bundle.reduced import ReducedCameraSystem
from hpcpar.solvers.bundle.schur import Scene

INITIAL_DAMPING = 1e-4
MIN_DAMPING = 1e-10
MAX_DAMPING = 1e10
"""Relative to the diagonal of J'J, which makes steps independent of units.

The gauge need not be fixed: any part of a scene that nothing holds can be translated, rotated and scaled at no cost.
The gradient has no component in those directions, so the least damping keeps the system positive definite, far above
rounding, and keeps the steps out of them.
"""
_CORRECTION_DAMPING = 1e-4
_MIN_CURVATURE = 1e-3
_COST_RESOLUTION = 1e-6
_PIXEL_RESOLUTION = 1e-5
"""A share of the cost, and a residual. Both are above rounding, even in map coordinates, and far below any noise."""
CONVERGED = "converged: "
FAILED = "failed: "
"""How a reason for stopping begins. Checkpoints hold these words."""


class _Trial(NamedTuple):
    """Where a step leads, and the decrease of the cost that the linear model predicts for it."""

    cameras: Cameras
    scene: Scene
    cost: float
    predicted: float


def _why_rejected(trial: _Trial | None) -> str:
    """Of a step at the most damping."""
    if trial is None:
        return "the linear system has no finite solution at any damping; some values may be far too large or small"
    if not math.isfinite(trial.cost):
        return "even the smallest step gives a cost that is not finite; some values may be far too large or small"
    return "no step lowers the cost, though its gradient is not zero; a point may be close to a camera's plane"


class Solver:
    """The estimate, and its LM iterations. Collective.

    Args:
        world: the ranks.
        problem: this rank's share.
        unknowns, held: as `Problem.unknowns` gives them.
        settings: for the loss, the method and the tolerance.

    Attributes:
        part: the partition of the points.
        held: (p,), on the device, for this rank's points.
        system: the reduced camera system.
        share: this rank's of the cameras, as they were at the start.
        cost, damping: the present ones.
        stopped: why the iterations have ended, or "".
    """

    def __init__(self, world: hp.World, problem: Problem, unknowns: Unknowns, held: Flags, settings: Settings) -> None:
        self.world = world
        self._tolerance = settings.tolerance
        self._loss = Loss(LOSSES.index(settings.loss), float(settings.loss_scale))
        self._share_size = len(held)
        self._observations: int = world.sum(len(problem.image))

        xp = world.xp
        self.part = part = Partition(world, problem, held, traced=settings.max_error is not None)
        self.share = CameraShare.of(world, problem.cameras)
        self._unknowns = unknowns.select(Selection.of(self.share, part.images))
        self._tracks = part.device_tracks
        self.held = part.to_owners(held)
        self.system = ReducedCameraSystem(world, part, self._tracks, self._unknowns, settings.method)
        models = () if problem.has_bearings else problem.models
        self._costs: dict[str, Any] = {
            "has_lenses": needs_lenses(models),
            "has_bearings": problem.has_bearings or None,
            "kinds": kinds_of(models),
            "is_robust": settings.loss != "l2" or None,
        }
        images = len(problem.image_ids)
        self._centers = problem.position_priors and CenterTerms(world, problem.position_priors, part.images, images)
        self._control = problem.control and ControlTerms(world, problem.control, part.rows)

        # The kernels' results for each point.
        count = len(self.held)
        self._layout = segments.layout(world)
        self._factors = xp.empty((count, schur.FACTOR), order=self._layout)
        self._y = xp.empty((count, 3), order=self._layout)
        self._per_point = xp.empty(count)

        self._start_from(problem.points)
        self._restart()

    def _start_from(self, points: Values) -> None:
        """Take the estimate from `share`, and the input's share of `points`."""
        self._cameras = self.share.select(self.part.images)
        self._scene = self._scene_of(self._cameras, self.part.to_owners(points))
        self.cost = self._cost_of(self._cameras, self._scene)

    def _restart(self) -> None:
        self.damping = INITIAL_DAMPING
        self._growth = 2.0  # the damping's factor after the next rejected step
        self._curvature = 1.0
        self.stopped = ""

    def _scene_of(self, cameras: Cameras, points: Array) -> Scene:
        xp = self.world.xp
        images = xp.asarray(cameras.table(np.arange(len(cameras.frame_of))), order=self._layout)
        return Scene(images, xp.asarray(points, order=self._layout), self._loss, **self._costs)

    def _cost_of(self, cameras: Cameras, scene: Scene, squares: Array = None) -> float:
        squares = self._per_point[:0] if squares is None else squares
        self.world.apply(
            schur.evaluate_cost, len(self._per_point), self._per_point, squares, self._tracks, scene, cost=30
        )
        cost = self._per_point.sum().item()
        cost += self._centers.cost(cameras) if self._centers else 0
        cost += self._control.cost(scene) if self._control else 0
        return float(self.world.sum(cost))

    def retriangulate(self) -> int:
        """Triangulate again the free points in or near a camera's plane, and count them. Collective.

        If there are any, the iterations start afresh, even if they had stopped.
        """
        world = self.world
        scene = self._scene
        given = self._per_point, self.held, self._tracks, scene
        world.apply(triangulation.flag_near_plane, len(self.held), *given, cost=20)
        if not world.max(self._per_point.any().item()):
            return 0
        points = world.xp.empty_like(scene.points)
        world.apply(triangulation.retriangulate, len(points), points, *given, cost=20)
        count = world.sum(int(self._per_point.sum().item()))
        if count:
            self._scene = scene._replace(points=points)
            self.cost = self._cost_of(self._cameras, self._scene)
            self._restart()
        return int(count)

    def iterate(self, *, corrects: bool = False) -> None:
        """Try a step, with a correction if it `corrects`, and update the damping. It may set `stopped`. Collective.

        Heavy damping makes any step small: the predicted decrease tends to g'D^-1 g / damping. So a small step means
        convergence only if that decrease, times the damping, is small too.
        """
        negligible = self._tolerance * self.cost
        damping_factor = max(self.damping, 1.0)
        trial = self._try_step(self._cameras, self._scene, self.damping, negligible / damping_factor)
        if corrects and trial and trial.predicted > negligible and self.cost - trial.cost < 0.75 * trial.predicted:
            trial = self._corrected(trial, negligible)
        decrease = self.cost - trial.cost if trial else -math.inf
        predicted = trial.predicted if trial else math.inf
        stationary = abs(predicted) * damping_factor <= max(negligible, self._resolution())
        if trial and predicted > 0 and decrease > 1e-3 * predicted:
            self._cameras = trial.cameras
            self._scene = trial.scene
            self.cost = trial.cost
            self._growth = 2.0
            gain_ratio = min(decrease / predicted, 1)
            self.damping = max(self.damping * max(1 / 3, 1 - (2 * gain_ratio - 1) ** 3), MIN_DAMPING)
        else:
            self.damping *= self._growth
            self._growth *= 2
        self._adapt_curvature(decrease / predicted if trial and predicted > 0 else 0)
        if stationary and decrease <= negligible and abs(predicted) <= negligible:
            self.stopped = f"{CONVERGED}a step changes the cost by less than {self._tolerance:g} of it"
        elif self.damping > MAX_DAMPING:
            self.stopped = f"{CONVERGED}no step lowers the cost" if stationary else FAILED + _why_rejected(trial)

    def _corrected(self, trial: _Trial, negligible: float) -> _Trial:
        second = self._try_step(trial.cameras, trial.scene, max(self.damping, _CORRECTION_DAMPING), negligible)
        return second._replace(predicted=trial.predicted) if second and second.cost < trial.cost else trial

    def _adapt_curvature(self, gain_ratio: float) -> None:
        if self._loss.kind and gain_ratio > 1.1:
            self._curvature = max(self._curvature / 3, _MIN_CURVATURE)
        elif not gain_ratio > 0.5:
            self._curvature = min(self._curvature * 3, 1.0)

    def _resolution(self) -> float:
        """A decrease of the cost that rounding may hide."""
        return _COST_RESOLUTION * self.cost + 0.5 * self._observations * _PIXEL_RESOLUTION**2

    def _try_step(self, cameras: Cameras, scene: Scene, damping: float, negligible: float) -> _Trial | None:
        """From these `cameras` and their `scene`. None if the damped system has no finite solution."""
        world = self.world
        scene = scene._replace(loss=self._loss._replace(least_curvature=self._curvature))
        count = len(self._per_point)
        point_batches.eliminate(world, self._factors, self.held, self._tracks, scene, damping)
        if self._control:
            self._control.eliminate(self._factors, self.held, self._tracks, scene, damping)
        priors = self._centers.linearized(cameras, self._unknowns.width) if self._centers else None
        solved = self.system.solve(cameras, scene, self._factors, damping, negligible, priors)
        if not solved:
            return None
        step, x, camera_decrease = solved
        points = world.xp.empty_like(scene.points)
        point_batches.to_points(world, self._y, x, self._factors, self._tracks, scene, self.system.width)
        world.apply(schur.back_substitute, count, points, self._per_point, scene.points, self._y, self._factors)
        decrease = (camera_decrease + self._per_point.sum()).item()
        predicted = world.sum(decrease if np.isfinite(step).all() else math.nan)
        if not math.isfinite(predicted):
            return None
        cameras = self._unknowns.moved(cameras, step)
        moved = self._scene_of(cameras, points)
        return _Trial(cameras, moved, self._cost_of(cameras, moved), predicted)

    def has_unknowns(self) -> bool:
        """Whether any parameter is free. Collective."""
        return bool(self.world.max(not self.held.all().item())) or self._unknowns.count > 0

    def camera_share(self) -> CameraShare:
        """This rank's share of the present cameras. Collective."""
        return self.share.updated(self.part.images, self._cameras)

    @property
    def cameras(self) -> Cameras:
        """All the present cameras. Collective."""
        return self.camera_share().gather()

    def points(self) -> Values:
        """This rank's points, (p, 3), in the order of `part.rows`. Not collective."""
        return self.world.to_host(self._scene.points)

    def squares(self) -> Values:
        """The squared residual of each observation of `part.tracks`, (m,). Collective.

        Its sign bit is set if the point is behind the camera. It is NaN if the point is in the camera's plane.
        """
        self._cost_of(self._cameras, self._scene, squares := self.world.xp.empty(len(self._tracks.image)))
        return self.world.to_host(squares)

    def checkpoint(self) -> dict[str, Any]:
        """All that changes, for `hp.Run`. Points are in the input's order. Collective."""
        points = hp.Shard(self.part.to_input(self._scene.points), (self.part.first, 0), (self.part.total, 3))
        numbers = {"damping": self.damping, "growth": self._growth, "curvature": self._curvature}
        return {"points": points, **self.camera_share().checkpoint(), **numbers, "stopped": self.stopped}

    def restore(self, saved: Any) -> None:
        """Take up the state of the checkpoint `saved`. Collective."""
        points = np.empty((self._share_size, 3))
        saved.fill("points", hp.Shard(points, (self.part.first, 0), (self.part.total, 3)))
        self.share = self.share.restored(saved)
        self._start_from(points)
        self._curvature = saved["curvature"] if "curvature" in saved else 1.0  # noqa: SIM401 (it is no dict)
        self.damping = saved["damping"]
        self._growth = saved["growth"]
        self.stopped = saved["stopped"]
