"""`overview.png`: convergence, residuals and the scene."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from hpcpar import cli
from hpcpar.solvers.bundle.cameras import Values
from hpcpar.solvers.bundle.report import EDGES, Report


def draw(path: Path, history: list[dict[str, Any]], before: Any, report: Report, centers: Values) -> None:
    """Draw the picture. Not collective: rank 0 calls it.

    Args:
        path: the PNG file.
        history: the summary's, a row for each LM iteration.
        before: the histogram of residuals at the start, over `EDGES`.
        report: on the solution.
        centers: (c, 3), of the images.
    """
    if not cli.draws(path):
        return
    with cli.figure(path, (11, 6)) as figure:
        figure.set_layout_engine(None)  # fixed margins take half the time
        margins = {"left": 0.085, "right": 0.98, "bottom": 0.09, "top": 0.94, "hspace": 0.4, "wspace": 0.22}
        axes = figure.subplot_mosaic(
            [["cost", "scene"], ["residuals", "scene"]], width_ratios=[2, 3], gridspec_kw=margins
        )
        axes["cost"].plot([max(row["cost"], 1e-30) for row in history], ".-")
        scale = "log" if history[0]["cost"] > 10 * history[-1]["cost"] > 0 else "linear"
        axes["cost"].set(xlabel="iteration", ylabel="cost", yscale=scale, title=f"cost: {history[-1]['cost']:.7g}")
        axes["cost"].locator_params(axis="x", integer=True)
        if scale == "log":
            _label_decades(axes["cost"].yaxis, "{x:.0e}")
        axes["residuals"].stairs(before, EDGES, fill=True, color="0.8", label="before")
        axes["residuals"].stairs(report.histogram, EDGES, linewidth=1.5, label="after")
        title = f"RMS residual: {report.keys['rms_pixels']:.3g} pixels"
        axes["residuals"].set(xlabel="residual (pixels)", ylabel="observations", xscale="log", title=title)
        _label_decades(axes["residuals"].xaxis, "{x:g}")
        axes["residuals"].legend(frameon=False)
        draw_scene(axes["scene"], report.sample, centers)
        axes["scene"].set_title(f"{report.keys['images']:,} images, {report.keys['points']:,} points")


def _label_decades(axis: Any, style: str) -> None:
    """In plain text of a format `style`, and without minor ticks. Typeset powers of ten are slow."""
    axis.set_major_formatter(style)
    axis.minorticks_off()


def view_of(points: Values, centers: Values) -> Values:
    """As columns, the directions to the right, up and toward the viewer. Not collective.

    It shows the plane of the `centers`, if they have one, as on a flight or a walk around something. Otherwise it shows
    that in which they and the `points` spread most around the origin.
    """
    variances, directions = np.linalg.eigh(np.cov(centers.T, bias=True))
    if not variances[1] > 10 * variances[0] + 0.01 * variances[2]:
        directions = np.linalg.eigh(points.T @ points / len(points) + centers.T @ centers / len(centers))[1]
    directions = directions[:, ::-1]
    directions[:, 2] *= np.copysign(1, centers.mean(axis=0) @ directions[:, 2])  # seen from the cameras' side,
    directions[:, 1] = np.cross(directions[:, 2], directions[:, 0])  # and not mirrored
    return np.asarray(directions)


def draw_scene(axes: Any, points: Values, centers: Values, colors: Values | None = None) -> None:
    """On `axes`, the `centers` and the `points` in their `view_of`, without the farthest points.

    Those have their (n, 3) `colors`, or else show their height above the plane. Not collective.
    """
    middle = np.median(points, axis=0)
    distances = np.linalg.norm(points - middle, axis=1)
    near = distances <= 1.5 * np.quantile(distances, 0.97)
    points = points[near] - middle
    centers = centers - middle
    directions = view_of(points, centers)
    x, y, height = (points @ directions).T
    cx, cy, _ = (centers @ directions).T
    axes.scatter(x, y, float(np.clip(2e4 / len(x), 1, 12)), height if colors is None else colors[near], linewidths=0)
    axes.scatter(cx, cy, float(np.clip(4e3 / len(cx), 1, 40)), "tab:red", marker="^", linewidths=0, label="cameras")
    axes.set_aspect("equal", "datalim")
    axes.set(xlabel="first principal axis", ylabel="second principal axis")
    axes.legend(frameon=False, loc="upper right")
