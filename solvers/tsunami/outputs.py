"""Which files a case asks for, and when."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hpcpar as hp
from hpcpar import cli
from hpcpar.core import clock
from hpcpar.core.errors import say
from hpcpar.core.garbage import collected_rarely
from hpcpar.io import case as case_file
from hpcpar.io.gridded import geotiff
from hpcpar.io.tabular.text import open_text
from hpcpar.solvers.tsunami import forcing, results, surveys
from hpcpar.solvers.tsunami.case import Case
from hpcpar.solvers.tsunami.domain import Domain
from hpcpar.solvers.tsunami.gauges import Gauges
from hpcpar.solvers.tsunami.readings import Readings
from hpcpar.solvers.tsunami.water import Water

_HAZARD_MAPS = [f"{name}.tif" for name in results.HAZARDS]


def nest_files(case: Case) -> list[str]:
    """The nests' results, within a run's folder."""
    return [f"nests/{nest.name}.nc" for nest in case.nest]


@contextlib.contextmanager
def _drawing(path: Path) -> Iterator[None]:
    """Any failure to draw is only a warning, and leaves no earlier one in its place."""
    try:
        with collected_rarely():
            yield
    except Exception as error:
        with contextlib.suppress(OSError):
            path.unlink()
        say(f"warning: {path} could not be drawn: {error!r}")


class Outputs:
    """The files that a run writes. Making this checks all that they need, so that none fails after the run.

    Args:
        folder: where they go.
        case_path, case: the case's file, and its contents.
        changes: an ensemble member's changes to the file.
        world: the ranks, of which the first prints any warnings. Making this is not collective.
    """

    def __init__(
        self, folder: Path, case_path: Path, case: Case, changes: Mapping[str, Any], world: hp.World | None = None
    ) -> None:
        self._folder = folder
        self._case = case
        self._title = case.title or case_path.stem
        with open_text(case_path) as file:
            self._text = file.read() + "".join(f"\n# this member has {k} = {v!r}" for k, v in changes.items())
        self.case_digest = hashlib.sha256(self._text.encode()).hexdigest()
        self._observed = [
            forcing.read(gauge.observed, to="m", world=world) if gauge.observed else None for gauge in case.gauge
        ]
        self._is_flood = case.is_flood
        self._surveys: list[surveys.Observed] = []
        if case.output.geotiff:
            geotiff.library()
        self.files = ["result.nc", "gauges.csv", "overview.png"]
        self.files += ["animation.gif"] * case.output.animation + _HAZARD_MAPS * case.output.geotiff
        self.files += nest_files(case) + ["discharges.csv"] * bool(case.line)
        self.files += ["survey.csv", "survey.png"] * bool(case.survey)
        written = {(folder / name).resolve() for name in self.files + ["peaks.csv"] * bool(case.gauge)}
        for path in case_file.files_of(case):
            if path.resolve() in written:
                raise hp.InputError(f"a result would replace the input, {path}; choose another folder for them")

    def read_surveys(self, domain: Domain) -> None:
        """Read the case's surveys, now that its outer `domain` is known. Not collective: rank 0 alone holds them."""
        if domain.grid.world.rank == 0:
            self._surveys = [surveys.read(domain, survey) for survey in self._case.survey]

    def survey_digest(self, world: hp.World) -> dict[str, str]:
        """For the summary, so that a finished run is compared again with a survey that has changed. Collective."""
        values = b"".join(each.points.tobytes() + each.heights.tobytes() for each in self._surveys)
        return {"survey_sha256": world.broadcast(hashlib.sha256(values).hexdigest())} if self._case.survey else {}

    def clear(self, world: hp.World, snapshots_from: int) -> None:
        """Remove the snapshots numbered `snapshots_from` or more. Collective.

        They are of an earlier run, or will be written again.
        """
        with world.together(f"clear {self._folder}"):
            for nest in ["", *(nest.name for nest in self._case.nest)] if world.rank == 0 else []:
                for path in self._snapshots(nest):
                    if int(path.stem) >= snapshots_from:
                        path.unlink()

    def _snapshots(self, nest: str = "") -> list[Path]:
        return sorted((self._folder / "snapshots" / nest).glob(f"{'[0-9]' * 6}.nc"))

    def snapshot_time(self, number: int) -> float:
        """The time at which snapshot `number` is due; infinite if the case asks for none."""
        interval = self._case.output.snapshot_interval
        return number * interval if interval else math.inf

    def snapshot(self, number: int, water: Water) -> None:
        """Write the present state of `water` as snapshot `number`. Collective."""
        for level in water.levels:
            results.write_snapshot(self._folder / "snapshots" / level.domain.name / f"{number:06d}.nc", level)

    @clock.span("file", "write the results")
    def write(self, water: Water, gauges: Readings | Gauges) -> dict[str, Any]:
        """Write all that describes the finished run, and return what its summary says of the surveys. Collective."""
        world = water.grid.world
        paths = [self._folder / name for name in ("result.nc", *nest_files(self._case))]
        for path, level in zip(paths, water.levels, strict=True):
            results.write(path, level, self._title, self._text)
        domains = {path: level.domain for path, level in zip(paths, water.levels, strict=True)}
        found = []
        with world.together(f"write into {self._folder}"):
            if world.rank == 0:
                gauges.write(self._folder / "gauges.csv")
                for path, domain in domains.items() if self._case.output.geotiff else ():
                    results.write_geotiffs(path, domain)
                wet_depth = self._case.output.wet_depth
                if compared := [(each, surveys.compare(each, domains, wet_depth)) for each in self._surveys]:
                    surveys.write(self._folder / "survey.csv", compared)
                    surveys.draw(self._folder / "survey.png", compared, water.domain.degrees)
                    found = [surveys.statistics(*pair) for pair in compared]
                if cli.draws(overview := self._folder / "overview.png"):
                    with _drawing(overview):
                        self._draw(overview, paths, water, gauges)
                if self._case.output.animation and cli.draws(animation := self._folder / "animation.gif"):
                    with _drawing(animation):
                        self._animate(animation, paths)
        return {"surveys": world.broadcast(found)} if self._case.survey else {}

    def _draw(self, path: Path, files: Sequence[Path], water: Water, gauges: Readings | Gauges) -> None:
        from hpcpar.solvers.tsunami import picture

        markers = [
            picture.GaugeMarker(gauge.name, water.domain.longitude(gauge.x), gauge.y, observed)
            for gauge, observed in zip(self._case.gauge, self._observed, strict=True)
        ]
        shore = None if self._is_flood else self._case.initial.sea_level or 0.0
        drawn = picture.Overlay(files[1:], water.drawings.levees, shore)
        picture.draw(path, files[0], self._title, markers, gauges.rows, self._is_flood, drawn)

    def _animate(self, path: Path, files: Sequence[Path]) -> None:
        from hpcpar.solvers.tsunami import picture

        picture.animate(path, files[0], self._title, self._snapshots(), self._is_flood, files[1:])
