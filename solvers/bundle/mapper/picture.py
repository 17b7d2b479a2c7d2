"""`overview.png`: the largest model, its residuals and the lengths of its tracks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar import cli
from hpcpar.io.sfm import colmap
from hpcpar.solvers.bundle.cameras import Values
from hpcpar.solvers.bundle.picture import draw_scene

_SAMPLE = 50_000


def draw(world: hp.World, path: Path, model: colmap.Model, centers: Values, summary: dict[str, Any]) -> None:
    """Draw at `path` a sample of the sharded `model`'s points, its (c, 3) `centers`, and its `summary`. Collective."""
    if not cli.draws(path):
        return
    samples = world.gather(model.points[model.points["id"] % -(-max(summary["points"], 1) // _SAMPLE) == 0])
    if samples is None:
        return
    points = np.concatenate(samples)
    with cli.figure(path, (11, 6)) as figure:
        figure.set_layout_engine(None)  # fixed margins take half the time
        margins = {"left": 0.07, "right": 0.98, "bottom": 0.09, "top": 0.94, "hspace": 0.4, "wspace": 0.22}
        axes = figure.subplot_mosaic(
            [["errors", "scene"], ["tracks", "scene"]], width_ratios=[1, 2], gridspec_kw=margins
        )
        axes["errors"].stairs(*np.histogram(points["error"], 40), fill=True)
        title = f"RMS residual: {summary['rms_pixels']:.3g} pixels"
        axes["errors"].set(xlabel="a point's mean residual (pixels)", ylabel="points drawn", title=title)
        counts = np.bincount(points["length"].astype(np.int64))
        axes["tracks"].stairs(counts[2:], np.arange(2, len(counts) + 1) - 0.5, fill=True)
        axes["tracks"].set(xlabel="images that see a point", ylabel="points drawn")
        axes["tracks"].locator_params(axis="x", integer=True)
        has_colors = np.ptp(points["color"], axis=0).any()
        draw_scene(axes["scene"], points["xyz"], centers, points["color"] / 255 if has_colors else None)
        axes["scene"].set_title("{registered_images:,} of {images:,} images, {points:,} points".format_map(summary))
