"""Which files a case asks for, and when."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hpcpar as hp
from hpcpar.io import clock, geotiff
from hpcpar.io.text import open_text
from hpcpar.io.together import together
from hpcpar.solvers.tsunami import forcing, results
from hpcpar.solvers.tsunami.case import Case
from hpcpar.solvers.tsunami.gauges import Gauges
from hpcpar.solvers.tsunami.water import Water

_MAPS = [f"{name}.tif" for name in results.HAZARDS]


class Outputs:
    """Making this checks all that the outputs will need, so that none fails after the run."""

    def __init__(self, folder: Path, case_path: Path, case: Case, changes: Mapping[str, Any]) -> None:
        self._folder, self._case, self._title = folder, case, case.title or case_path.stem
        with open_text(case_path) as file:
            self._text = file.read() + "".join(f"\n# this member has {k} = {v!r}" for k, v in changes.items())
        self.case_digest = hashlib.sha256(self._text.encode()).hexdigest()
        self._observed = [forcing.read(gauge.observed) if gauge.observed else None for gauge in case.gauge]
        if case.output.geotiff:
            geotiff.library()
        self.files = ["result.nc", "gauges.csv", "overview.png"]
        self.files += ["animation.gif"] * case.output.animation + _MAPS * case.output.geotiff

    def clear(self, world: hp.World, snapshots_from: int) -> None:
        """Remove the snapshots that are still to come: they are of an earlier run, or will be written again."""
        with together(world.comm, f"clear {self._folder}"):
            for path in self._snapshots() if world.rank == 0 else []:
                if int(path.stem) >= snapshots_from:
                    path.unlink()

    def _snapshots(self) -> list[Path]:
        return sorted(self._folder.glob(f"snapshots/{'[0-9]' * 6}.nc"))

    def snapshot_time(self, number: int) -> float:
        """When a snapshot is due."""
        interval = self._case.output.snapshot_interval
        return number * interval if interval else math.inf

    def snapshot(self, number: int, water: Water) -> None:
        """Write one. Collective."""
        results.write_snapshot(self._folder / f"snapshots/{number:06d}.nc", water)

    @clock.span("file", "write the results")
    def write(self, water: Water, gauges: Gauges) -> None:
        """Write all that describes the finished run. Collective."""
        world, folder, case = water.grid.world, self._folder, self._case
        results.write(result := folder / "result.nc", water, self._title, self._text)
        with together(world.comm, f"write into {folder}"):
            if world.rank == 0:
                from hpcpar.solvers.tsunami import picture

                gauges.write(folder / "gauges.csv")
                flood = bool(case.rain or case.inflow)
                marks = [
                    picture.Mark(gauge.name, water.domain.longitude(gauge.x), gauge.y, observed)
                    for gauge, observed in zip(case.gauge, self._observed, strict=True)
                ]
                picture.draw(folder / "overview.png", result, self._title, marks, gauges.rows, flood)
                if case.output.geotiff:
                    results.write_geotiffs(result, water.domain)
                if case.output.animation:
                    picture.animate(folder / "animation.gif", result, self._title, self._snapshots(), flood)
