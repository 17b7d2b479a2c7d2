"""The water on a grid, and its time step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import hpcpar as hp
from hpcpar.solvers.tsunami import scheme, sides
from hpcpar.solvers.tsunami.scheme import Physics

COURANT = 0.9
"""Of the sum along x and y; the scheme is stable up to 1."""


class Water:
    """Depth and velocity over a bed, on a (y, x) grid. All methods are collective."""

    def __init__(self, grid: hp.Grid, boundary: Mapping[str, str], physics: Physics, dtype: DTypeLike) -> None:
        self.grid, self.physics, self.time = grid, physics, 0.0
        self.bed, self.depth, self.velocity = grid.field(dtype), grid.field(dtype), grid.field(dtype, 2)
        self.record, self.start = grid.field(dtype, 4), grid.field(dtype)
        self._new_depth, self._rate = grid.field(dtype), grid.field(dtype)
        self._new_velocity = grid.field(dtype, 2)
        self._half, self._faces = (
            grid.scratch(dtype, scheme.HALF_COMPONENTS),
            grid.scratch(dtype, scheme.FACE_COMPONENTS),
        )
        dy, dx = grid.spacing
        rows = self.bed.data.shape[0]
        self._metric = grid.world.xp.asarray(np.repeat([[1 / dx], [1 / dy], [1 / dy]], rows, axis=1), dtype)
        self._boundary = boundary

    def fill(self, bed: NDArray[np.float64], surface: NDArray[np.float64], sea_level: float | None = None) -> None:
        """Start at time 0 from still water. The arrays cover this rank's block; a NaN surface is dry."""
        xp = self.grid.world.xp
        self.bed.owned = xp.asarray(bed)
        self.depth.owned = xp.fmax(xp.asarray(surface) - self.bed.owned, 0)
        wet = self.depth.owned > self.physics.dry
        self.start.owned = xp.where(wet, self.depth.owned + self.bed.owned, -math.inf)
        self.time = 0.0
        self._sides = sides.Sides(self._boundary, self.depth, self.velocity, self.bed, sea_level)
        self._advance(1e-9, 0.0, None)  # a step that is thrown away, so that compiling is over before any clock starts
        self.record.owned = math.nan
        self.survey()

    def survey(self) -> None:
        """Take note of a state that was set from outside."""
        self.grid.exchange(self.bed)
        state = self.depth, self.velocity, self.bed, self.start
        self.grid.apply(scheme.survey, self._rate, self.record, *state, self._metric, self.physics, self.time)

    def volume(self) -> float:
        """In cubic meters."""
        return float(self.depth.sum() * math.prod(self.grid.spacing))

    def checkpoint(self) -> dict[str, Any]:
        """All that changes, for `hp.Run`."""
        return {"time": self.time, **self._changing()}

    def restore(self, saved: Any) -> None:
        """Take up the state of a checkpoint."""
        for name, field in self._changing().items():
            saved.fill(name, field)
        self.time = saved["time"]
        self.grid.exchange(self.bed)

    def _changing(self) -> dict[str, hp.Field]:
        return {
            "bed": self.bed,
            "depth": self.depth,
            "velocity": self.velocity,
            "record": self.record,
            "rate": self._rate,
        }

    def stable_step(self) -> float:
        """The longest step that is stable now."""
        rate = self._rate.max()
        if not math.isfinite(rate):
            raise hp.RunError(f"the run went unstable at t = {self.time:g} s")
        return float(COURANT / rate) if rate else math.inf

    def step_to(self, time: float) -> None:
        """Take one step, of no more than `stable_step`."""
        dt = time - self.time
        self._advance(dt, time, None)
        self.depth.swap(self._new_depth)
        self.velocity.swap(self._new_velocity)
        self.time = time

    def _advance(self, dt: float, time: float, where: Any) -> None:
        grid, physics = self.grid, self.physics
        state = self.depth, self.velocity, self.bed
        grid.exchange(self.depth, self.velocity)
        self._sides.fill(*state, physics.g)
        half, faces, metric = self._half, self._faces, self._metric
        written = self._new_depth, self._new_velocity, self._rate, self.record
        grid.fuse(
            (scheme.predict, (half, *state, metric, physics, dt), 1),
            (scheme.fluxes, (faces, half, self.depth, self.bed, physics.g), (1, 0)),
            (scheme.correct, (*written, faces, half, *state, self.start, metric, physics, dt, time), 0),
            where=where,
        )
