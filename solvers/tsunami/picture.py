"""The overview and the animation, drawn from the result files by one rank."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import matplotlib
import numpy as np
from matplotlib import cm, colors, patheffects, ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from hpcpar.io.parallel.atomic import replacing
from hpcpar.io.tabular.series import Series
from hpcpar.solvers.tsunami.domain import METERS_PER_DEGREE

_MOST_PIXELS = 1500
_MOST_GAUGES = 8
_MOST_FRAMES = 200
_MOST_NESTS = 12
_NESTS_IN_A_ROW = 2
_STYLE: Any = {"font.size": 11, "text.parse_math": False}
_FLOOD = colors.LinearSegmentedColormap.from_list("flood", ["#9fd3ee20", "#4aa8de", "#1565a7", "#0b2545"])
_WAVE = colors.LinearSegmentedColormap.from_list(
    "wave", ["#0b2545", "#1565a7", "#35b6c9", "#f4e87c", "#f08a24", "#b5121b"]
)
_LAND = colors.LinearSegmentedColormap.from_list("land", ["#c9cdb8", "#b9b39c", "#f2efe8"])
_OUTLINE = [patheffects.withStroke(linewidth=2.2, foreground="#10202e")]


def time_unit(end: float) -> tuple[float, str]:
    """The length in seconds, and the symbol, of a unit that suits a run."""
    return (3600, "h") if end > 4 * 3600 else (60, "min") if end > 600 else (1, "s")


class GaugeMarker(NamedTuple):
    """A gauge, and what was observed there."""

    name: str
    x: float
    y: float
    observed: Series | None


class Overlay(NamedTuple):
    """What the maps show beside the outer grid's water."""

    nests: Sequence[Path] = ()
    """Their result files."""
    levees: Sequence[NDArray[np.float64]] = ()
    """Each one's vertices."""
    shore: float | None = None
    """The level whose shoreline is drawn on the nests."""


class _Chart:
    """A result's terrain, subsampled to what a picture can show."""

    def __init__(self, result: Path, pixels: int) -> None:
        self.result = result
        with h5py.File(result, locking=False) as file:
            self._strides = tuple(slice(None, None, -(-n // pixels)) for n in file["bed"].shape)
            self.degrees = "lon" in file
            self.end = float(file.attrs["time"][0])
            whole = [file[name][()] for name in (("lat", "lon") if self.degrees else "yx")]
        self.extent = [_edges(centers) for centers in whole]
        y, x = (centers[part] for centers, part in zip(whole, self._strides, strict=True))
        self.bed = self.read(result, "bed")
        self.scale = 1000 if not self.degrees and max(np.ptp(x), np.ptp(y)) > 5000 else 1
        self.x, self.y = x / self.scale, y / self.scale
        self.stretch = 1 / np.cos(np.radians(y.mean())) if self.degrees else 1.0
        self.aspect = self.stretch * np.ptp(_edges(y)) / np.ptp(_edges(x))
        self.height = 9.4 * float(np.clip(self.aspect, 0.2, 0.85))

    def read(self, path: Path, name: str) -> Any:
        with h5py.File(path, locking=False) as file:
            return file[name][self._strides]

    def show(self, axes: Axes, values: Any, **style: Any) -> Any:
        return axes.imshow(values, origin="lower", extent=(*_edges(self.x), *_edges(self.y)), **style)

    def draw_relief(self, axes: Axes, water: Any = None) -> None:
        """Shaded relief, under the `water`'s RGBA colors if there are any; and the axes."""
        is_wall = np.isnan(self.bed)
        bed = np.where(is_wall, np.max(self.bed[~is_wall], initial=0), self.bed)
        meters = METERS_PER_DEGREE if self.degrees else self.scale
        ground = _LAND(colors.Normalize(max(bed.min(), 0), max(bed.max(), 1e-9))(bed))[..., :3]
        if min(bed.shape) > 1:
            dx = (self.x[1] - self.x[0]) * meters / self.stretch
            dy = (self.y[0] - self.y[1]) * meters
            ground *= 0.55 + 0.45 * colors.LightSource(315, 45).hillshade(bed, 3, dx, dy)[..., None]
        ground[is_wall] = 0.3
        if water is not None:  # one image of bytes is resampled several times as fast as two of reals
            ground += water[..., 3:] * (water[..., :3] - ground)
        is_enlarged = max(bed.shape) < _MOST_PIXELS // 2
        self.show(axes, np.round(255 * ground).astype(np.uint8), interpolation="nearest" if is_enlarged else None)
        unit = "km" if self.scale > 1 else "m"
        labels = ("longitude (\u00b0E)", "latitude (\u00b0N)") if self.degrees else (f"x ({unit})", f"y ({unit})")
        axes.set(xlabel=labels[0], ylabel=labels[1])
        axes.ticklabel_format(useOffset=False, style="plain")

    def draw_overlay(self, axes: Axes, nests: Sequence[_Chart], levees: Sequence[NDArray[np.float64]] = ()) -> None:
        """The levees, and the outlines of the nests that lie in this grid. Its own are named, unless they are tiny."""
        axes.autoscale(False)
        axes.add_collection(LineCollection([line[:, :2] / self.scale for line in levees], colors="#5b2a0a"))
        inside = [nest for nest in nests if self.holds(nest)]
        for number, nest in enumerate(inside):
            (south, north), (west, east) = np.divide(nest.extent, self.scale)
            axes.add_patch(Rectangle((west, south), east - west, north - south, fill=False, ec="white", lw=1.2))
            is_own = not any(other.holds(nest) for other in inside[:number])
            if is_own and np.ptp(nest.extent[1]) > 0.04 * np.ptp(self.extent[1]):
                label = axes.annotate(nest.result.stem, (west, north), (0, 3), textcoords="offset points")
                label.set(color="white", fontsize=9, path_effects=_OUTLINE, in_layout=False)

    def holds(self, other: _Chart) -> bool:
        """Whether the other's middle lies in this one."""
        return all(lo < at < hi for (lo, hi), at in zip(self.extent, np.mean(other.extent, axis=1), strict=True))

    def finish(self, axes: Axes, shown: Any, label: str, extend: str) -> None:
        axes.set_aspect(self.stretch if 0.1 < self.aspect < 4 else "auto")
        axes.figure.colorbar(shown, cax=axes.inset_axes((1.015, 0, 0.022, 1)), extend=extend, label=label)


def draw(
    path: Path,
    result: Path,
    title: str,
    marks: Sequence[GaugeMarker],
    rows: NDArray[np.float64],
    flood: bool,
    overlay: Overlay = Overlay(),  # noqa: B008 (it is a tuple)
) -> None:
    """Draw the overview at `path`: the highest surface, or for a `flood` the greatest depth. For one rank.

    `result` is the run's result.nc. `marks` are the gauges, and `rows` their readings, (times, 1 + gauges).
    The first twelve nests get maps of their own.
    """
    chart = _Chart(result, _MOST_PIXELS)
    nests = [_Chart(nest, _MOST_PIXELS // 2) for nest in overlay.nests]
    shown = nests[:_MOST_NESTS]
    bands = [shown[n : n + _NESTS_IN_A_ROW] for n in range(0, len(shown), _NESTS_IN_A_ROW)]
    heights = [chart.height + 1.0, *(max(nest.height for nest in band) * 0.42 + 1.0 for band in bands)]
    heights += [2.5] * bool(marks)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, sum(heights)), dpi=130, layout="constrained")
        parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        _map(axes := parts[0].subplots(), chart, flood)
        chart.draw_overlay(axes, nests, overlay.levees)
        axes.set_title(title, loc="left", fontsize=15, fontweight="bold")
        for part, band in zip(parts[1:], bands, strict=False):
            for column, nest in enumerate(band):
                panel = part.add_subplot(1, _NESTS_IN_A_ROW, column + 1)
                _nest_map(panel, nest, flood, overlay.shore)
                nest.draw_overlay(panel, nests[nests.index(nest) + 1 :], overlay.levees)
        if marks:
            _gauges(axes, parts[-1].subplots(), marks, rows, chart.scale, chart.end)
        # Laid out once, where savefig would do it twice.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        bounds = figure.get_tightbbox().padded(0.2)
        with replacing(path) as partial:
            figure.savefig(partial, bbox_inches=bounds, pil_kwargs={"compress_level": 2})


def animate(
    path: Path, result: Path, title: str, snapshots: Sequence[Path], flood: bool, nests: Sequence[Path] = ()
) -> None:
    """Draw a GIF at `path` of the surface, or for a `flood` the depth, from some `snapshots`. For one rank.

    It shows the outer grid, with the outlines of the `nests`, which are their result files.
    """
    from matplotlib import animation

    chart = _Chart(result, _MOST_PIXELS // 2)
    snapshots = snapshots[:: -(-len(snapshots) // _MOST_FRAMES)]

    def values(snapshot: Path) -> Any:
        surface = chart.read(snapshot, "surface")
        return np.where(np.isnan(surface), np.nan, chart.read(snapshot, "depth")) if flood else surface

    first = values(snapshots[0])
    level = 0.0 if flood or np.isnan(first).all() else float(np.nanmedian(first))
    amplitudes = [np.percentile(np.nan_to_num(np.abs(values(snapshot) - level)), 99.5) for snapshot in snapshots]
    color_range = np.percentile(amplitudes, 70) or 1
    seconds, symbol = time_unit(chart.end)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, chart.height + 1.0), layout="constrained")
        chart.draw_relief(axes := figure.subplots())
        style = {"cmap": _FLOOD, "vmin": 0} if flood else {"cmap": "RdBu_r", "vmin": level - color_range}
        shown = chart.show(axes, first, vmax=level + color_range, **style)
        chart.finish(axes, shown, "depth (m)" if flood else "surface (m)", "max" if flood else "both")
        chart.draw_overlay(axes, [_Chart(nest, 2) for nest in nests])
        axes.set_title(title, loc="left", fontweight="bold")
        writer = animation.PillowWriter(fps=10)
        with replacing(path) as partial, writer.saving(figure, partial, dpi=72):
            for snapshot in snapshots:
                with h5py.File(snapshot, locking=False) as file:
                    axes.set_title(f"{file.attrs['time'][0] / seconds:.1f} {symbol}", loc="right")
                shown.set_data(values(snapshot))
                writer.grab_frame()
                figure.set_layout_engine("none")  # the first frame's layout serves all


def _edges(centers: NDArray[np.float64]) -> tuple[float, float]:
    half = (centers[1] - centers[0]) / 2 if len(centers) > 1 else 0.5
    return centers[0] - half, centers[-1] + half


def _draw_highest(axes: Axes, chart: _Chart, flood: bool) -> None:
    highest = chart.read(chart.result, "max_depth" if flood else "max_surface")
    wet = highest[np.isfinite(highest)]
    low, high = np.percentile(wet, [0.5, 99.8]) if wet.size else (0.0, 1.0)
    low = 0.0 if flood else low  # the lowest color is clear, as for dry ground
    norm = colors.PowerNorm(0.65, low, max(high, low + 1e-6))
    shown = cm.ScalarMappable(norm, _FLOOD if flood else _WAVE)
    chart.draw_relief(axes, shown.to_rgba(np.ma.masked_invalid(highest)))
    chart.finish(axes, shown, "greatest depth (m)" if flood else "highest surface (m)", "max")


def _nest_map(axes: Axes, chart: _Chart, flood: bool, shore: float | None) -> None:
    _draw_highest(axes, chart, flood)
    axes.set_title(chart.result.stem, loc="left", fontweight="bold")
    axes.locator_params(nbins=4)
    axes.tick_params(labelsize=9)
    if shore is not None and min(chart.bed.shape) > 1 and (chart.bed < shore).any() and (chart.bed > shore).any():
        axes.contour(chart.x, chart.y, chart.bed, [shore], colors="black", linewidths=0.6)
        axes.set_xlabel(f"{axes.get_xlabel()}; black line: shore")


def _map(axes: Axes, chart: _Chart, flood: bool) -> None:
    _draw_highest(axes, chart, flood)
    arrival = chart.read(chart.result, "arrival_time")
    seconds, symbol = time_unit(chart.end)
    if not flood and min(arrival.shape) > 1 and np.isfinite(arrival).any():
        levels = np.asarray(
            ticker.MaxNLocator(10, steps=[1, 1.5, 2, 3, 5]).tick_values(0, np.nanmax(arrival) / seconds)
        )
        lines = axes.contour(
            chart.x, chart.y, arrival / seconds, levels[levels > 0], colors="white", linewidths=0.7, alpha=0.8
        )
        axes.clabel(lines, fmt=f"%g {symbol}", fontsize=8)
        axes.set_title("white lines: arrival time", loc="right", fontsize=10, color="0.35")


def _gauges(chart: Axes, axes: Axes, gauges: Sequence[GaugeMarker], rows: Any, scale: float, end: float) -> None:
    seconds, symbol = time_unit(end)
    lines = []
    for number, gauge in enumerate(gauges):
        place = (gauge.x / scale, gauge.y / scale)
        plotted = number < _MOST_GAUGES
        chart.plot(*place, "o", color=f"C{number}" if plotted else "white", mec="white", ms=8 if plotted else 3)
        if plotted:
            label = chart.annotate(gauge.name, place, (7, 6), textcoords="offset points", color="white", weight="bold")
            label.set(path_effects=_OUTLINE, in_layout=False)
            lines += axes.plot(rows[:, 0] / seconds, rows[:, 1 + number], color=f"C{number}", linewidth=1.6)
            if gauge.observed:
                times, values = (
                    column[(gauge.observed.times >= 0) & (gauge.observed.times <= end)] for column in gauge.observed
                )
                axes.plot(times / seconds, values, ".", color=f"C{number}", markersize=2.5, alpha=0.6, zorder=1)
                axes.set_title("dots: observed", loc="left", fontsize=10, color="0.35")
    axes.set(xlabel=f"time ({symbol})", ylabel="surface (m)", xlim=(0, end / seconds or 1))
    axes.legend(
        lines,
        [g.name for g in gauges[:_MOST_GAUGES]],
        ncols=4,
        frameon=False,
        loc="lower right",
        bbox_to_anchor=(1, 0.96),
    )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
