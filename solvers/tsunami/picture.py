"""`overview.png`: a map of the highest water and of arrival times, over the gauges' records."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import matplotlib
import numpy as np
from matplotlib import colors, patheffects, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from hpcpar.io.together import replacing
from hpcpar.solvers.tsunami.case import Gauge

_MOST_PIXELS = 1500
_MOST_GAUGES = 8
_WAVE = colors.LinearSegmentedColormap.from_list(
    "wave", ["#0b2545", "#1565a7", "#35b6c9", "#f4e87c", "#f08a24", "#b5121b"]
)
_LAND = colors.LinearSegmentedColormap.from_list("land", ["#c9cdb8", "#b9b39c", "#f2efe8"])
_OUTLINE = [patheffects.withStroke(linewidth=2.2, foreground="#10202e")]


def time_unit(end: float) -> tuple[float, str]:
    """The length in seconds, and the symbol, of a unit that suits a run."""
    return (3600, "h") if end > 4 * 3600 else (60, "min") if end > 600 else (1, "s")


def draw(path: Path, result: Path, title: str, gauges: Sequence[Gauge], rows: NDArray[np.float64]) -> None:
    """Draw from `result.nc`, thinned to what a picture can show. For one rank."""
    with h5py.File(result, locking=False) as file:
        thin = [slice(None, None, -(-n // _MOST_PIXELS)) for n in file["bed"].shape]
        data = {name: file[name][tuple(thin)] for name in ("bed", "max_surface", "arrival_time")}
        y, x, end = file["y"][thin[0]], file["x"][thin[1]], float(file.attrs["end_time"][0])
    scale, unit = (1000, "km") if max(np.ptp(x), np.ptp(y)) > 5000 else (1, "m")
    shape = (np.ptp(y) or 1e-9) / (np.ptp(x) or 1e-9)
    height = 9.4 * float(np.clip(shape, 0.2, 0.85))

    with matplotlib.rc_context({"font.size": 11, "text.parse_math": False}):
        figure = Figure(figsize=(11, height + 1.0 + 2.5 * bool(gauges)), layout="constrained")
        heights = [height, 2.0] if gauges else [height]
        axes = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        _map(axes[0], x / scale, y / scale, data, scale, end)
        axes[0].set(xlabel=f"x ({unit})", ylabel=f"y ({unit})", aspect="equal" if 0.1 < shape < 4 else "auto")
        axes[0].set_title(title, loc="left", fontsize=15, fontweight="bold")
        if gauges:
            _gauges(axes[0], axes[1], gauges, rows, scale, end)
        with replacing(path) as partial:
            figure.savefig(partial, dpi=130, bbox_inches="tight", pad_inches=0.2)


def _edges(centers: NDArray[np.float64]) -> tuple[float, float]:
    half = (centers[1] - centers[0]) / 2 if len(centers) > 1 else 0.5
    return centers[0] - half, centers[-1] + half


def _map(axes: Axes, x: Any, y: Any, data: dict[str, Any], scale: float, end: float) -> None:
    bed, highest, arrival = data["bed"], data["max_surface"], data["arrival_time"]
    image: dict[str, Any] = {"origin": "lower", "extent": (*_edges(x), *_edges(y)), "interpolation": "antialiased"}
    ground = _LAND(colors.Normalize(max(bed.min(), 0), max(bed.max(), 1e-9))(bed))[..., :3]
    if min(bed.shape) > 1:
        light = colors.LightSource(315, 45).hillshade(bed, 3, (x[1] - x[0]) * scale, (y[0] - y[1]) * scale)
        ground *= 0.55 + 0.45 * light[..., None]
    axes.imshow(ground, **image)

    wet = highest[np.isfinite(highest)]
    low, high = np.percentile(wet, [0.5, 99.8]) if wet.size else (0.0, 1.0)
    norm = colors.PowerNorm(0.65, low, max(high, low + 1e-6))
    shown = axes.imshow(highest, cmap=_WAVE, norm=norm, **image)
    axes.figure.colorbar(shown, cax=axes.inset_axes((1.015, 0, 0.022, 1)), extend="max", label="highest surface (m)")

    seconds, symbol = time_unit(end)
    if min(bed.shape) > 1 and np.isfinite(arrival).any():
        levels = np.asarray(
            ticker.MaxNLocator(10, steps=[1, 1.5, 2, 3, 5]).tick_values(0, np.nanmax(arrival) / seconds)
        )
        lines = axes.contour(x, y, arrival / seconds, levels[levels > 0], colors="white", linewidths=0.7, alpha=0.8)
        axes.clabel(lines, fmt=f"%g {symbol}", fontsize=8)
        axes.set_title("white lines: arrival time", loc="right", fontsize=10, color="0.35")


def _gauges(chart: Axes, axes: Axes, gauges: Sequence[Gauge], rows: Any, scale: float, end: float) -> None:
    seconds, symbol = time_unit(end)
    lines = []
    for number, gauge in enumerate(gauges):
        place, plotted = (gauge.x / scale, gauge.y / scale), number < _MOST_GAUGES
        chart.plot(*place, "o", color=f"C{number}" if plotted else "white", mec="white", ms=8 if plotted else 3)
        if plotted:
            label = chart.annotate(gauge.name, place, (7, 6), textcoords="offset points", color="white", weight="bold")
            label.set(path_effects=_OUTLINE, in_layout=False)
            lines += axes.plot(rows[:, 0] / seconds, rows[:, 1 + number], color=f"C{number}", linewidth=1.6)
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
