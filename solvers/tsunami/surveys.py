"""Surveyed peak levels and run-up heights, beside the computed ones. Nothing here is collective.

A *level* is compared with the highest surface in the nearest cell that got wet. A *run-up* is compared with that in the
nearest cell on the limit of inundation, which got wet and has a neighbor that did not. Each place counts on its finest
grid.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import scipy

import hpcpar as hp
from hpcpar import cli
from hpcpar.io.gridded import crs
from hpcpar.io.gridded.raster import Values
from hpcpar.io.tabular import table
from hpcpar.io.tabular.text import is_number
from hpcpar.io.vector import places
from hpcpar.solvers.tsunami import systems
from hpcpar.solvers.tsunami.case import Survey
from hpcpar.solvers.tsunami.domain import Domain
from hpcpar.solvers.tsunami.recorder import write_table

_RUNUP_RADIUS = 1000.0
_LEVEL_CELLS = 5
"""How far from a point its cell may lie by default: in meters, and in cells of the finest grid that holds it."""


class Observed(NamedTuple):
    """A survey's points that have a value, in the domain's coordinates."""

    survey: Survey
    lines: Sequence[int]
    points: Values
    heights: Values


class Match(NamedTuple):
    """The cell that a point is compared with."""

    height: float = math.nan
    distance: float = math.nan
    nest: str = ""


def read(domain: Domain, survey: Survey) -> Observed:
    """The points of a survey, some of which must lie in the outer `domain`."""
    path = survey.file
    found = table.open(path, named_rows=True)
    x, y = places.axes_of(found, survey.x, survey.y)
    first_row = table.cells_of(next(found.rows())[1], found.separator)
    names = [place for place, cell in enumerate(first_row[: min(*x, *y)]) if cell and not is_number(cell)]
    others = [place for place in range(found.columns) if place not in (*names, *x, *y)]
    if survey.column is None and (len(others) != 1 or others[0] < min(*x, *y)):
        raise hp.InputError(f"{path} does not have one column of numbers after x and y; name the heights in `column`")
    column = others[0] if survey.column is None else places.place_of(found, survey.column)
    if column >= found.columns:
        raise hp.InputError(f"{path}: column {column + 1} holds words, not heights")
    rows = places.read(found, x, y, {"the height": column})
    given = rows.others["the height"].astype(float)
    is_known = ~np.isnan(given) & (given != survey.missing)
    system = crs.from_text(survey.crs, f"the crs of {path}") if survey.crs else rows.system
    if found.units[column] and not survey.unit:
        scale = found.factor(column, "m")
    else:
        scale = places.height_scale(path, system, survey.unit) * (1 if survey.unit else found.factor(column, "m"))
    for row in np.flatnonzero(is_known & places.marks_no_height(given, scale))[:1]:
        raise hp.InputError(f"{path}, line {rows.lines[row]}: if {given[row]:g} marks no value, say so in `missing`")
    points = systems.points_in(domain, (np.column_stack([rows.x, rows.y]) + survey.shift)[is_known], system, path)
    if not any(domain.holds(*point) for point in points):
        raise hp.InputError(f"no point of {path} lies in the domain; check its x and y, or name their system in `crs`")
    return Observed(survey, rows.lines[is_known].tolist(), points, given[is_known] * scale)


def compare(observed: Observed, results: Mapping[Path, Domain], wet_depth: float) -> list[Match]:
    """A match for each point, from the result files of the outer grid and then the nests."""
    matches = [Match()] * len(observed.points)
    radii = [_radius(observed.survey, list(results.values()), *point) for point in observed.points]
    for path, domain in results.items():
        with h5py.File(path, locking=False) as file:
            for n, (point, radius) in enumerate(zip(observed.points, radii, strict=True)):
                match = _nearest(file, domain, point, radius, wet_depth, observed.survey.kind == "runup")
                matches[n] = matches[n] if math.isnan(match.distance) or matches[n].distance < match.distance else match
    return matches


def _cell_size(domain: Domain, row: float) -> tuple[float, float]:
    areas, _, height = domain.sizes()
    return height, areas[int(np.clip(round(row), 0, len(areas) - 1))] / height


def _radius(survey: Survey, domains: Sequence[Domain], x: float, y: float) -> float:
    """NaN for a point outside the domain."""
    if not (holding := [domain for domain in domains if domain.holds(x, y)]):
        return math.nan
    cell = max(_cell_size(holding[-1], holding[-1].position(x, y)[0]))
    return survey.radius or max(_LEVEL_CELLS * cell, _RUNUP_RADIUS * (survey.kind == "runup"))


def _nearest(file: h5py.File, domain: Domain, point: Values, radius: float, wet_depth: float, on_limit: bool) -> Match:
    if math.isnan(radius):
        return Match()
    center = domain.position(*point)
    size = _cell_size(domain, center[0])
    window = tuple(
        slice(*np.clip([math.floor(at - radius / step) - 1, math.ceil(at + radius / step) + 2], 0, n))
        for at, step, n in zip(center, size, domain.grid.shape, strict=True)
    )
    is_wet = file["max_depth"][window] > wet_depth
    if on_limit and is_wet.size:
        is_wet &= ~scipy.ndimage.binary_erosion(is_wet, border_value=1)
    rows, columns = (index + part.start for index, part in zip(np.nonzero(is_wet), window, strict=True))
    distances = np.hypot((rows - center[0]) * size[0], (columns - center[1]) * size[1])
    distances[domain.is_covered(rows, columns)] = math.inf
    if not distances.min(initial=math.inf) <= radius:
        return Match()
    n = distances.argmin()
    return Match(float(file["max_surface"][rows[n], columns[n]]), float(distances[n]), domain.name)


def statistics(observed: Observed, matches: Sequence[Match]) -> dict[str, Any]:
    """For the summary. Errors are computed minus observed, in meters, over the points that have a match.

    Aida's K is the geometric mean of observed over computed run-up, and kappa its geometric standard deviation.
    """
    computed = np.array([match.height for match in matches])
    errors = (computed - observed.heights)[~np.isnan(computed)]
    found: dict[str, Any] = {"file": observed.survey.file.name, "points": len(computed), "matched": len(errors)}
    if len(errors):
        found |= {"bias": errors.mean(), "mean_error": np.abs(errors).mean(), "rms_error": np.sqrt(np.mean(errors**2))}
    positive = (computed > 0) & (observed.heights > 0)
    if observed.survey.kind == "runup" and positive.any():
        logarithms = np.log(observed.heights[positive] / computed[positive])
        found |= {"aida_k": np.exp(logarithms.mean()), "aida_kappa": np.exp(logarithms.std())}
    return {key: value.item() if isinstance(value, np.generic) else value for key, value in found.items()}


def write(path: Path, compared: Sequence[tuple[Observed, Sequence[Match]]]) -> None:
    """Write a table of all surveys' points."""
    rows = [
        [observed.survey.file.name, line, x, y, height, match.height, match.height - height, match.distance, match.nest]
        for observed, matches in compared
        for line, (x, y), height, match in zip(
            observed.lines, observed.points.tolist(), observed.heights.tolist(), matches, strict=True
        )
    ]
    headings = ["file", "line", "x", "y", "observed", "computed", "error", "distance", "nest"]
    write_table(path, headings, rows)


def draw(path: Path, compared: Sequence[tuple[Observed, Sequence[Match]]], degrees: bool) -> None:
    """Draw each survey's computed heights against the observed ones, and a map of the errors."""
    if not cli.draws(path):
        return
    with cli.figure(path, (11, 4.8 * len(compared))) as figure:
        for (scatter, chart), pair in zip(figure.subplots(len(compared), 2, squeeze=False), compared, strict=True):
            _draw(scatter, chart, *pair, degrees)


def _draw(scatter: Any, chart: Any, observed: Observed, matches: Sequence[Match], degrees: bool) -> None:
    computed = np.array([match.height for match in matches])
    errors = computed - observed.heights
    largest = float(np.nanmax(np.abs(errors), initial=0)) or 1.0
    style = {"c": errors, "cmap": "RdBu_r", "vmin": -largest, "vmax": largest, "edgecolors": "0.25", "linewidths": 0.6}
    what = "run-up" if observed.survey.kind == "runup" else "peak level"
    scatter.scatter(observed.heights, computed, **style)
    limits = min(scatter.get_xlim() + scatter.get_ylim()), max(scatter.get_xlim() + scatter.get_ylim())
    scatter.plot(limits, limits, color="0.5", linewidth=1, zorder=0)
    scatter.set(xlabel=f"observed {what} (m)", ylabel=f"computed {what} (m)", xlim=limits, ylim=limits, aspect=1)
    found = statistics(observed, matches)
    notes = [f"{found['matched']} of {found['points']} points"]
    notes += [f"mean error {found['mean_error']:.3g} m"] if found["matched"] else []
    notes += [f"Aida's K {found['aida_k']:.2f}, kappa {found['aida_kappa']:.2f}"] if "aida_k" in found else []
    scatter.text(0.03, 0.97, "\n".join(notes), va="top", transform=scatter.transAxes)
    scatter.set_title(found["file"], loc="left", fontweight="bold", parse_math=False)
    chart.figure.colorbar(chart.scatter(*observed.points.T, **style), label="computed - observed (m)")
    chart.plot(*observed.points[np.isnan(errors)].T, "x", color="0.4")
    chart.set_aspect(1 / math.cos(math.radians(observed.points[:, 1].mean())) if degrees else 1, "datalim")
    chart.set(xlabel="longitude" if degrees else "x (m)", ylabel="latitude" if degrees else "y (m)")
    chart.ticklabel_format(useOffset=False, style="plain")
    chart.locator_params(nbins=5)
