"""The picture of an ensemble's statistics."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from hpcpar.cli import figures
from hpcpar.io.parallel.hdf5 import open_for_reading

_PIXELS = 800
_MOST_LEVELS = 4
_SOLAR = {"dim1": "longitude (rad)", "dim2": "colatitude (rad)"}


def draw(path: Path, statistics: Path) -> None:
    """The mean, the spread and the first few exceedances of a two-dimensional map. On one rank."""
    if not figures.draws(path):
        return
    with open_for_reading(statistics) as file:
        if file["mean"].ndim != 2:
            return
        stride = -(-max(file["mean"].shape) // _PIXELS)
        (y_name, y), (x_name, x) = ((Path(d[0].name).name, d[0][::stride]) for d in file["mean"].dims)
        panels = {name: file[name][::stride, ::stride] for name in ("mean", "spread")}
        for n, level in enumerate(file["level"][:_MOST_LEVELS] if "level" in file else ()):
            chance = file["exceedance"][n, ::stride, ::stride]
            panels[f"chance of exceeding {level:g}"] = np.where(np.isnan(panels["mean"]), np.nan, chance)
        units = file["mean"].attrs.get("units", b"").decode()
        title = f"{file.attrs['variable'].decode()} over {file.attrs['members'][0]} members"
    rows = -(-len(panels) // 2)
    height = np.clip(len(y) / len(x), 0.3, 1.2)
    with figures.figure(path, (12, 0.5 + rows * (4.6 * height + 0.8))) as figure:
        figure.suptitle(title, parse_math=False)
        for n, (name, values) in enumerate(panels.items()):
            axes = figure.add_subplot(rows, 2, n + 1, facecolor="0.85")
            known = values[np.isfinite(values)]
            low, high = (0, 1) if n > 1 or not known.size else np.quantile(known, (0.005, 0.995))
            mesh = axes.pcolormesh(x, y, values, vmin=low, vmax=high, cmap="magma_r" if n > 1 else "viridis")
            figure.colorbar(mesh, label="" if n > 1 else units)
            axes.set(title=name, xlabel=_SOLAR.get(x_name, x_name), ylabel=_SOLAR.get(y_name, y_name))
            axes.yaxis.set_inverted(y_name in _SOLAR)
